#include "plugins/frameworks/pytorch/memory.h"

#include <algorithm>

#include "ir/library/arrays.h"
#include "ir/plan/plan.h"
#include "plugins/frameworks/pytorch/index_flag.h"

namespace sol::pytorch {
namespace {

using ir::Node;

Value applyView(Node view, Value source) {
  view.operands.at(0) = source.id;
  return {source.graph, source.graph->add(std::move(view))};
}

Value withStridedSlice(Value whole, const Node& slice, Value part) {
  ir::Graph& graph = *whole.graph;
  Value inside = constant(graph, {DType::Bool, {}}, {1});
  for (int axis = 0; axis < whole.rank(); ++axis) {
    const Size start = ir::SliceView{slice}.start(axis);
    const int64_t step = ir::SliceView{slice}.step(axis);
    const Size& size = whole.shape()[axis];
    const Size span = part.shape()[axis] * step;
    if (start == 0 && step == 1 && span == size) continue;
    const Value offset = ramp(graph, size, axis, whole.rank()) - extent(graph, start);
    inside = inside & lessEqual(0, offset) & less(offset, extent(graph, span));
    if (step > 1) {
      inside = inside & equal(binary(Op::Rem, offset, static_cast<double>(step)), 0);
      part = ir::spaced(part, axis, step);
    }
    part = ir::padAxis(part, axis, start, size, number(part, 0));
  }
  return select(inside, part, whole);
}

bool isDenseSlice(const Node& view) {
  const auto isDense = [&](int axis) { return ir::SliceView{view}.step(axis) == 1; };
  return view.op == Op::Slice && std::ranges::all_of(ir::axesBetween(0, view.type.rank()), isDense);
}

// Reorders a chain so that its dense slices are one, and come first. A write then updates only its own elements, and
// not all of the row or the transposed tensor that it was made through.
std::vector<Node> withSlicesFirst(Value whole, std::vector<Node> chain) {
  const auto last = std::ranges::find_if(chain.rbegin(), chain.rend(), isDenseSlice).base();
  const std::span views(chain.begin(), last);
  Shape starts(whole.rank());
  Shape counts = whole.shape();
  // For each dimension of the current view, the whole's that it runs along, or -1 for a new one of size 1.
  Axes along = ir::axesBetween(0, whole.rank());
  Value source = whole;
  for (const Node& view : views) {
    const Value next = applyView(view, source);
    if (view.op == Op::Permute) {
      along = mapped(axesOf(view), [&](int axis) { return along[axis]; });
    } else if (squeezes(*whole.graph, next.node())) {
      Axes proper;
      for (int axis = 0; axis < source.rank(); ++axis) {
        if (source.shape()[axis] != 1) proper.push_back(along[axis]);
      }
      int used = 0;
      along = mapped(next.shape(), [&](const Size& size) { return size == 1 ? -1 : proper[used++]; });
    } else if (isDenseSlice(view) && product(view.type.shape) != 0) {
      for (int axis = 0; axis < next.rank(); ++axis) {
        if (along[axis] < 0) continue;
        starts[along[axis]] = starts[along[axis]] + ir::SliceView{view}.start(axis);
        counts[along[axis]] = next.shape()[axis];
      }
    } else {
      return chain;
    }
    source = next;
  }
  if (views.size() < 2) return chain;
  Axes order;
  std::ranges::copy_if(along, std::back_inserter(order), [](int axis) { return axis >= 0; });
  for (int axis = 0; axis < whole.rank(); ++axis) {
    if (std::ranges::count(order, axis) == 0) order.push_back(axis);
  }
  starts.resize(2 * starts.size(), 1);
  std::vector<Node> result{{Op::Slice, {0}, starts, {whole.dtype(), counts}},
                           {Op::Permute, {0}, {order.begin(), order.end()}, {whole.dtype(), pick(counts, order)}},
                           {Op::Reshape, {0}, {}, source.node().type}};
  result.insert(result.end(), last, chain.end());
  return result;
}

// What `whole` becomes when its view is given the value `part`.
Value writeThrough(Value whole, const Node& view, Value part) {
  if (isDenseSlice(view)) return update(whole, part, {view.attributes.begin(), view.attributes.begin() + whole.rank()});
  switch (view.op) {
    case Op::Reshape: return reshape(part, whole.shape());
    case Op::Permute: return permute(part, ir::inverse(axesOf(view)));
    case Op::CustomGradient: return customGradient(part, whole);
    default: return withStridedSlice(whole, view, part);
  }
}

bool mayRepeatElements(const Node& view) { return view.op == Op::Broadcast || view.op == Op::Gather; }

// writeThrough for a chain of views that may repeat elements. Writing back the whole first view would put an element's
// old value over its new one, so only the elements of the last view are scattered.
Value scatterThrough(Value whole, std::span<const Node> chain, Value part) {
  const Size count = product(whole.shape());
  Value places = reshape(ramp(*whole.graph, count), whole.shape());
  bool isDetached = false;
  for (Node view : chain) {
    isDetached = isDetached || view.op == Op::CustomGradient;
    view.type.dtype = DType::I64;
    if (view.op != Op::CustomGradient) places = applyView(std::move(view), places);
  }
  const Value written = reshape(ir::scatter(Op::ScatterSet, reshape(whole, {count}), part, {places}), whole.shape());
  return isDetached ? customGradient(written, whole) : written;
}

}  // namespace

void Memory::add(int64_t id, Value value, bool external) {
  storages_.push_back({value, external});
  tensors_.insert_or_assign(id, Tensor{value, storages_.size() - 1, 0});
}

Memory::Tensor& Memory::find(int64_t id) {
  const auto found = tensors_.find(id);
  if (found == tensors_.end()) fail(SOL_INVALID, "tensor {} is used before it is made", id);
  return found->second;
}

void Memory::addView(int64_t id, Value value, int64_t source) {
  const Value base = read(source);
  Tensor view = find(source);
  view.value = value;
  const auto known = std::ssize(view.chain);
  for (Value step = value; step.id != base.id; step.id = step.node().operands[0]) {
    if (step.node().op == Op::Constant) {  // Broadcasting a constant has made another.
      Shape aligned = base.shape();
      aligned.insert(aligned.begin(), step.rank() - base.rank(), 1);
      view.chain.insert(view.chain.begin() + known, {Node{Op::Reshape, {0}, {}, {step.dtype(), aligned}},
                                                     Node{Op::Broadcast, {0}, {}, step.node().type}});
      break;
    }
    if (step.node().family() != ir::Family::View && step.node().op != Op::Gather &&
        step.node().op != Op::CustomGradient) {
      fail(SOL_UNSUPPORTED, "this form of view is not supported");
    }
    view.chain.insert(view.chain.begin() + known, step.node());
  }
  tensors_.insert_or_assign(id, std::move(view));
}

void Memory::doubt(int64_t id, int64_t source) {
  const size_t ours = find(id).storage;
  const size_t theirs = find(source).storage;
  for (const size_t storage : {ours, theirs}) {
    Shape& doubts = storages_[storage].doubts;
    for (const Shape& shape : {shapeOf(source), storages_[theirs].value.shape()})
      doubts.insert(doubts.end(), shape.begin(), shape.end());
    if (ours != theirs) storages_[storage].twins.push_back(ours + theirs - storage);
  }
}

void Memory::settle(const Storage& storage) {
  for (const Size& size : storage.doubts) sizes_.fix(size);
}

Value Memory::read(int64_t id) {
  Tensor& tensor = find(id);
  const Storage& storage = storages_[tensor.storage];
  if (storage.twinWritten || tensor.version != storage.version) settle(storage);
  if (tensor.version != storage.version) {
    tensor.value = storage.value;
    for (const Node& view : tensor.chain) tensor.value = applyView(view, tensor.value);
    tensor.version = storage.version;
  }
  return tensor.value;
}

void Memory::write(int64_t id, Value value, std::optional<Value> flag) {
  Tensor& tensor = find(id);
  Storage& storage = storages_[tensor.storage];
  if (storage.external || storage.version != tensor.version) settle(storage);
  for (const size_t twin : storage.twins) {
    storages_[twin].twinWritten = true;
    if (storages_[twin].external) settle(storages_[twin]);
  }
  const auto repeating = std::ranges::find_if(tensor.chain, mayRepeatElements);
  const std::vector<Node> views = withSlicesFirst(storage.value, {tensor.chain.begin(), repeating});
  std::vector wholes{storage.value};
  for (const Node& view : views) wholes.push_back(applyView(view, wholes.back()));
  storage.value = tensor.value = value;
  if (repeating != tensor.chain.end())
    storage.value = scatterThrough(wholes.back(), {repeating, tensor.chain.end()}, value);
  for (size_t i = views.size(); i-- > 0;) storage.value = writeThrough(wholes[i], views[i], storage.value);
  tensor.version = ++storage.version;
  if (!flag || !storage.external) return;
  tensor.value = storage.value = heeding(*flag, wholes.front(), storage.value);
  for (const Node& view : tensor.chain) tensor.value = applyView(view, tensor.value);
}

}  // namespace sol::pytorch
