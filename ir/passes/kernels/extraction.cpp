#include "ir/passes/kernels/extraction.h"

namespace sol::ir {

Size SymbolRenumbering::argument(const Size& value) {
  values_.push_back(value);
  return Size::symbol(static_cast<int>(values_.size()) - 1);
}

Shape SymbolRenumbering::operator()(Shape sizes) {
  for (Size& size : sizes) {
    size = size.substitute([&](const Size::Atom& atom) {
      if (!symbols_.contains(atom.id)) symbols_.emplace(atom.id, argument(Size::symbol(atom.id)));
      return symbols_.at(atom.id);
    });
  }
  return sizes;
}

Extraction::Lengths Extraction::openWalks(NodeId id, const Shape& counts, Shape& starts) {
  Lengths lengths;
  const Node& node = fused_[id];
  const Shape& whole = fused_[node.operands.front()].type.shape;
  for (const int axis : fused_.walks.axesOf(id)) {
    // A symbol is at least 1. Counting in slices keeps it known that offsets are aligned.
    const Size& start = node.attributes[axis];
    const Size unit = start % counts[axis] == 0 && whole[axis] % counts[axis] == 0 ? counts[axis] : 1;
    starts[axis] = (renumber_.argument(start / unit + 1) - 1) * unit;
    lengths.emplace(axis, renumber_.argument(whole[axis] / unit) * unit);
  }
  return lengths;
}

bool Extraction::isViewOfBuffer(NodeId id) const {
  while (bufferOf_[id] == kNoBuffer && fused_[id].op == Op::Permute) id = fused_[id].operands.front();
  return bufferOf_[id] != kNoBuffer;
}

NodeId Extraction::addInput(NodeId id, Type type) {
  const Buffer& buffer = buffers_[bufferOf_[id]];
  launch_.buffers.push_back(bufferOf_[id]);
  const auto alias = aliases_.find(id);
  return kernel_.addInput(std::move(type), Port{.order = buffer.order,
                                                .parameter = buffer.parameter,
                                                .alias = alias == aliases_.end() ? -1 : alias->second});
}

NodeId Extraction::copy(NodeId id, const Lengths& lengths) {
  const std::pair key(id, lengths);
  if (const auto found = copies_.find(key); found != copies_.end()) return found->second;
  Node node = fused_[id];
  const auto ownType = [&] {
    Type type{node.type.dtype, renumber_(node.type.shape)};
    for (const auto& [axis, length] : lengths) type.shape[axis] = length;
    return type;
  };
  if (bufferOf_[id] != kNoBuffer) return copies_[key] = addInput(id, ownType());
  if (fused_.walks.isCounter(id)) {
    const Type type = ownType();
    const Value number = extent(kernel_, renumber_.argument(static_cast<int64_t>(node.value.real)));
    return copies_[key] = broadcast(cast(number, type.dtype), type.shape).id;
  }

  if (const auto cost = infoOf(node.op).cost) {
    // A stage of a chain has other elements than the launch.
    const Size elements = product(node.type.shape);
    const bool isLayer = node.op == Op::Conv || node.op == Op::Matmul;
    const bool isStage = isLayer && fused_.device.chains && elements != launch_.elements;
    const Size each = cost(fused_.graph, node);
    launch_.operations = launch_.operations + (isStage ? each * elements / max(launch_.elements, 1) : each);
  }
  const bool walks = node.op == Op::Slice && !fused_.walks.axesOf(id).empty();
  if (walks || node.op == Op::Gather) {
    NodeId source = node.operands[0];
    while (!walks && bufferOf_[source] == kNoBuffer && fused_[source].operands.size() == 1)
      source = fused_[source].operands[0];
    if (bufferOf_[source] != kNoBuffer) launch_.sampled.push_back(bufferOf_[source]);
  }
  Lengths inner;
  for (const auto& [axis, length] : lengths) inner.emplace(axesOf(node)[axis], length);
  if (walks) {
    node.attributes = renumber_(node.attributes);
    inner = openWalks(id, node.type.shape, node.attributes);
    if (!isViewOfBuffer(node.operands[0])) inner.clear();
  }
  for (NodeId& operand : node.operands) operand = copy(operand, inner);
  node.checkpoint = 0;
  if (!walks) node.attributes = renumber_(node.attributes);
  node.type = ownType();
  return copies_[key] = kernel_.add(std::move(node));
}

void Extraction::addOutput(NodeId id, int buffer) {
  if (outputs_.empty()) launch_.elements = product(fused_[id].type.shape);
  kernel_.addOutput(copy(id), buffers_[buffer].order);
  outputs_.push_back(buffer);
}

void Extraction::addVector(NodeId id, int buffer) {
  if (outputs_.empty()) launch_.elements = product(fused_[id].type.shape);
  kernel_.addOutput(copy(id), fused_.layouts[id]);
  outputs_.push_back(buffer);
}

void Extraction::addPart(NodeId update, int buffer) {
  const UpdateView view{fused_[update]};
  const NodeId value = fused_.valueOf(update);
  if (outputs_.empty()) launch_.elements = product(fused_[value].type.shape);
  Port port{copy(value), fused_.orderOfValue(update)};
  Shape whole = renumber_(fused_[update].type.shape);
  Shape starts = renumber_(view.starts());
  for (const auto& [axis, length] : openWalks(update, fused_[view.part()].type.shape, starts)) whole[axis] = length;
  const Axes& order = buffers_[buffer].order;
  const Shape stored = pick(whole, order);
  const auto strideOf = [&](int axis) {
    return axis < 0 ? Size(0) : product(std::span(stored).subspan(inverse(order)[axis] + 1));
  };
  port.subarray = {flatten(pick(starts, order), stored), mapped(fused_.axesOfValue(update), strideOf), product(whole)};
  kernel_.addOutput(std::move(port));
  outputs_.push_back(buffer);
  launch_.sampled.push_back(buffer);
}

void Extraction::addResults(NodeId tuple, const std::vector<int>& buffers) {
  launch_.elements = product(buffers_[buffers.front()].type.shape);
  for (const Value result : resultsOf({&kernel_, copy(tuple)})) {
    outputs_.push_back(buffers[outputs_.size()]);
    kernel_.addOutput(result.id, buffers_[outputs_.back()].order);
  }
}

std::pair<Kernel, Step> Extraction::finish() {
  launch_.outputs = static_cast<int>(outputs_.size());
  launch_.buffers.insert(launch_.buffers.end(), outputs_.begin(), outputs_.end());
  // An argument that the kernel does not use, such as the length of a view, is passed only if a later one is used.
  launch_.sizes.resize(symbolCount(kernel_));
  return {std::move(kernel_), std::move(launch_)};
}

}  // namespace sol::ir
