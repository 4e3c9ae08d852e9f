// Split-K, for a long K where the tiles of C would occupy too few workgroups. Each workgroup sums a part of K into
// scratch memory, and a last program adds the parts in their order and applies the epilogue. So the result does not
// depend on timing, as it would with atomics. The vendor's library hands its sums to the epilogue in the same way.
#include <algorithm>

#include "plugins/devices/gpu/gemm/contraction.h"

namespace sol::gpu {
namespace {

constexpr int64_t kMostPartialSums = 1 << 26;

Contraction toPartials(Contraction contraction, const Array& partials, const Size& splits) {
  const Shape results{contraction.batches, contraction.a.extent, contraction.b.extent};
  contraction.splits = splits;
  contraction.scratchTaken = ceilDiv(partials.elements, 64) * 64;
  contraction.write = [=](Builder& b, const std::vector<Cell>& cells) {
    storeCells(b, cells, [&](const Cell& cell) {
      return Stores{{{partials, flatten(cell.at, results)}, cell.anchor.value_or(b.real(0))}};
    });
  };
  return contraction;
}

// Its buffer, and its strides as code.h has them.
std::pair<int, Shape> stridesOf(const Contraction& contraction, const Contraction::Side& side, DType dtype) {
  const Shape any{Size::index(0, contraction.batches), Size::index(1, side.extent), Size::index(2, contraction.k())};
  const auto offset = [&](const Size& batch, const Size& position, const Size& step) {
    const auto address = side.locate ? side.locate(batch, position, step) : std::nullopt;
    if (!address || address->array.dtype != dtype)
      fail(SOL_INVALID, "the library takes only tensors of one dtype as they are");
    return std::pair(address->array.buffer, address->offset);
  };
  const auto [buffer, start] = offset(0, 0, 0);
  const Shape strides{start, contraction.batches == 1 ? 0 : offset(1, 0, 0).second - start,
                      offset(0, 1, 0).second - start, offset(0, 0, 1).second - start};
  const Size batch = contraction.batches == 1 ? 0 : any[0];
  if (offset(batch, any[1], any[2]).second != start + batch * strides[1] + any[1] * strides[2] + any[2] * strides[3] ||
      (strides[2] != 1 && strides[3] != 1))
    fail(SOL_INVALID, "the library takes only matrices that lie row by row or column by column");
  return {buffer, strides};
}

// The buffer of a bias, or -1, if the kernel does no more than a library's matmul can. That is to add a bias for each
// column, and to round to the operands' dtype.
std::optional<int> epilogueInLibrary(const Lowering& out, DType dtype) {
  const Kernel& kernel = out.kernel;
  const ir::Port& output = kernel.outputs().front();
  if (kernel.outputs().size() > 1 || output.subarray || !std::ranges::is_sorted(output.order)) return std::nullopt;
  if (output.node == out.anchor) return -1;
  const Node& last = kernel[output.node];
  const NodeId sum = last.op == Op::Cast && last.type.dtype == dtype ? last.operands[0] : output.node;
  if (!out.machine.features.libraryFinishes || (last.op == Op::Cast && sum == output.node)) return std::nullopt;
  if (sum == out.anchor) return -1;
  if (kernel[sum].op != Op::Add || kernel[sum].operands[0] != out.anchor) return std::nullopt;
  Shape at = last.type.shape;
  for (size_t axis = 0; axis < at.size(); ++axis) at[axis] = Size::index(static_cast<int>(axis), at[axis]);
  const auto bias = ir::loop::addressOf(kernel, kernel[sum].operands[1], at);
  const bool fits = bias && bias->offset == at.back() && bias->array.dtype == last.type.dtype;
  return fits ? std::optional(bias->array.buffer) : std::nullopt;
}

void addSplits(Lowering& out, const Contraction& contraction, const Array& partials, const Size& splits) {
  const Size& columns = contraction.b.extent;
  const int width = contraction.dtype == DType::F32 && columns % 4 == 0 && isLight(out.kernel) ? 4 : 1;
  const Shape items{contraction.batches, contraction.a.extent, columns / width};
  out.addThreads(ir::product(items), [&](Builder& b, const Size& item) {
    const Shape at = place(b, item, items);
    const Value total = b.variable(splat(b.real(0), width));
    b.loop(b.name(splits), [&](const Size& split) {
      b.assign(total, b.read(total) + loadVector(b, partials, (split * ir::product(items) + item) * width, width));
    });
    std::vector<Cell> cells;
    for (const Value sum : lanesOf(b.read(total)))
      cells.push_back({{at[0], at[1], at[2] * width + std::ssize(cells)}, sum});
    contraction.write(b, cells);
  });
}

}  // namespace

void withSplitK(Lowering& out, const Contraction& contraction, const Size& groups, int turns,
                void (*lower)(Lowering&, const Contraction&)) {
  const Shape results{contraction.batches, contraction.a.extent, contraction.b.extent};
  Size wanted = min(contraction.k() / kLeastSteps, out.schedule.split / max(groups, 1));
  if (out.limits.processor != 0) wanted = max(wanted, ceilDiv(contraction.k(), kMostTurns / turns + 1));
  const Size splits = min(wanted, kMostPartialSums / max(ir::product(results), 1));
  const auto inSplits = [&] {
    const Array partials = out.scratch(contraction.dtype, ir::product(results) * splits);
    lower(out, toPartials(contraction, partials, splits));
    addSplits(out, contraction, partials, splits);
  };
  out.either(splits, 2, [&] { lower(out, contraction); }, inSplits);
}

void lowerForLibrary(Lowering& out, const Contraction& contraction) {
  constexpr int64_t kSpareElements = 8 << 20;
  const auto sample = contraction.a.locate ? contraction.a.locate(0, 0, 0) : std::nullopt;
  if (out.limits.library == 0 || contraction.dtype != DType::F32 || !sample || !isFloat(sample->array.dtype))
    fail(SOL_INVALID, "the library does not suit the device or the kernel");
  const DType dtype = sample->array.dtype;
  const Shape extents{contraction.batches, contraction.a.extent, contraction.b.extent, contraction.k()};
  const std::optional<int> bias = epilogueInLibrary(out, dtype);
  const bool direct = bias.has_value();
  const Array sums{ir::loop::kScratch, DType::F32, extents[0] * extents[1] * extents[2]};
  const Contraction part = direct ? contraction : toPartials(contraction, sums, 1);
  const LibraryMatmul call{dtype,
                           contraction.mmaType == DType::F32 && out.limits.mmaRounds != 0,
                           extents,
                           {stridesOf(contraction, contraction.a, dtype), stridesOf(contraction, contraction.b, dtype)},
                           part.scratchTaken * bytesOf(DType::F32),
                           static_cast<int>(out.kernel.inputs().size() + (direct ? 0 : out.kernel.outputs().size())),
                           direct ? out.kernel[out.kernel.outputs().front().node].type.dtype : DType::F32,
                           bias.value_or(-1)};
  out.scratch(DType::F32, part.scratchTaken + kSpareElements);
  const auto lower = out.schedule.mma != 0 ? lowerMma : lowerTiles;
  lower(out, part);
  if (!out.parts.empty()) out.parts.back().gemm = call;
  if (!direct) addSplits(out, contraction, sums, 1);
}

Split::Split(Builder& b, const Contraction& contraction, const Size& slot) : slot(slot), batch(slot) {
  if (contraction.splits == 1) return;
  count_ = b.name(contraction.splits);
  const Shape at = place(b, slot, {count_, contraction.batches});
  std::tie(number_, batch) = std::tie(at[0], at[1]);
}

std::pair<Size, Size> Split::shareOf(Builder& b, const Size& units) const {
  if (count_ == 1) return {0, units};
  const Size each = b.name(ceilDiv(units, count_));
  const Size first = b.name(min(number_ * each, units));
  return {first, b.name(min(each, units - first))};
}

}  // namespace sol::gpu
