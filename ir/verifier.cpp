#include "ir/verifier.h"

#include <algorithm>

#include "sdk/error.h"

namespace sol::ir {
namespace {

class Inference {
 public:
  Inference(const Graph& graph, const Node& node) : graph_(graph), node_(node) {}

  Type infer() const {
    const OpInfo& info = infoOf(node_.op);
    const auto count = static_cast<int>(node_.operands.size());
    require(info.operands < 0 ? count > 0 : count == info.operands, "wrong number of operands");
    require(node_.regions.size() == (node_.op == Op::Branch  ? 2U
                                     : node_.op == Op::Recur ? 1U
                                                             : 0U),
            "wrong number of regions");
    if (info.family == Family::Leaf) return leaf();
    const DType dtype = type(0).dtype;
    require(info.domain != Domain::Float || isFloat(dtype), "needs floating point");
    require(info.domain != Domain::Bits || !isFloat(dtype), "needs integers or booleans");
    require(info.domain != Domain::Number || dtype != DType::Bool, "needs numbers");
    require(info.domain != Domain::Integer || (!isFloat(dtype) && dtype != DType::Bool), "needs integers");
    require(!isHalf(dtype) || onlyMoves(), "16-bit floats must be widened first");
    if (info.family == Family::Elementwise) return elementwise();
    if (node_.op == Op::Branch) return branch();
    if (node_.op == Op::Recur) return recur();
    const int firstCoordinate = node_.op == Op::Gather ? 1 : info.family == Family::Scatter ? 2 : count;
    for (int i = 1; i < count; ++i) {
      require(type(i).dtype == (i < firstCoordinate ? dtype : DType::I64), "an operand has the wrong dtype");
    }
    if (info.family == Family::Scatter) return scatter();
    if (node_.op == Op::PoolPlace) return {DType::I32, windowed()};
    return {node_.op == Op::Argsort ? DType::I64 : dtype, info.family == Family::Serial ? serial() : shape()};
  }

 private:
  const Type& type(size_t operand) const { return graph_[node_.operands[operand]].type; }
  int rank() const { return type(0).rank(); }

  void require(bool holds, std::string_view complaint) const {
    if (holds) return;
    std::vector<std::string> types;
    types.reserve(node_.operands.size());
    for (size_t i = 0; i < node_.operands.size(); ++i) types.push_back(type(i).text());
    fail(SOL_INVALID, "{}: {} (operands {}; attributes {})", infoOf(node_.op).name, complaint, fmt::join(types, ", "),
         textOf(node_.attributes));
  }

  bool onlyMoves() const {
    const Family family = node_.family();
    return family == Family::View || family == Family::Assembly || family == Family::Control || node_.op == Op::Cast ||
           node_.op == Op::Bitcast || node_.op == Op::ScatterSet || node_.op == Op::Surrogate || node_.op == Op::Pack;
  }

  void requireAttributes(int count) const {
    require(std::ssize(node_.attributes) == count, "wrong number of attributes");
  }

  Axes axes(int rank) const {
    Axes axes = axesOf(node_.attributes);
    require(std::ranges::adjacent_find(axes, std::greater_equal<>()) == axes.end(), "the axes must increase");
    require(axes.empty() || (axes.front() >= 0 && axes.back() < rank), "an axis is out of range");
    return axes;
  }

  const Shape& declared() const {
    require(node_.type.rank() == rank(), "the result must have the operand's rank");
    return node_.type.shape;
  }

  Type leaf() const {
    requireAttributes(node_.op == Op::Constant ? 0 : 1);
    if (node_.op == Op::Extent) return {DType::I64, {}};
    if (node_.op != Op::Iota) return node_.type;
    axes(node_.type.rank());
    return {DType::I64, node_.type.shape};
  }

  Type elementwise() const {
    requireAttributes(node_.op == Op::Surrogate && !node_.attributes.empty() ? 1 : 0);
    require(node_.op != Op::Scramble || type(0).dtype == DType::U32, "needs u32");
    const Type& last = type(node_.operands.size() - 1);
    for (size_t i = 0; i < node_.operands.size(); ++i) {
      require(type(i).shape == last.shape, "the shapes differ");
      require(type(i).dtype == (node_.op == Op::Select && i == 0 ? DType::Bool : last.dtype), "the dtypes differ");
    }
    require(node_.op != Op::Bitcast ||
                (bytesOf(node_.type.dtype) == bytesOf(last.dtype) && node_.type.dtype != DType::Bool),
            "the widths differ");
    if (node_.op == Op::Cast || node_.op == Op::Bitcast) return {node_.type.dtype, last.shape};
    return {isComparison(node_.op) ? DType::Bool : last.dtype, last.shape};
  }

  Type call(const Graph& region, const std::vector<Type>& arguments) const {
    require(region.outputs().size() == 1 && region.checks().empty() && region.assumptions().empty(),
            "a region has one output, and no check or assumption");
    require(region.inputs().size() == arguments.size(), "a region takes another number of arguments");
    for (size_t i = 0; i < arguments.size(); ++i) {
      require(region[region.inputs()[i].node].type == arguments[i], "a region takes another type");
    }
    return region[region.outputs().front().node].type;
  }

