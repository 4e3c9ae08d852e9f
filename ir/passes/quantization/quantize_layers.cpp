#include <algorithm>
#include <utility>

#include "ir/library/arrays.h"
#include "ir/library/functions.h"
#include "ir/library/integers.h"
#include "ir/library/layers.h"
#include "ir/passes/quantization/entries.h"
#include "ir/passes/quantization/layers.h"
#include "ir/passes/quantization/quantized.h"
#include "ir/passes/quantization/rounding.h"
#include "ir/passes/quantization/stored_weights.h"

namespace sol::ir {
namespace {

Axes allBut(int axis, int rank) {
  Axes axes = axesBetween(0, rank);
  axes.erase(axes.begin() + axis);
  return axes;
}

Value vectorOf(Value x) { return reshape(x, {product(x.shape())}); }
Value total(Value x) { return reshape(reduce(Op::ReduceSum, x, axesBetween(0, x.rank())), {}); }

// With zeros after the last axis, up to whole groups, and rotated if the layer is.
Value inWholeGroups(const Layer& layer, Value x) {
  x = padAxis(x, x.rank() - 1, 0, ceilDiv(x.shape().back(), layer.group) * layer.group, number(x, 0));
  return layer.rotates ? rotatedInGroups(x, layer.group) : x;
}

class Quantizer {
 public:
  Quantizer(const Graph& graph, std::set<int>& frozen, const Precision& precision, const Calibration& calibration,
            bool roundsInputs)
      : graph_(graph),
        stored_(precision.purpose, frozen),
        purpose_(precision.purpose),
        roundsInputs_(roundsInputs),
        copies_(axesBetween(0, graph.size())),
        uses_(useCounts(graph)),
        readers_(graph.size()) {
    const std::vector<bool> isFrozen = frozenNodes(graph, frozen);
    for (const Layer& layer : layersOf(graph, isFrozen, precision, calibration)) layers_.emplace(layer.id, layer);
    for (NodeId id = 0; id < graph.size(); ++id) {
      for (const NodeId operand : graph[id].operands) readers_[operand].push_back(id);
    }
    const auto isStatic = [&](NodeId id) {
      return roundsInputs && layers_.contains(id) && layers_.at(id).scaling == Scaling::Static;
    };
    exits_ = entriesBehindExits(graph, isFrozen, isStatic, [&](NodeId id) { return staysInBytes(id); });
  }

  Graph run() {
    Graph result = rewriteInformed(graph_, [&](Graph& out, const Node& node, NodeId id) {
      out_ = &out;
      const auto layer = layers_.find(id);
      copies_[id] = layer == layers_.end() ? out.add(node) : rewritten(layer->second, node).id;
      if (!calibratedReadersOf(id).empty()) smoothingOf(id);  // Here on any device, so that all store in one order.
      if (staysInBytes(id)) return inBytes(id);
      // Such convolutions mostly wait for memory.
      const bool isNarrowed =
          node.family() == Family::Elementwise && isStoredFor(id, {Scaling::None, Scaling::Dynamic});
      return isNarrowed ? cutToBFloat(copyOf(id)).id : copies_[id];
    });
    if (purpose_ == Purpose::Export) return stored_.maker(result);
    for (const NodeId id : added_) result.addOutput(id, axesBetween(0, result[id].type.rank()));
    return result;
  }

 private:
  // A tensor that has been rounded with calibrated scales, after it was divided by its smoothing factors.
  struct Bytes {
    Value codes;
    Grid grid;
  };

  Value copyOf(NodeId id) const { return {out_, copies_[id]}; }
  Value statistic(int table, Statistic row) const { return take({out_, out_->inputs()[table].node}, 0, row); }

  // As [groups, outputs, channels, taps].
  Value filtersOf(const Layer& layer) const {
    const Value weights = copyOf(layer.weights);
    const Shape& shape = weights.shape();
    if (graph_[layer.id].op == Op::Matmul) {
      const Size& channels = shape[shape.size() - 2];
      return reshape(swapLastAxes(weights), {1, product(shape) / channels, channels, 1});
    }
    const Size& groups = ConvView{graph_[layer.id]}.groups();
    return reshape(weights, {groups, shape[0] / groups, shape[1], product(std::span(shape).subspan(2))});
  }

  static Value alongChannels(Value vector, Value filters) {
    return reshape(vector, {filters.shape()[0], 1, filters.shape()[2], 1});
  }

