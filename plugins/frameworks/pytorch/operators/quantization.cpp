// What torchao's tensors and torch.ao's dynamic layers call.
#include <cfloat>

#include "ir/library/arrays.h"
#include "ir/library/functions.h"
#include "ir/library/integers.h"
#include "ir/library/layers.h"
#include "ir/plan/plan.h"
#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

Value integerProduct(Call& c) {
  const Value a = c.tensor();
  const Value b = c.tensor("mat2");
  require(a.rank() == 2 && b.rank() == 2 && bytesOf(a.dtype()) == 1 && bytesOf(b.dtype()) == 1,
          "it needs matrices of bytes");
  c.sizes.requireEqual(a.shape()[1], b.shape()[0]);
  return ir::integerMatmul({a}, {b});
}

// A tensor, with each dimension that has several blocks split in two.
struct Blocks {
  explicit Blocks(Call& c) : whole(c.tensor("input")) {
    const Shape sizes = c.shape("block_size");
    require(std::ssize(sizes) == whole.rank(), "its blocks have another rank");
    Shape split;
    for (int axis = 0; axis < whole.rank(); ++axis) {
      const Size& extent = whole.shape()[axis];
      const Size count = sizes[axis] == extent ? 1 : extent / sizes[axis];
      c.sizes.requireEqual(count * sizes[axis], extent);
      counts.push_back(count);
      if (count != 1 || sizes[axis] == 1) {
        split.push_back(count);
        ofBlocks.push_back(count);
      }
      if (sizes[axis] == 1) continue;
      within.push_back(static_cast<int>(split.size()));
      split.push_back(sizes[axis]);
      ofBlocks.emplace_back(1);
    }
    values = c.view(whole, split);
  }

  Value whole;
  Value values{};
  Axes within;
  Shape ofBlocks;  // The shape of `values`, with 1 along `within`.
  Shape counts;    // Of blocks, along each of the whole's dimensions.
};

std::pair<double, double> boundsOf(Call& c, const char* dtype) {
  const std::string name = c.text(dtype, "");
  const bool isSigned = name == "torch.int8";
  require(isSigned || name == "torch.uint8" || (c.has("quant_min") && c.has("quant_max")),
          "its dtype is not supported");
  return {c.integer("quant_min", isSigned ? INT8_MIN : 0), c.integer("quant_max", isSigned ? INT8_MAX : UINT8_MAX)};
}

// PyTorch rounds the result of each step to the dtype of the input.
Value roundedTo(DType dtype, Value x) { return cast(cast(x, dtype), x.dtype()); }

// The dtype that the argument had before it was widened.
DType storedType(Value x) {
  return isAlias(*x.graph, x.node()) && x.node().op == Op::Cast ? (*x.graph)[x.node().operands[0]].type.dtype
                                                                : x.dtype();
}

Results chooseGrid(Call& c) {
  const Blocks x(c);
  const auto [lowest, highest] = boundsOf(c, "target_dtype");
  const DType dtype = storedType(x.whole);
  const std::string mapping = c.text("mapping_type", "");
  require(mapping == "SYMMETRIC" || mapping == "ASYMMETRIC", "its mapping is not supported");
  for (const char* name : {"scale_dtype", "zero_point_dtype"}) c.ignore(name);
  const Value low = smaller(reduce(Op::ReduceMin, x.values, x.within), 0);
  const Value high = larger(reduce(Op::ReduceMax, x.values, x.within), 0);
  const Value least =
      c.has("eps") ? cast(c.tensor("eps"), low.dtype()) : number(low, dtype == DType::F16 ? 0x1p-14 : FLT_MIN);
  const Value step = mapping == "SYMMETRIC" ? larger(-low, high) / ((highest - lowest) / 2)
                                            : roundedTo(dtype, high - low) / (highest - lowest);
  const Value scale = roundedTo(dtype, larger(roundedTo(dtype, step), least));
  const Value zero = mapping == "SYMMETRIC"
                         ? broadcast(number(scale, std::trunc((highest + lowest + 1) / 2)), scale.shape())
                         : smaller(larger(lowest - make(Op::Round, {roundedTo(dtype, low / scale)}), lowest), highest);
  const Shape shape = c.flag("keepdim") ? x.counts : withoutAxes(scale, x.within).shape();
  return {reshape(scale, shape), cast(reshape(zero, shape), c.resultTypes.at(1))};
}

