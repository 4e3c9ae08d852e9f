#include "ir/loop/elements.h"

#include "ir/core/texture.h"
#include "ir/loop/math.h"
#include "ir/loop/series.h"

namespace sol::ir::loop {
namespace {

Shape viewSource(const Node& node, const Shape& from, const Shape& at) {
  if (node.op == Op::Permute) return pick(at, inverse(axesOf(node)));
  Shape source(from.size());
  if (node.op == Op::Reshape) {
    for (const ReshapeGroup& group : reshapeGroups(from, node.type.shape)) {
      const Shape part =
          unflatten(flatten(pick(at, group.to), pick(node.type.shape, group.to)), pick(from, group.from));
      for (size_t i = 0; i < part.size(); ++i) source[group.from[i]] = part[i];
    }
    return source;
  }
  for (size_t i = 0; i < from.size(); ++i) {
    if (from[i] == 1) continue;
    source[i] = node.op == Op::Slice ? SliceView{node}.start(i) + at[i] * SliceView{node}.step(i) : at[i];
  }
  return source;
}

// Moves `id` and `at` to the node that a chain of views shows.
void skipViews(const Kernel& kernel, NodeId& id, Shape& at) {
  while (kernel[id].family() == Family::View) {
    const NodeId operand = kernel[id].operands.front();
    at = viewSource(kernel[id], kernel[operand].type.shape, at);
    id = operand;
  }
}

Address locate(const Kernel& kernel, const Port& port, int buffer, const Shape& at) {
  const Type& type = kernel[port.node].type;
  if (port.subarray) {
    Size offset = port.subarray->offset;
    for (size_t axis = 0; axis < at.size(); ++axis) offset = offset + at[axis] * port.subarray->strides[axis];
    return {{buffer, type.dtype, port.subarray->elements}, offset};
  }
  return {{buffer, type.dtype, product(type.shape)}, flatten(pick(at, port.order), pick(type.shape, port.order))};
}

Address locateInput(const Kernel& kernel, const Node& input, const Shape& at) {
  const Port& port = kernel.portOf(input);
  return locate(kernel, port,
                port.alias < 0 ? positionOf(input) : static_cast<int>(kernel.inputs().size()) + port.alias, at);
}

constexpr int64_t kWidePadding = 16;

// Narrows `lanes` to those in which 0 <= coordinate < extent.
Lanes inside(Builder& b, const Size& coordinate, const Size& extent, Lanes lanes) {
  if (!provablyNonNegative(coordinate)) lanes = lanes.where(b.less(-1, coordinate));
  if (!provablyLess(coordinate, extent)) lanes = lanes.where(b.less(coordinate, extent));
  return lanes;
}

// Remembers the elements that it has computed. Code inside a loop or a branch takes a copy, which ends with that block.
class Evaluator {
 public:
  Evaluator(Builder& b, const Kernel& kernel, Given given = {}) : b_(b), kernel_(kernel), given_(std::move(given)) {}

  Value at(NodeId id, Shape coordinates, const Lanes& lanes) {
    skipViews(kernel_, id, coordinates);
    const std::tuple key(id, coordinates, lanes.mask ? lanes.mask->id : -1);
    if (const auto found = known_.find(key); found != known_.end()) return found->second;
    const std::optional<Value> given = given_ ? given_(id, coordinates) : std::nullopt;
    return known_.emplace(key, given ? *given : evaluate(kernel_[id], coordinates, lanes)).first->second;
  }

  // Where a gather reads or a scatter writes.
  Shape target(const Node& node, const Shape& coordinates, const Lanes& lanes) {
    const Shape& extents = shapeOf(node.operands[0]);
    Shape found;
    for (size_t i = 0; i < extents.size(); ++i) {
      const NodeId operand = node.operands[node.operands.size() - extents.size() + i];
      found.push_back(gatherCoordinate(operand, coordinates, extents[i], lanes));
    }
    return found;
  }

 private:
  const Shape& shapeOf(NodeId id) const { return kernel_[id].type.shape; }