  std::vector<const Layer*> calibratedReadersOf(NodeId id) const {
    std::vector<const Layer*> found;
    for (const NodeId reader : readers_[id]) {
      const auto layer = layers_.find(reader);
      if (layer == layers_.end() || layer->second.input != id || !layer->second.statistics) continue;
      if (found.empty() || graph_[reader].op == graph_[found.front()->id].op) found.push_back(&layer->second);
    }
    return found;
  }

  // Whether the form that suits convolutions with these scalings may stand in for a tensor wherever that is read, so
  // that no float32 is stored.
  bool isStoredFor(NodeId id, const std::set<Scaling>& scalings) const {
    constexpr std::array kFollowers{Op::Add, Op::Mul, Op::Concat, Op::PoolMax, Op::PoolSum, Op::ReduceSum};
    const auto convolves = [&](NodeId reader) {
      const auto layer = layers_.find(reader);
      return layer != layers_.end() && graph_[reader].op == Op::Conv && layer->second.input == id &&
             scalings.contains(layer->second.scaling);
    };
    const auto follows = [&](NodeId reader) {
      return convolves(reader) || std::ranges::count(kFollowers, graph_[reader].op) > 0;
    };
    const bool runs = purpose_ != Purpose::Errors && purpose_ != Purpose::Ranges;
    return runs && roundsInputs_ && std::ssize(readers_[id]) == uses_[id] &&
           std::ranges::any_of(readers_[id], convolves) && std::ranges::all_of(readers_[id], follows);
  }

  bool staysInBytes(NodeId id) const { return isStoredFor(id, {Scaling::Static}) && !calibratedReadersOf(id).empty(); }

  // Rotated, each error is as loud in all channels of its group. These factors make the product of the two operands'
  // norms least.
  Value smoothingBeforeRotation(const std::vector<const Layer*>& layers, int table) const {
    std::optional<Value> squares;
    for (const Layer* layer : layers) {
      const Value own = vectorOf(reduce(Op::ReduceSum, filtersOf(*layer) * filtersOf(*layer), {1, 3}));
      squares = squares ? *squares + own : own;
    }
    return smoothingFactors(sqrt(statistic(table, kMeanSquare)),
                            squares ? std::optional(sqrt(*squares)) : std::nullopt);
  }

  // All layers that read a tensor share its factors, and so its codes.
  Value smoothingOf(NodeId id) {
    if (const auto known = smoothings_.find(id); known != smoothings_.end()) return known->second;
    const std::vector<const Layer*> layers = calibratedReadersOf(id);
    const int table = layers.front()->statistics.value_or(0);
    if (layers.front()->rotates)
      return smoothings_.emplace(id, stored_.add(smoothingBeforeRotation(layers, table))).first->second;
    std::optional<Value> ofWeights;
    // Other readers of the codes would suffer where the weights are small.
    const bool heedsWeights = layers.front()->bits == 8 &&
                              (layers.front()->scaling != Scaling::Static || layers.size() == readers_[id].size());
    for (const Layer* layer : heedsWeights ? layers : std::vector<const Layer*>()) {
      const Value own = vectorOf(reduce(Op::ReduceMax, abs(filtersOf(*layer)), {1, 3}));
      ofWeights = ofWeights ? larger(*ofWeights, own) : own;
    }
    const Value ofInput = layers.front()->bits == 4
                              ? sqrt(statistic(table, kMeanSquare))
                              : larger(abs(statistic(table, kLowest)), abs(statistic(table, kHighest)));
    return smoothings_.emplace(id, stored_.add(smoothingFactors(ofInput, ofWeights))).first->second;
  }

  const Bytes& bytesOf(NodeId id) {
    if (const auto known = bytes_.find(id); known != bytes_.end()) return known->second;
    const int table = calibratedReadersOf(id).front()->statistics.value_or(0);
    const Value x = copyOf(id);
    const Value factors = smoothingOf(id);
    const auto extreme = [&](Op op, Statistic row) {
      return reshape(reduce(op, statistic(table, row) / factors, {0}), {});
    };
    const Grid grid(isNonNegative(graph_, id) ? number(x, 0) : smaller(extreme(Op::ReduceMin, kLowest), 0),
                    larger(extreme(Op::ReduceMax, kHighest), 0));
    const Value steps = along(factors * grid.scale, 1, x.rank());
    // The largest code of a window is that of its largest element.
    const bool pools = x.node().op == Op::PoolMax && uses_[graph_[id].operands[0]] == 1;
    Value codes = quantize(pools ? Value{out_, x.node().operands[0]} : x, steps, grid.zero);
    if (pools) codes = make(Op::PoolMax, {codes}, x.node().attributes, x.shape());
    return bytes_.emplace(id, Bytes{codes, grid}).first->second;
  }

