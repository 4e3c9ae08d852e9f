#include <algorithm>
#include "ir/library/integers.h"
#include "ir/library/layers.h"
#include "ir/passes/quantization.h"
#include "ir/passes/quantization/products.h"
#include "ir/passes/quantization/quantized.h"

namespace sol::ir {
namespace {

// More terms than this come from a chain of residual sums, which would then be added anew for each of its links.
constexpr size_t kMostTerms = 3;

// The largest code of a window is that of its largest element, once the codes of a negative scale are complemented.
std::optional<Value> pooledAsCodes(Value image, const Node& pool) {
  const std::optional<Quantized> x = Quantized::of(image);
  if (!x || x->codes.dtype() != DType::U8 || !x->variesOnlyAlong({0, 1})) return std::nullopt;
  const Value mask = cast(less(x->scale, 0), DType::U8) * UINT8_MAX;
  const Value largest = make(Op::PoolMax, {binary(Op::Xor, x->codes, mask)}, pool.attributes, pool.type.shape);
  return dequantize(binary(Op::Xor, largest, mask), x->scale, x->zero);
}

class Folding {
 public:
  Folding(const Graph& graph, const std::set<int>& frozen, const DeviceTraits& device)
      : graph_(graph),
        device_(device),
        frozen_(frozenNodes(graph, frozen)),
        uses_(useCounts(graph)),
        isInexact_(graph.size()) {
    for (NodeId id = 0; id < graph.size() && device.composites.contains(Op::GroupedMatmul); ++id) {
      if (graph[id].op != Op::Matmul || !frozen_[graph[id].operands[1]]) continue;
      const Node& weights = graph[graph[id].operands[1]];
      if (weights.op == Op::Permute && weights.type.rank() == 2) multiplied_.insert(weights.operands[0]);
    }
  }

  NodeId rewritten(Graph& out, const Node& node, NodeId id) {
    const std::vector<NodeId>& sources = graph_[id].operands;
    isInexact_[id] = std::ranges::any_of(sources, [&](NodeId x) { return isInexact_[x]; });
    const Operands in{out, node, sources};
    std::optional<Affine> form;
    if ((node.op == Op::Matmul || node.op == Op::Conv) && !frozen_[id]) {
      const Node& weights = graph_[sources[1]];
      form = quantizedProduct(out, node,
                              frozen_[picksWholeMatrices(graph_, weights) ? weights.operands[0] : sources[1]], device_);
      isInexact_[id] = isInexact_[id] || form;
    } else if (node.op == Op::Gather && multiplied_.contains(sources[0])) {
      Node tied = node;
      if (const std::optional<Value> shared = fromGroupedCopy(swapLastAxes(in[0])))
        tied.operands[0] = swapLastAxes(*shared).id;
      return out.add(std::move(tied));
    } else if (isInexact_[id] && node.op == Op::Quantize && isSmall(in, 1) && isSmall(in, 2)) {
      return formOf(in, 0).quantized(unbroadcast(in[1]), unbroadcast(in[2])).id;
    } else if (node.op == Op::PoolMax && in[0].node().op == Op::Dequantize) {
      if (const std::optional<Value> largest = pooledAsCodes(in[0], node)) return largest->id;
    } else if (isInexact_[id] && node.type.dtype == DType::F32 && node.family() == Family::Elementwise) {
      form = extended(in);
    }
    if (!form) return out.add(node);
    forms_.emplace(id, *form);
    return node.op == Op::Dequantize ? out.add(node) : form->value().id;
  }

 private:
  struct Operands {
    Value operator[](size_t i) const { return {&out, node.operands[i]}; }

    Graph& out;
    const Node& node;
    const std::vector<NodeId>& sources;  // In the old graph.
  };

  // Whether it is a frozen scalar or vector.
  bool isSmall(const Operands& in, size_t i) const {
    const Node& node = graph_[in.sources[i]];
    if (node.op != Op::Broadcast) return node.op == Op::Constant;
    const Shape& shape = graph_[node.operands[0]].type.shape;
    return frozen_[node.operands[0]] && std::ranges::count(shape, 1) + 1 >= std::ssize(shape);
  }

  // A result that has other readers is computed anyway.
  bool hasForm(const Operands& in, size_t i) const {
    const NodeId id = in.sources[i];
    return forms_.contains(id) && (uses_[id] == 1 || graph_[id].op == Op::Dequantize);
  }

  Affine formOf(const Operands& in, size_t i) const {
    return hasForm(in, i) ? forms_.at(in.sources[i]) : Affine::of(in[i]);
  }

  Affine unclamped(const Operands& in, size_t i) const {
    if (isSmall(in, i)) return {{}, unbroadcast(in[i])};
    const Affine form = formOf(in, i);
    return form.isClamped() || form.terms.size() >= kMostTerms ? Affine::of(in[i]) : form;
  }

  std::optional<Affine> extended(const Operands& in) const {
    const Op op = in.node.op;
    if (op == Op::Dequantize && isSmall(in, 1) && isSmall(in, 2)) {
      const Affine centred{Affine::of(cast(in[0], DType::F32)).terms, -cast(unbroadcast(in[2]), DType::F32)};
      return centred.times(unbroadcast(in[1]));
    }
    if (op == Op::Add && (hasForm(in, 0) || hasForm(in, 1))) return unclamped(in, 0).plus(unclamped(in, 1));
    if (op == Op::Mul && hasForm(in, 0) && isSmall(in, 1)) return unclamped(in, 0).times(unbroadcast(in[1]));
    const bool clamps =
        op == Op::Relu || (op == Op::Max && isSmall(in, 1)) || (op == Op::Clamp && isSmall(in, 1) && isSmall(in, 2));
    const bool caps = op == Op::Min && isSmall(in, 1);
    if (!(clamps || caps) || !hasForm(in, 0)) return std::nullopt;
    Affine form = caps && !formOf(in, 0).high ? formOf(in, 0) : unclamped(in, 0);
    if (clamps) form.low = op == Op::Relu ? number(in[0], 0) : unbroadcast(in[1]);
    if (caps || op == Op::Clamp) form.high = unbroadcast(in[in.sources.size() - 1]);
    return form;
  }

  const Graph& graph_;
  const DeviceTraits& device_;
  const std::vector<bool> frozen_;
  const std::vector<int> uses_;
  // Whether a node depends on a float contraction of codes. No standard fixes the rounding from there on.
  std::vector<bool> isInexact_;
  std::map<NodeId, Affine> forms_;
  std::set<NodeId> multiplied_;  // The frozen matrices whose rows are a matmul's outputs.
};

}  // namespace

Graph multiplyIntegers(const Graph& graph, const std::set<int>& frozen, const DeviceTraits& device) {
  Folding folding(graph, frozen, device);
  return rewriteInformed(graph,
                         [&](Graph& out, const Node& node, NodeId id) { return folding.rewritten(out, node, id); });
}

}  // namespace sol::ir