  std::vector<Type> typesFrom(size_t first) const {
    std::vector<Type> types;
    for (size_t i = first; i < node_.operands.size(); ++i) types.push_back(type(i));
    return types;
  }

  Type branch() const {
    require(type(0) == Type{DType::Bool, {}}, "the condition must be bool[]");
    Type result = call(*node_.regions[0], typesFrom(1));
    require(result == call(*node_.regions[1], typesFrom(1)), "the regions yield different types");
    return result;
  }

  Type recur() const {
    require(node_.operands.size() > 1 && type(1).rank() > 0, "needs a state and a sequence");
    std::vector<Type> arguments = typesFrom(0);
    arguments[1].shape.erase(arguments[1].shape.begin());
    Type result = call(*node_.regions[0], arguments);
    require(result == type(0), "the region yields another type than the state's");
    result.shape.insert(result.shape.begin(), type(1).shape[0]);
    return result;
  }

  Type scatter() const {
    require(rank() > 0 && std::ssize(node_.operands) == rank() + 2, "needs coordinates for each dimension");
    for (const Type& coordinates : typesFrom(2)) {
      require(coordinates.shape == type(1).shape, "the coordinates and the updates differ in shape");
    }
    return type(0);
  }

  Shape serial() const {
    requireAttributes(1);
    const int axis = axes(rank()).front();
    Shape result = type(0).shape;
    if (node_.op != Op::Argsort) return result;
    require(!provablyLess(result[axis], declared()[axis]), "it asks for more elements than there are");
    result[axis] = declared()[axis];
    return result;
  }

  Shape shape() const {
    const Shape& x = type(0).shape;
    switch (node_.op) {
      case Op::Reshape:
        require(product(x) == product(node_.type.shape), "the result has another number of elements");
        return node_.type.shape;
      case Op::Permute:
        require(isPermutation(axesOf(node_.attributes), rank()), "not a permutation");
        return pick(x, axesOf(node_.attributes));
      case Op::Slice: return slice();
      case Op::Broadcast:
        for (int i = 0; i < rank(); ++i) require(x[i] == 1 || x[i] == declared()[i], "only a size of 1 stretches");
        return declared();
      case Op::Pad:
        requireAttributes(rank());
        require(type(1).rank() == 0, "the filling must be a scalar");
        return declared();
      case Op::Concat: return concat();
      case Op::Gather:
        require(rank() > 0 && std::ssize(node_.operands) == rank() + 1, "needs coordinates for each dimension");
        for (int i = 1; i <= rank(); ++i) require(type(i).shape == type(1).shape, "the coordinates' shapes differ");
        return type(1).shape;
      case Op::Matmul: return matmul();
      case Op::Conv:
      case Op::PoolSum:
      case Op::PoolMax: return windowed();
      case Op::ConvGradient: return convGradient();
      case Op::Attention: return attention();
      case Op::AttentionGradient: return attentionGradient();
      default: return reduction();
    }
  }

  Shape slice() const {
    requireAttributes(2 * rank());
    for (int i = 0; i < rank(); ++i) {
      const Size& start = node_.attributes[i];
      const Size& step = node_.attributes[rank() + i];
      require(step.constant() != 0, "a step must not be 0");
      const Size last = start + (declared()[i] - 1) * step;
      const bool before = provablyLess(step.constant() > 0 ? start : last, 0);
      const bool beyond = provablyNonNegative((step.constant() > 0 ? last : start) - type(0).shape[i]);
      require(declared()[i] == 0 || (!before && !beyond), "it reaches outside the operand");
    }
    return declared();
  }

  Shape concat() const {
    requireAttributes(1);
    const int axis = axes(rank()).front();
    Shape result = type(0).shape;
    for (size_t i = 1; i < node_.operands.size(); ++i) {
      require(type(i).rank() == rank(), "the ranks differ");
      for (int j = 0; j < rank(); ++j) require(j == axis || type(i).shape[j] == result[j], "the other sizes differ");
      result[axis] = result[axis] + type(i).shape[axis];
    }
    return result;
  }

  Shape reduction() const {
    Shape result = type(0).shape;
    const Axes reduced = axes(rank());
    require(node_.op != Op::Normalize || type(1).rank() == 0, "epsilon must be a scalar");
    if (infoOf(node_.op).composite) return result;
    for (const int axis : reduced) result[axis] = 1;
    return result;
  }

  bool sameLeadingSizes(const Type& a, const Type& b) const {
    return a.rank() >= 2 && a.rank() == b.rank() && std::equal(a.shape.begin(), a.shape.end() - 2, b.shape.begin());
  }

  Shape matmul() const {
    const Type& rhs = type(1);
    require(rank() >= 2 && (rhs.rank() == 2 || sameLeadingSizes(type(0), rhs)), "the leading sizes differ");
    require(type(0).shape.back() == rhs.shape[rhs.rank() - 2], "the inner sizes differ");
    Shape result = type(0).shape;
    result.back() = rhs.shape.back();
    return result;
  }

