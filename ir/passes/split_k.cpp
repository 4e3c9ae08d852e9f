// Split-K. A matmul with a small result and a long K, such as the gradient of a narrow layer's weights, has too few
// tiles for many threads. It becomes a batch of matmuls, each over a part of K, and a sum of their results. The parts
// depend only on the shapes, so the number of threads changes no result's bits.
#include <bit>

#include "ir/library/arrays.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

constexpr int64_t kMostParts = 64;
constexpr int64_t kFewestParts = 4;
// With fewer terms in a part, storing and adding its sums would take a few percent of the time.
constexpr int64_t kFewestTerms = 768;
// The elements of all parts' results. They give 64 threads a block of 128 by 128 each.
constexpr int64_t kMostSums = 1 << 20;

// A power of two that divides K for any value of its symbols.
int64_t partsOf(const Size& sums, const Size& k) {
  if (!sums.isConstant() || sums == 0) return 1;
  const auto most =
      static_cast<uint64_t>(std::min({kMostParts, k.nominal() / kFewestTerms, kMostSums / sums.constant()}));
  for (auto parts = static_cast<int64_t>(std::bit_floor(most)); parts >= kFewestParts; parts /= 2) {
    if (k % parts == 0) return parts;
  }
  return 1;
}

}  // namespace

Graph splitK(const Graph& graph) {
  return rewrite(graph, [](Graph& out, Node node) {
    if (node.op != Op::Matmul || node.type.rank() != 2) return out.add(std::move(node));
    const Value a{&out, node.operands[0]};
    const Value b{&out, node.operands[1]};
    const Shape shape = node.type.shape;
    const Size k = b.shape()[0];
    const int64_t parts = partsOf(product(shape), k);
    if (parts == 1) return out.add(std::move(node));
    const Value left = transpose(reshape(a, {shape[0], parts, k / parts}), 0, 1);
    const Value sums = make(Op::Matmul, {left, reshape(b, {parts, k / parts, shape[1]})});
    return reshape(reduce(Op::ReduceSum, sums, {0}), shape).id;
  });
}

}  // namespace sol::ir