Value quantizeBlocks(Call& c) {
  const Blocks x(c);
  const auto [lowest, highest] = boundsOf(c, "output_dtype");
  const DType ofScale = storedType(c.tensor("scale"));
  const Value inverse = roundedTo(ofScale, 1 / c.view(c.tensor("scale"), x.ofBlocks));
  const DType dtype = storedType(x.whole) == ofScale ? ofScale : DType::F32;
  require(x.values.dtype() == DType::F32 && inverse.dtype() == DType::F32, "float64 is not supported");
  const Value zero = cast(c.view(c.tensor("zero_point"), x.ofBlocks), DType::F32);
  const Value codes = make(Op::Round, {roundedTo(dtype, x.values * inverse)}) + zero;
  return reshape(cast(smaller(larger(codes, lowest), highest), c.stored), x.whole.shape());
}

Value dequantizeBlocks(Call& c) {
  const Blocks x(c);
  const auto [lowest, highest] = boundsOf(c, "input_dtype");
  c.ignore("output_dtype");
  const Value scale = c.view(c.tensor("scale"), x.ofBlocks);
  const DType dtype = x.values.dtype();
  std::optional<Value> zero;
  if (c.has("zero_point")) zero = c.view(c.tensor("zero_point"), x.ofBlocks);
  if (isFloat(dtype) || scale.dtype() != DType::F32 || (zero && zero->dtype() != dtype)) {
    const Value codes = cast(x.values, scale.dtype());
    return reshape((zero ? codes - cast(*zero, scale.dtype()) : codes) * scale, x.whole.shape());
  }
  const bool hasNibbles = dtype == DType::I8 ? lowest >= -8 && highest <= 7 : dtype == DType::U8 && highest <= 15;
  return reshape(ir::dequantize(x.values, scale, zero, hasNibbles ? 4 : 0), x.whole.shape());
}

// The input gets one grid for all its elements, as FBGEMM chooses it.
Value dynamicLinear(Call& c) {
  constexpr double kLeastScale = 6.1e-5F;
  const Value x = c.tensor("input");
  const Value weights = c.tensor("weight");
  const double highest = c.flag("reduce_range") ? INT8_MAX : UINT8_MAX;
  c.sizes.requireEqual(x.shape().back(), weights.shape()[1]);
  const auto [low, high] = rangeOf(x, ir::axesBetween(0, x.rank()));
  const Value span = reshape(cast(high, DType::F64) - cast(low, DType::F64), {});
  const Value step = select(equal(span, 0), 0.1, span / highest);
  const Value scale = cast(larger(step, kLeastScale), DType::F32);
  const Value zero = cast(make(Op::Round, {-reshape(cast(low, DType::F64), {}) / step}), DType::U8);
  const Value codes = ir::quantize(x * (1 / scale), number(x, 1), zero);
  const std::optional<Value> zeros = c.has("zero_point") ? std::optional(c.tensor("zero_point")) : std::nullopt;
  const Value sums = ir::integerMatmul({codes, zero}, {swapLastAxes(weights), zeros});
  const Value result = cast(sums, DType::F32) * (scale * c.tensor("scale"));
  return c.has("bias") ? result + c.tensor("bias") : result;
}

}  // namespace

void addQuantization(Operators& table) {
  table.define("_int_mm", integerProduct);
  table.define("torchao::choose_qparams_affine", chooseGrid);
  table.define("torchao::quantize_affine", quantizeBlocks);
  table.define("torchao::dequantize_affine", dequantizeBlocks);
  table.define("dynamic_linear", dynamicLinear);
}

}  // namespace sol::pytorch
