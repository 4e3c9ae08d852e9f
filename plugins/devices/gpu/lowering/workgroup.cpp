#include "plugins/devices/gpu/lowering/workgroup.h"

#include <algorithm>

#include "ir/core/texture.h"
#include "ir/loop/math.h"

namespace sol::gpu {
namespace {

// Long sums are made of partial sums of this many steps, to keep the rounding error small.
constexpr int64_t kPartialSteps = 256;
// The most values that a thread reads in one exchange through shared memory.
constexpr int kMostPartners = 16;

Size indexFor(Builder& b, Code code, const Size& extent) {
  return extent == 1 ? Size(0) : b.name(b.pure({code, b.conventions().positions}), extent);
}

bool same(const Condition& a, const Condition& b) { return a.has_value() == b.has_value() && (!a || a->id == b->id); }

void writeTexel(Builder& b, const Kernel& kernel, std::span<const Cell> cells) {
  const ir::Port& port = kernel.outputs().front();
  Values channels;
  for (const Cell& cell : cells)
    channels.push_back(
        convert(elementOf(b, kernel, port.node, cell.at, {}, givenAnchor(kernel, cell.anchor)), DType::F32));
  const auto [x, y] = texelOf(kernel[port.node].type.shape, port.texture, cells.front().at);
  b.effect(
      {.code = Code::StoreTexel, .operands = {join(channels).id, b.lower(x).id, b.lower(y).id}, .buffer = b.inputs()});
}

}  // namespace

Condition below(Builder& b, const Size& position, const Size& extent) {
  return provablyLess(position, extent) ? Condition() : b.less(position, extent);
}

Condition both(const Condition& a, const Condition& b) { return a && b ? *a & *b : a ? a : b; }

void when(Builder& b, const Condition& condition, const std::function<void()>& body) {
  if (!condition) return body();
  b.branch(*condition, body);
}

Shape place(Builder& b, const Size& position, const Shape& extents) {
  Shape at(extents.size());
  Size rest = position;
  for (size_t i = extents.size(); i-- > 1;) {
    if (extents[i] == 1) continue;
    const Size above = b.name(rest / extents[i]);
    at[i] = b.name(rest - above * extents[i], extents[i]);
    rest = above;
  }
  if (!extents.empty() && extents[0] != 1) at[0] = b.name(rest, extents[0]);
  return at;
}

Run runOf(Builder& b, const Size& index, int width, const Size& extent) {
  Run run;
  const bool whole = extent % width == 0;
  const Size count = extent / width;
  const Size first = whole ? b.name(min(index, count - 1), count) * width : 0;
  for (int i = 0; i < width; ++i) {
    run.positions.push_back(whole ? first + i : b.name(min(index * width + i, extent - 1), extent));
    run.inside.push_back(whole ? below(b, index, count) : below(b, index * width + i, extent));
  }
  return run;
}

void storeCells(Builder& b, const std::vector<Cell>& cells, const Destination& destination) {
  if (!std::ranges::all_of(cells, [&](const Cell& cell) { return same(cell.inside, cells.front().inside); })) {
    for (const Cell& cell : cells) storeCells(b, {cell}, destination);
    return;
  }
  when(b, cells.front().inside, [&] {
    const std::vector<Stores> all = ir::mapped(cells, destination);
    const auto width = static_cast<int>(cells.size());
    for (size_t number = 0; number < all.front().size(); ++number) {
      const auto& [array, first] = all.front()[number].first;
      Values values;
      bool consecutive = true;
      for (const Stores& stores : all) {
        consecutive = consecutive && stores[number].first.offset == first + std::ssize(values);
        values.push_back(stores[number].second);
      }
      int lanes = consecutive && array.dtype == DType::F32 ? width : 1;
      if (consecutive && b.conventions().widestBytes > 0)
        lanes = std::min(b.conventions().widestVector(array.dtype), width);
      if (width % lanes != 0 || !isAligned(array, first, lanes)) lanes = 1;
      for (int i = 0; i < width; i += lanes)
        store(b, array, all[i][number].first.offset, {lanes},
              join(std::vector(values.begin() + i, values.begin() + i + lanes)));
    }
  });
}

void writeCells(Builder& b, const Kernel& kernel, const std::vector<int>& outputs, const std::vector<Cell>& cells,
                const ir::loop::Given& given) {
  if (outputs.empty()) return;
  storeCells(b, cells, [&](const Cell& cell) {
    Stores stores;
    for (const Value value :
         outputElements(b, kernel, outputs, cell.at, {}, given ? given : givenAnchor(kernel, cell.anchor)))
      stores.emplace_back(ir::loop::outputAddress(kernel, cell.at, outputs[stores.size()]), value);
    return stores;
  });
}

void writeCells(Builder& b, const Kernel& kernel, const std::vector<Cell>& cells) {
  if (kernel.outputs().front().texture == 0) return writeCells(b, kernel, ir::loop::outputsOf(kernel), cells, {});
  if (cells.size() % ir::kTexel != 0) fail(SOL_INVALID, "a texture needs a width that is a multiple of {}", ir::kTexel);
  for (size_t i = 0; i < cells.size(); i += ir::kTexel)
    when(b, cells[i].inside, [&] { writeTexel(b, kernel, std::span(cells).subspan(i, ir::kTexel)); });
}

Values lanesOf(Value vector) {
  Values lanes;
  while (std::ssize(lanes) < vector.lanes()) lanes.push_back(laneOf(vector, static_cast<int>(lanes.size())));
  return lanes;
}

Value loadVector(Builder& b, const Array& array, const Size& offset, int lanes) {
  return b.effect({Code::Load, array.dtype, lanes, {b.lower(offset).id}, Op::Input, 1, array.buffer});
}

Workgroup::Workgroup(Builder& b, const Limits& limits, int threads, const Size& groups)
    : b(b),
      limits(limits),
      threads(threads),
      thread(indexFor(b, Code::Thread, threads)),
      number(indexFor(b, Code::Task, groups)) {}

Values Workgroup::combine(Op op, Values values, int size, int stride) {
  const DType dtype = values.front().dtype();
  const int end = size * stride;
  const bool shuffles =
      limits.subgroup > 0 && threads % limits.subgroup == 0 && bytesOf(dtype) <= 4 && dtype != DType::Bool;
  for (; shuffles && stride < std::min(end, limits.subgroup); stride *= 2) {
    for (Value& x : values)
      x = compute(op, {x, b.effect({.code = Code::Shuffle, .dtype = dtype, .operands = {x.id}, .immediate = stride})});
  }
  while (stride < end) {
    const std::pair key(dtype, values.size());
    if (!exchanges_.contains(key)) exchanges_.emplace(key, shared(dtype, threads * std::ssize(values)));
    const Array& exchange = exchanges_.at(key);
    const int partners = std::min(end / stride, kMostPartners);
    for (int i = 0; i < std::ssize(values); ++i) store(b, exchange, thread + i * threads, {}, values[i]);
    barrier();
    const Size first = b.name(thread - thread / stride % partners * stride);
    for (int i = 0; i < std::ssize(values); ++i) {
      values[i] = load(b, exchange, first + i * threads, {});
      for (int partner = 1; partner < partners; ++partner)
        values[i] = compute(op, {values[i], load(b, exchange, first + (i * threads + partner * stride), {})});
    }
    barrier();
    stride *= partners;
  }
  return values;
}

Size Teams::member(const Workgroup& group) const {
  return group.b.name(adjacent ? group.thread % size : group.thread / count, size);
}

Size Teams::item(const Workgroup& group) const {
  return group.number * count + group.b.name(adjacent ? group.thread / size : group.thread % count, count);
}

void Teams::visit(const Workgroup& group, const Size& begin, const Size& end,
                  const std::function<void(const Size&)>& body) const {
  group.b.loop(begin + member(group), end, size, body);
}

Value Teams::accumulate(const Workgroup& group, Op op, DType dtype, int lanes, const Size& begin, const Size& end,
                        const Step& add) const {
  Builder& b = group.b;
  const Value neutral = splat(b.constant(dtype, identityOf(op, dtype)), lanes);
  const Value total = b.variable(neutral);
  b.loop(begin, end, kPartialSteps * size, [&](const Size& first) {
    const Value partial = b.variable(neutral);
    visit(group, first, min(first + kPartialSteps * size, end),
          [&](const Size& run) { b.assign(partial, add(run, b.read(partial))); });
    b.assign(total, compute(op, {b.read(total), b.read(partial)}));
  });
  return b.read(total);
}

}  // namespace sol::gpu