  Shape windowed() const {
    require(rank() > 2, "needs batch, channel and at least one more dimension");
    const bool conv = node_.op == Op::Conv;
    requireAttributes(conv ? 3 * (rank() - 2) + 1 : 4 * (rank() - 2));
    Shape result = declared();
    result[0] = type(0).shape[0];
    result[1] = type(0).shape[1];
    if (conv) {
      const Shape& weights = type(1).shape;
      const int64_t groups = node_.attributes.back().constant();
      require(type(1).rank() == rank(), "the weights have another rank");
      require(groups > 0 && weights[0] % groups == 0, "the groups do not divide the filters");
      require(weights[1] * groups == result[1], "the weights expect another number of channels");
      result[1] = weights[0];
    }
    requireWindow();
    return result;
  }

  Shape convGradient() const {
    require(rank() > 2 && type(1).rank() == rank(), "needs batch, channel and at least one more dimension");
    requireAttributes(3 * (rank() - 2) + 2);
    const Size& parts = node_.attributes.end()[-2];
    const int64_t groups = node_.attributes.back().constant();
    const Shape& x = type(0).shape;
    require(type(1).shape[0] == x[0] && (parts == 1 || parts == x[0]), "the batch sizes differ");
    require(groups > 0 && x[1] % groups == 0 && type(1).shape[1] % groups == 0,
            "the groups do not divide the channels");
    requireWindow();
    Shape result = declared();
    result[0] = parts * type(1).shape[1];
    result[1] = x[1] / groups;
    return result;
  }

  void requireWindow() const {
    require(node_.type.rank() == rank(), "the result must have the operand's rank");
    const Window window = windowOf(graph_, node_);
    for (const Shape& part : {window.extents, window.strides, window.dilations}) {
      for (const Size& size : part) require(size.constant() > 0, "window, strides and dilations must be positive");
    }
  }

  Shape attentionGradient() const {
    require(attention() == type(6).shape && type(6).shape == type(0).shape,
            "the widths or the cotangent's shape differ");
    Shape result = type(0).shape;
    result[rank() - 2] = max(result[rank() - 2], type(1).shape[rank() - 2]);
    result.insert(result.begin(), 3);
    return result;
  }

  Shape attention() const {
    const size_t count = node_.operands.size();
    require(count == 5 || count == 6 || node_.op == Op::AttentionGradient, "wrong number of operands");
    require(node_.attributes.empty() || node_.attributes == Shape{1} || node_.attributes == Shape{2},
            "wrong attributes");
    require(sameLeadingSizes(type(0), type(1)) && sameLeadingSizes(type(0), type(2)), "the leading sizes differ");
    const Size& keys = type(1).shape[rank() - 2];
    require(type(0).shape.back() == type(1).shape.back(), "queries and keys differ in width");
    require(type(2).shape[rank() - 2] == keys, "keys and values differ in number");
    Shape result = type(0).shape;
    result.back() = keys;
    require(type(3).rank() == 0 && type(4).shape == result, "needs a scalar scale, and a bias for each score");
    require(count == 5 || type(5).shape == result, "needs a factor for each weight");
    result.back() = type(2).shape.back();
    return result;
  }

  const Graph& graph_;
  const Node& node_;
};

void requireBound(const Graph& graph, const std::set<int>& bound) {
  const auto require = [&](const Size& size) {
    for (const int symbol : size.symbols()) {
      if (!bound.contains(symbol)) fail(SOL_INVALID, "#{} is not a dimension of any input", symbol);
    }
  };
  std::ranges::for_each(graph.assumptions(), require);
  for (NodeId id = 0; id < graph.size(); ++id) {
    std::ranges::for_each(graph[id].attributes, require);
    std::ranges::for_each(graph[id].type.shape, require);
    for (const auto& region : graph[id].regions) requireBound(*region, bound);
  }
}

}  // namespace

Type inferType(const Graph& graph, const Node& node) { return Inference(graph, node).infer(); }

void verifyNode(const Graph& graph, const Node& node) {
  const std::string_view name = infoOf(node.op).name;
  if (node.type.rank() > kMaxRank) fail(SOL_UNSUPPORTED, "{}: a tensor may have {} dimensions at most", name, kMaxRank);
  if (std::ranges::any_of(node.type.shape, [](const Size& size) { return provablyLess(size, 0); })) {
    fail(SOL_INVALID, "{}: {} has a negative size", name, node.type.text());
  }
  if (const Type inferred = inferType(graph, node); inferred != node.type) {
    fail(SOL_INVALID, "{}: yields {}, not {}", name, inferred.text(), node.type.text());
  }
}

void verifyNetwork(const Graph& graph) {
  std::set<int> bound;
  for (const Port& port : graph.inputs()) {
    for (const Size& size : graph[port.node].type.shape) {
      if (const Size::Atom* atom = size.atom(); atom != nullptr && atom->isLeaf()) bound.insert(atom->id);
    }
  }
  requireBound(graph, bound);
}

}  // namespace sol::ir
