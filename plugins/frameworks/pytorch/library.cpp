#include "plugins/frameworks/pytorch/library.h"

#include <sol/plan.h>

#include <bit>
#include <cmath>

#include "ir/library/arrays.h"
#include "ir/library/calls.h"
#include "ir/library/layers.h"

namespace sol::pytorch {
namespace {

// A library's quick kernels for 16-bit floats need rows that are multiples of this.
constexpr int64_t kRowMultiple = 8;
// Padding pays only in a large matmul, such as that of a vocabulary.
constexpr int64_t kFewestPadded = 1024;

// The number of torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION.
constexpr int64_t kMemoryEfficient = 2;

Size roundedUp(const Size& size, int64_t multiple) { return ceilDiv(size, multiple) * multiple; }

// Whether `b` gets more columns. That copies it, which costs nothing more if it is being cast anyway.
bool padsColumns(Sizes& sizes, Value a, Value b) {
  const Size& columns = b.shape().back();
  if (!isHalf(b.dtype()) || b.rank() > 2 || !columns.isConstant()) return false;
  if (columns.constant() < kFewestPadded || columns.constant() % kRowMultiple == 0) return false;
  Value source = b;
  while (source.node().family() == ir::Family::View) source.id = source.node().operands.front();
  return source.node().op == Op::Cast || !sizes.less(product(std::span(a.shape()).first(a.rank() - 1)), kFewestPadded);
}

Value multiplied(const Call& c, Value a, Value b, std::optional<Value> bias) {
  a = storedAs(a, c.stored);
  b = storedAs(b, c.stored);
  if (bias) bias = storedAs(*bias, c.stored);
  if (!padsColumns(c.sizes, a, b)) return storedAs(libraryMatmul(a, b, bias), c.dtype);
  const Size columns = b.shape().back();
  const auto padded = [&](Value x, int axis) {
    return padAxis(x, axis, 0, roundedUp(columns, kRowMultiple), number(x, 0));
  };
  b = b.node().op == Op::Permute ? swapLastAxes(padded({b.graph, b.node().operands[0]}, 0)) : padded(b, 1);
  if (bias) bias = padded(*bias, 0);
  Shape shape = a.shape();
  shape.back() = columns;
  const Value rows = reshape(a, {product(std::span(a.shape()).first(a.rank() - 1)), a.shape().back()});
  return reshape(slice(storedAs(libraryMatmul(rows, b, bias), c.dtype), 1, 0, columns), shape);
}

// As scaled_dot_product_attention prepares a mask for its kernels.
Value biasOf(Call& c, const Shape& scores, int64_t kernel) {
  Value bias = c.tensor("attn_mask");
  if (bias.dtype() == DType::Bool)
    bias = select(bias, constant(c.graph, {c.dtype, {}}, {}), c.literal("hidden_score", -HUGE_VAL));
  bias = storedAs(bias, c.stored);
  while (bias.rank() < 4) bias = withAxis(bias, 0);
  const Shape whole = c.expand(bias, scores).shape();
  if (kernel != kMemoryEfficient) return bias;
  const Size keys = bias.shape().back();
  const Value aligned = padAxis(bias, 3, 0, roundedUp(keys, kRowMultiple), number(bias, 0));
  return broadcast(slice(aligned, 3, 0, keys), whole);
}

}  // namespace

bool usesLibrary(const Call& c, const std::vector<Value>& tensors) {
  const bool isWanted =
      c.libraries == Libraries::All || (c.libraries == Libraries::BFloat16 && c.stored == DType::BF16);
  const auto hasElements = [&](Value x) { return c.sizes.less(0, product(x.shape())); };
  return isWanted && isFloat(c.stored) && std::ranges::all_of(tensors, hasElements);
}

Product productOf(const Call& c) {
  return [&c](Value a, Value b) {
    return usesLibrary(c, {a, b}) ? multiplied(c, a, b, std::nullopt) : make(Op::Matmul, {a, b});
  };
}

Value biasedProduct(Call& c, Value a, Value b, Value bias) {
  const bool isForEachColumn = b.rank() == 2 && bias.shape() == Shape{b.shape().back()};
  if (!isForEachColumn || !usesLibrary(c, {a, b}))
    return c.elementwise(Op::Add, {matmul(c.sizes, a, b, productOf(c)), bias});
  return matmul(c.sizes, a, b, [&](Value left, Value right) { return multiplied(c, left, right, bias); });
}

Value attentionInLibrary(Call& c) {
  std::vector<Value> operands;
  for (const char* name : {"query", "key", "value"}) operands.push_back(storedAs(c.promoted(name), c.stored));
  const Shape query = operands[0].shape();
  const Shape key = operands[1].shape();
  // PyTorch has chosen the kernel for these sizes. The choice holds for others that compare alike.
  for (const Value other : {operands[1], operands[2]}) {
    c.sizes.requireEqual(query.at(0), other.shape().at(0));
    c.sizes.fix(other.shape().at(1));
    c.sizes.fix(other.shape().at(3));
  }
  c.sizes.fix(query.at(1));
  c.sizes.requireEqual(key[2], operands[2].shape()[2]);
  c.sizes.less(1, query[2]);
  c.sizes.less(1, key[2]);
  const bool causal = c.flag("is_causal");
  if (causal) c.sizes.equal(query[2], key[2]);
  c.ignore("enable_gqa");

  const int64_t kernel = c.integer("kernel", 0);
  if (c.has("attn_mask")) operands.push_back(biasOf(c, {query[0], query[1], query[2], key[2]}, kernel));
  const double scale = c.literal("scale", 1 / std::sqrt(static_cast<double>(c.sizes.fix(query.at(3)))));
  Shape attributes(SOL_ATTENTION_ATTRIBUTES);
  attributes[SOL_ATTENTION_KERNEL] = kernel;
  attributes[SOL_ATTENTION_CAUSAL] = causal ? 1 : 0;
  attributes[SOL_ATTENTION_SCALE] = std::bit_cast<int64_t>(scale);
  attributes[SOL_ATTENTION_DROPOUT] = std::bit_cast<int64_t>(c.literal("dropout_p", 0));
  attributes[SOL_ATTENTION_DRAW] = c.literal("dropout_p", 0) == 0 ? 0 : c.graph.size();
  attributes[SOL_ATTENTION_QUERIES] = roundedUp(query[2], std::max<int64_t>(c.integer("query_multiple", 1), 1));
  return storedAs(resultsOf(make(Op::LibraryAttention, operands, attributes)).front(), c.dtype);
}

}  // namespace sol::pytorch