  NodeId inBytes(NodeId id) {
    const auto& [codes, grid] = bytesOf(id);
    return dequantize(codes, along(smoothingOf(id) * grid.scale, 1, codes.rank()), grid.zero).id;
  }

  bool isSmoothed(const Layer& layer) const { return std::ranges::count(calibratedReadersOf(layer.input), &layer) > 0; }

  Value inputOf(const Layer& layer, Value x) {
    const int axis = channelAxisOf(graph_[layer.id]);
    if (roundsInputs_ && layer.scaling == Scaling::Static && isSmoothed(layer)) {
      const auto& [codes, grid] = bytesOf(layer.input);
      return dequantize(codes, grid.scale, grid.zero);
    }
    if (isSmoothed(layer)) x = x * along(1 / smoothingOf(layer.input), axis, x.rank());
    if (layer.group != 0) x = inWholeGroups(layer, x);
    if (!roundsInputs_ || layer.scaling == Scaling::None) return x;
    if (layer.group != 0) return roundedInGroups(x, layer.group);
    const Axes axes = graph_[layer.id].op == Op::Conv ? axesBetween(1, x.rank()) : Axes{axis};
    return roundedDynamically(x, axes, isNonNegative(graph_, layer.input));
  }

  Value inBytes(Value weights, const Axes& axes) {
    const Rounded rounded = roundedToBytes(weights, axes);
    const Value codes = stored_.add(rounded.codes);
    return dequantize(codes, stored_.add(rounded.scale), std::nullopt);
  }

  Value smoothedFiltersOf(const Layer& layer) {
    const Value filters = filtersOf(layer);
    return isSmoothed(layer) ? filters * alongChannels(smoothingOf(layer.input), filters) : filters;
  }

  // Returns [outputs, channels], with the channels padded to whole groups.
  Value inGroups(const Layer& layer) {
    constexpr double kLeastImportance = 0.1;  // Relative to the mean.
    if (const auto known = grouped_.find(layer.id); known != grouped_.end()) return known->second;
    const Value filters = smoothedFiltersOf(layer);
    const Size groups = ceilDiv(filters.shape()[2], layer.group);
    const auto split = [&](Value x, const Size& rows) {
      return reshape(inWholeGroups(layer, reshape(x, {rows, filters.shape()[2]})), {rows, groups, layer.group});
    };
    std::optional<Value> importance;
    if (isSmoothed(layer) && !layer.rotates) {
      const Value factors = smoothingOf(layer.input);
      const Value squares = statistic(layer.statistics.value_or(0), kMeanSquare) / factors / factors;
      importance = split(squares + larger(mean(squares, {0}) * kLeastImportance, 1e-30), 1);
    }
    const Value weights = split(filters, filters.shape()[1]);
    const bool hasNibbles = layer.bits == 4;
    const Rounded rounded =
        hasNibbles ? roundedToNibbles(weights, importance) : roundedToBytes(weights, {2}, DType::BF16);
    const Value codes = hasNibbles ? stored_.addNibbles(rounded.codes) : stored_.add(rounded.codes);
    const Value zero = number(codes, hasNibbles ? GroupedMatmulView::kMiddle : 0);
    const Value values = dequantize(codes, cast(stored_.add(rounded.scale), DType::F32), zero, hasNibbles ? 4 : 0);
    return grouped_.emplace(layer.id, reshape(values, {filters.shape()[1], groups * layer.group})).first->second;
  }

  // A row of tied weights is rotated back, and then loses its smoothing.
  Value embedded(const Layer& layer, Node node) {
    const int last = node.type.rank() - 1;
    const DType dtype = std::exchange(node.type.dtype, DType::F32);
    if (!layer.head) {
      node.operands[0] = inBytes(cast(copyOf(layer.weights), DType::F32), {1}).id;
      return cast({out_, out_->add(std::move(node))}, dtype);
    }
    const Layer& head = layers_.at(*layer.head);
    const Value index = withoutAxes(unbroadcast({out_, node.operands[1]}), {last});
    const Value rotated = rotatedInGroups(lookUp(inGroups(head), 0, index), head.group);
    Value rows = broadcast(slice(rotated, last, 0, node.type.shape.back()), node.type.shape);
    if (isSmoothed(head)) rows = rows * along(1 / smoothingOf(head.input), last, last + 1);
    return cast(rows, dtype);
  }

  Value ofExperts(const Layer& layer, const Node& node, Value x) {
    const Shape& stack = graph_[layer.weights].type.shape;
    const Value rounded = swapLastAxes(reshape(inGroups(layer), {stack[0], stack[2], x.shape().back()}));
    return make(Op::Matmul, {x, lookUp(rounded, 0, choicesOf({out_, node.operands[1]}))});
  }