  Value evaluate(const Node& node, const Shape& coordinates, const Lanes& lanes) {
    switch (node.op) {
      case Op::Input: {
        if (textureHeight(node) > 0) return convert(fromTexture(node, coordinates), node.type.dtype);
        const auto [array, offset] = locateInput(kernel_, node, coordinates);
        return load(b_, array, offset, lanes);
      }
      case Op::Constant: return b_.constant(node.type.dtype, node.value);
      case Op::Iota: return cast(b_.lower(coordinates[axisOf(node)]), DType::I64);
      case Op::Extent: return cast(b_.lower(ExtentView{node}.size()), DType::I64);
      case Op::Cast: {
        const Node& source = kernel_[node.operands.front()];
        const bool widened = textureHeight(source) > 0;
        return convert(widened ? fromTexture(source, coordinates) : at(node.operands.front(), coordinates, lanes),
                       node.type.dtype);
      }
      case Op::Bitcast: return bitcast(at(node.operands.front(), coordinates, lanes), node.type.dtype);
      case Op::Pack: return at(node.operands.front(), coordinates, lanes);
      case Op::PowOfMagnitude:
        return power(at(node.operands[0], coordinates, lanes), at(node.operands[1], coordinates, lanes));
      case Op::MultiplyAdd: {
        const auto terms = mapped(node.operands, [&](NodeId operand) { return at(operand, coordinates, lanes); });
        return fusedMultiplyAdd(terms[0], terms[1], terms[2]);
      }
      case Op::Dequantize: return dequantized(node, coordinates, lanes);
      case Op::Unpack: return cast(nibble(node, coordinates, lanes), DType::U8);
      case Op::Pad: return pad(node, coordinates, lanes);
      case Op::Concat: return concat(node, coordinates, lanes);
      case Op::Gather: return at(node.operands[0], target(node, coordinates, lanes), lanes);
      case Op::Conv:
      case Op::PoolSum:
      case Op::PoolMax: return window(node, coordinates, lanes);
      case Op::PoolPlace: return placeOfMaximum(node, coordinates, lanes);
      default: break;
    }
    if (node.family() != Family::Elementwise || infoOf(node.op).isComposite()) {
      fail(SOL_INTERNAL, "{}: it cannot be computed element by element", infoOf(node.op).name);
    }
    if (isSwitch(node) && !b_.conventions().simt) return switched(node, coordinates, lanes);
    if (node.op == Op::Div && exponentOfSigmoid(kernel_[node.operands[1]])) {
      const Value above = at(node.operands[0], coordinates, lanes);
      return ratio(above, at(node.operands[1], coordinates, lanes));
    }
    if (const std::optional<NodeId> exponent = exponentOfSigmoid(node))
      return expPlusOne(at(*exponent, coordinates, lanes));
    return elementwise(node.op, mapped(node.operands, [&](NodeId operand) { return at(operand, coordinates, lanes); }));
  }

  Value dequantized(const Node& node, const Shape& coordinates, const Lanes& lanes) {
    const auto operand = [&](size_t i) { return cast(at(node.operands[i], coordinates, lanes), DType::F32); };
    NodeId source = node.operands[0];
    Shape place = coordinates;
    skipViews(kernel_, source, place);
    // A nibble need not become a byte on the way.
    const Value code =
        kernel_[source].op == Op::Unpack ? cast(nibble(kernel_[source], place, lanes), DType::F32) : operand(0);
    if (onlyConverts(kernel_, node)) return code;
    const Value centred = code - operand(2);
    return centred * operand(1);
  }

  Value nibble(const Node& node, Shape coordinates, const Lanes& lanes) {
    Size& position = coordinates[axisOf(node)];
    const Value shift = cast(b_.lower(nibbleShift(position % kNibblesInWord)), DType::I32);
    position = position / kNibblesInWord;
    return compute(Op::ShiftRight, {at(node.operands[0], coordinates, lanes), shift}) & number(shift, 15);
  }

  int textureHeight(const Node& node) const { return node.op == Op::Input ? kernel_.portOf(node).texture : 0; }

  // As float32.
  Value fromTexture(const Node& input, const Shape& coordinates) {
    const auto [x, y] = texelOf(input.type.shape, textureHeight(input), coordinates);
    const Value texel = b_.once({.code = Code::Texel,
                                 .dtype = DType::F32,
                                 .lanes = kTexel,
                                 .operands = {b_.lower(x).id, b_.lower(y).id},
                                 .buffer = positionOf(input)});
    const Size lane = coordinates[1] % kTexel;
    if (lane.isConstant()) return laneOf(texel, static_cast<int>(lane.constant()));
    Value chosen = laneOf(texel, 0);
    for (int i = 1; i < kTexel; ++i) chosen = select(b_.less(lane, i), chosen, laneOf(texel, i));
    return chosen;
  }

  // The x of exp(x) + 1.
  std::optional<NodeId> exponentOfSigmoid(const Node& node) const {
    for (int i = 0; i < 2 && node.op == Op::Add; ++i) {
      const Node& power = kernel_[node.operands[i]];
      const Node& other = kernel_[node.operands[1 - i]];
      if (power.op == Op::Exp && other.op == Op::Constant && other.value.real == 1) return power.operands.front();
    }
    return std::nullopt;
  }

  // A selection by a scalar, between a constant and something that may be costly.
  bool isSwitch(const Node& node) const {
    if (node.op != Op::Select || kernel_[node.operands[0]].op != Op::Broadcast) return false;
    const bool scalar = product(shapeOf(kernel_[node.operands[0]].operands[0])) == 1;
    return scalar && (kernel_[node.operands[1]].op == Op::Constant || kernel_[node.operands[2]].op == Op::Constant);
  }

  Value switched(const Node& node, const Shape& coordinates, const Lanes& lanes) {
    const Value result = b_.variable(splat(b_.constant(node.type.dtype, {}), lanes.count));
    const auto side = [&](int operand) {
      return [&, operand] { b_.assign(result, Evaluator(*this).at(node.operands[operand], coordinates, lanes)); };
    };
    b_.branch(at(node.operands[0], coordinates, {}), side(1), side(2));
    return b_.read(result);
  }

  Value placeOfMaximum(const Node& node, const Shape& coordinates, const Lanes& lanes) {
    const Value best = b_.variable(splat(b_.constant(kernel_[node.operands[0]].type.dtype, {}), lanes.count));
    const Value place = b_.variable(splat(b_.integer(DType::I32, -1), lanes.count));
    const Shape extents = windowOf(kernel_, node).extents;
    forEachTap(b_, extents, [&](const Shape& tap) {
      const auto [source, live] = windowSource(b_, kernel_, node, coordinates, tap, lanes);
      const Value x = elementOf(b_, kernel_, node.operands[0], source, live);
      const Value before = b_.read(place);
      const Value better = less(before, number(before, 0)) | less(b_.read(best), x) | compute(Op::Not, {equal(x, x)});
      const Value wins = live.fill(better, b_.integer(DType::Bool, 0));
      b_.assign(best, select(wins, x, b_.read(best)));
      b_.assign(place, select(wins, cast(b_.lower(flatten(tap, extents)), DType::I32), before));
    });
    return b_.read(place);
  }

  Value pad(const Node& node, Shape coordinates, Lanes lanes) {
    const Value filling = at(node.operands[1], {}, lanes);
    Lanes whole;  // Its mask says whether a wide padding leaves the whole vector inside.
    for (size_t i = 0; i < coordinates.size(); ++i) {
      const Size& extent = shapeOf(node.operands[0])[i];
      if (PadView{node}.before(i) == 0 && node.type.shape[i] == extent) continue;
      coordinates[i] = coordinates[i] - PadView{node}.before(i);
      const bool isWide = !provablyLess(node.type.shape[i] - extent, kWidePadding);
      Lanes& narrowed = isWide && lanes.count > 1 && !b_.varies(coordinates[i]) ? whole : lanes;
      narrowed = inside(b_, coordinates[i], extent, narrowed);
    }
    if (!whole.mask) return lanes.fill(at(node.operands[0], coordinates, lanes), filling);
    // A branch, because a masked load far outside its tensor takes the processor hundreds of cycles.
    const Value result = b_.variable(splat(filling, lanes.count));
    b_.branch(*whole.mask, [&] {
      b_.assign(result, lanes.fill(Evaluator(*this).at(node.operands[0], coordinates, lanes), filling));
    });
    return b_.read(result);
  }

  Value concat(const Node& node, Shape coordinates, const Lanes& lanes) {
    const int64_t axis = axisOf(node);
    const Value result = b_.variable(splat(b_.constant(node.type.dtype, {}), lanes.count));
    for (const NodeId part : node.operands) {
      const Size& extent = shapeOf(part)[axis];
      const bool mayHit =
          extent != 0 && !provablyLess(coordinates[axis], 0) && !provablyNonNegative(coordinates[axis] - extent);
      if (mayHit && b_.varies(coordinates[axis])) {
        const Lanes own = inside(b_, coordinates[axis], extent, lanes);
        b_.assign(result, own.fill(at(part, coordinates, own), b_.read(result)));
      } else if (mayHit) {
        const Value chosen = inside(b_, coordinates[axis], extent, {}).mask.value_or(b_.integer(DType::Bool, 1));
        b_.branch(chosen, [&] { b_.assign(result, Evaluator(*this).at(part, coordinates, lanes)); });
      }
      coordinates[axis] = coordinates[axis] - extent;
    }
    return b_.read(result);
  }