  Value quantized(const Layer& layer, const Node& node) {
    if (layer.input < 0) return embedded(layer, node);
    const Value filters = smoothedFiltersOf(layer);
    const Value x = inputOf(layer, {out_, node.operands[0]});
    if (hasExperts(graph_, layer)) return ofExperts(layer, node, x);
    Value rounded = layer.group != 0 ? inGroups(layer) : inBytes(filters, {2, 3});
    const Shape& shape = filters.shape();
    const Value result =
        node.op == Op::Conv
            ? make(Op::Conv, {x, reshape(rounded, copyOf(layer.weights).shape())}, node.attributes, node.type.shape)
            : make(Op::Matmul, {x, swapLastAxes(reshape(rounded, {shape[1], x.shape().back()}))});
    if (!isSmoothed(layer) || layer.rotates) return result;
    // The part of the weights' error that the input's mean would turn into a bias is taken out again.
    if (layer.group != 0) rounded = reshape(slice(rounded, 1, 0, shape[2]), shape);
    const Value means =
        alongChannels(statistic(layer.statistics.value_or(0), kMean) / smoothingOf(layer.input), filters);
    const Value bias = stored_.add(vectorOf(reduce(Op::ReduceSum, (filters - rounded) * means, {2, 3})));
    return result + along(bias, channelAxisOf(node), node.type.rank());
  }

  // With NaN for the samples that were not finite before they became codes.
  Value spoiled(NodeId id, Value result) const {
    const auto found = exits_.find(id);
    if (found == exits_.end()) return result;
    std::optional<Value> marks;
    for (const NodeId entry : found->second) {
      const Value x = copyOf(entry);
      const Value rows = reduce(Op::ReduceSum, x * 0, {1, x.rank() - 1});
      const Value own = along(reduce(Op::ReduceSum, rows, axesBetween(1, x.rank())), 0, result.rank());
      marks = marks ? *marks + own : own;
    }
    return marks ? result + *marks : result;
  }

  // The outputs that docs/formats.md describes for the purposes that measure.
  void measure(const Layer& layer, const std::vector<Value>& figures) {
    const int scaling = roundsInputs_ ? static_cast<int>(layer.scaling) : 0;
    added_.push_back(constant(*out_, {DType::Bool, {layer.source + 1, layer.bits, scaling + 1, 0}}, {}).id);
    for (const Value figure : figures) added_.push_back(figure.id);
  }

  Value rewritten(const Layer& layer, const Node& node) {
    if (purpose_ != Purpose::Errors && purpose_ != Purpose::Ranges) return spoiled(layer.id, quantized(layer, node));
    const Value exact{out_, out_->add(node)};
    if (purpose_ == Purpose::Errors) {
      const Value wide = cast(exact, DType::F32);
      const Value error = cast(quantized(layer, node), DType::F32) - wide;
      measure(layer, {total(error * error), total(wide * wide), total(cast(copyOf(layer.weights), DType::F32) * 0)});
    } else if (layer.input >= 0) {
      const Value x{out_, node.operands[0]};
      const Axes axes = allBut(channelAxisOf(node), x.rank());
      measure(layer, mapped(std::array{reduce(Op::ReduceMin, x, axes), reduce(Op::ReduceMax, x, axes), mean(x, axes),
                                       mean(x * x, axes)},
                            vectorOf));
    }
    return exact;
  }

  const Graph& graph_;
  StoredWeights stored_;
  const Purpose purpose_;
  const bool roundsInputs_;
  std::vector<NodeId> copies_;  // Of each node, as floats. The inputs keep their numbers.
  const std::vector<int> uses_;
  std::vector<std::vector<NodeId>> readers_;
  std::map<NodeId, Layer> layers_;
  std::map<NodeId, std::set<NodeId>> exits_;
  std::map<NodeId, Value> smoothings_;
  std::map<NodeId, Bytes> bytes_;
  std::map<NodeId, Value> grouped_;
  std::vector<NodeId> added_;  // The outputs that the purpose asks for.
  Graph* out_ = nullptr;
};

}  // namespace

Graph quantizeLayers(const Graph& graph, std::set<int>& frozen, const Precision& precision,
                     const Calibration& calibration, const DeviceTraits& device) {
  // The weights of all readers of a tensor are then there when that is reached.
  const Graph ordered = withFrozenFirst(graph, frozen);
  return Quantizer(ordered, frozen, precision, calibration, device.composites.contains(Op::IntegerMatmul)).run();
}

}  // namespace sol::ir