  // Stays symbolic if the operand just counts positions, so that whole rows are still read as vectors.
  Size gatherCoordinate(NodeId id, Shape coordinates, const Size& extent, const Lanes& lanes) {
    if (extent == 1) return 0;
    skipViews(kernel_, id, coordinates);
    if (const Node& node = kernel_[id]; node.op == Op::Iota) {
      const int64_t axis = axisOf(node);
      if (provablyNonNegative(extent - node.type.shape[axis])) return coordinates[axis];
    }
    const Value below = compute(Op::Min, {at(id, coordinates, lanes), cast(b_.lower(extent - 1), DType::I64)});
    const Value clamped = compute(Op::Max, {below, number(below, 0)});
    return b_.name(clamped.lanes() > 1 ? cast(clamped, DType::I32) : clamped, extent);
  }

  Value window(const Node& node, const Shape& coordinates, const Lanes& lanes) {
    const Op combiner = combinerOf(node.op);
    const Value neutral = b_.constant(node.type.dtype, identityOf(combiner, node.type.dtype));
    const Value total = b_.variable(splat(neutral, lanes.count));
    const bool conv = node.op == Op::Conv;
    const Size depth = conv ? shapeOf(node.operands[1])[1] : 1;
    const Size group = conv ? coordinates[1] / (node.type.shape[1] / ConvView{node}.groups()) : coordinates[1];
    b_.loop(depth, [&](const Size& channel) {
      Shape position = coordinates;
      position[1] = group * depth + channel;
      forEachTap(b_, windowOf(kernel_, node).extents, [&](const Shape& tap) {
        const auto [source, live] = windowSource(b_, kernel_, node, position, tap, lanes);
        const Value x = live.fill(elementOf(b_, kernel_, node.operands[0], source, live), neutral);
        if (!conv) {
          b_.assign(total, compute(combiner, {b_.read(total), x}));
          return;
        }
        Shape filter{coordinates[1], channel};
        filter.insert(filter.end(), tap.begin(), tap.end());
        b_.assign(total, fma(x, elementOf(b_, kernel_, node.operands[1], filter, lanes), b_.read(total)));
      });
    });
    return b_.read(total);
  }

  Builder& b_;
  const Kernel& kernel_;
  Given given_;
  std::map<std::tuple<NodeId, Shape, int>, Value> known_;
};

}  // namespace

std::optional<NodeId> anchorOf(const Kernel& kernel) {
  for (NodeId id = 0; id < kernel.size(); ++id) {
    if (isAnchor(kernel[id])) return id;
  }
  return std::nullopt;
}

std::pair<Shape, Lanes> windowSource(Builder& b, const Kernel& kernel, const Node& node, Shape position,
                                     const Shape& tap, Lanes lanes) {
  const Window window = windowOf(kernel, node);
  const Shape& positions = (node.op == Op::ConvGradient ? kernel[node.operands[1]] : node).type.shape;
  for (size_t i = 0; i < tap.size(); ++i) {
    const Size& extent = kernel[node.operands[0]].type.shape[i + 2];
    // A fresh index has the position's whole range, which the polynomial of an unflattened one hides.
    const Size reach = window.source(i, Size::index(-1, positions[i + 2]), tap[i]);
    position[i + 2] = window.source(i, position[i + 2], tap[i]);
    if (!provablyNonNegative(reach)) lanes = lanes.where(b.less(-1, position[i + 2]));
    if (!provablyLess(reach, extent)) lanes = lanes.where(b.less(position[i + 2], extent));
  }
  return {position, lanes};
}

Given givenAnchor(const Kernel& kernel, std::optional<Value> anchor) {
  return [&kernel, anchor](NodeId node, const Shape&) { return isAnchor(kernel[node]) ? anchor : std::nullopt; };
}

Value elementOf(Builder& b, const Kernel& kernel, NodeId node, const Shape& coordinates, const Lanes& lanes,
                const Given& given) {
  return Evaluator(b, kernel, given).at(node, coordinates, lanes);
}

Address outputAddress(const Kernel& kernel, const Shape& coordinates, int output) {
  return locate(kernel, kernel.outputs().at(output), static_cast<int>(kernel.inputs().size()) + output, coordinates);
}

std::vector<int> outputsOf(const Kernel& kernel, const std::optional<Shape>& shape) {
  std::vector<int> outputs = axesBetween(0, static_cast<int>(kernel.outputs().size()));
  std::erase_if(outputs, [&](int i) { return shape && kernel[kernel.outputs()[i].node].type.shape != *shape; });
  return outputs;
}

std::vector<Value> outputElements(Builder& b, const Kernel& kernel, const std::vector<int>& outputs,
                                  const Shape& coordinates, const Lanes& lanes, const Given& given) {
  Evaluator evaluator(b, kernel, given);
  return mapped(outputs, [&](int output) { return evaluator.at(kernel.outputs()[output].node, coordinates, lanes); });
}

void writeOutputs(Builder& b, const Kernel& kernel, const std::vector<int>& outputs, const Shape& coordinates,
                  const Lanes& lanes, const Given& given) {
  const std::vector<Value> values = outputElements(b, kernel, outputs, coordinates, lanes, given);
  for (size_t i = 0; i < outputs.size(); ++i) writeResult(b, kernel, outputs[i], coordinates, lanes, values[i]);
}

void writeOutput(Builder& b, const Kernel& kernel, const Shape& coordinates, const Lanes& lanes,
                 std::optional<Value> anchor) {
  writeOutputs(b, kernel, outputsOf(kernel), coordinates, lanes, givenAnchor(kernel, anchor));
}

void writeResult(Builder& b, const Kernel& kernel, int number, const Shape& coordinates, const Lanes& lanes,
                 Value value) {
  const auto [array, offset] = outputAddress(kernel, coordinates, number);
  store(b, array, offset, lanes, value);
}

DType workingType(const Kernel& kernel) {
  const std::optional<NodeId> anchor = anchorOf(kernel);
  if (!anchor) return DType::F32;
  return kernel[kernel[*anchor].isTuple() ? kernel.outputs().front().node : *anchor].type.dtype;
}

bool scattersInPlace(const Kernel& kernel, const Node& scatter) {
  const Node& base = kernel[scatter.operands.front()];
  return base.op == Op::Input && kernel.portOf(base).alias >= 0;
}

void applyUpdate(Builder& b, const Kernel& kernel, const Node& node, const Shape& coordinates, const Lanes& lanes,
                 const std::optional<Band>& band) {
  Evaluator evaluator(b, kernel);
  const Shape target = evaluator.target(node, coordinates, lanes);
  const auto apply = [&](const Lanes& active) {
    const auto [array, offset] = outputAddress(kernel, target);
    Value value = evaluator.at(node.operands[1], coordinates, active);
    if (node.op != Op::ScatterSet) value = compute(combinerOf(node.op), {load(b, array, offset, active), value});
    store(b, array, offset, active, value);
  };
  if (!band) {
    apply(lanes);
    return;
  }
  const Value own = b.less(band->begin - 1, target[band->axis]) & b.less(target[band->axis], band->end);
  if (own.lanes() > 1) {
    apply(lanes.where(own));
  } else {
    b.branch(own, [&] { apply(lanes); });
  }
}

bool countsAlong(const Kernel& kernel, NodeId node, int axis) {
  Shape at(kernel[node].type.shape.size());
  for (size_t i = 0; i < at.size(); ++i) at[i] = Size::index(static_cast<int>(i), kernel[node].type.shape[i]);
  const Size wanted = at[axis];
  skipViews(kernel, node, at);
  return kernel[node].op == Op::Iota && at[axisOf(kernel[node])] == wanted;
}

std::optional<Address> addressOf(const Kernel& kernel, NodeId node, Shape coordinates, bool converted) {
  const auto passes = [&] {
    const Node& own = kernel[node];
    return isAlias(kernel, own) || onlyConverts(kernel, own) ||
           (converted && (own.op == Op::Cast || own.op == Op::Dequantize));
  };
  for (skipViews(kernel, node, coordinates); passes(); skipViews(kernel, node, coordinates)) {
    node = kernel[node].operands.front();
  }
  if (kernel[node].op != Op::Input) return std::nullopt;
  return locateInput(kernel, kernel[node], coordinates);
}

}  // namespace sol::ir::loop
