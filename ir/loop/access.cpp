#include "ir/loop/access.h"

#include <algorithm>

namespace sol::ir::loop {
namespace {

constexpr int64_t kUnrolledTaps = 11;

// How an offset changes across the lanes.
struct Pattern {
  Size uniform;
  Size varying;
  // From one lane to the next, unless the vector crosses the end of a row. Negative if lanes come from data.
  int64_t stride = 0;
  bool affine = false;  // The stride always holds.
};

Pattern analyse(const Builder& b, const Size& offset) {
  Pattern pattern;
  for (const Size::Term& term : offset.terms()) {
    if (!b.varies(Size(term))) continue;
    pattern.varying = pattern.varying + Size(term);
    if (term.factors.size() == 1 && b.firstLane(*term.factors.front())) pattern.stride = term.coefficient;
  }
  pattern.uniform = offset - pattern.varying;
  pattern.affine = pattern.stride != 0 && pattern.varying.terms().size() == 1;
  if (b.varies(pattern.varying.substitute([&](const Size::Atom& atom) { return b.firstLane(atom); }))) {
    pattern.stride = -1;
  }
  return pattern;
}

// Calls `regular` with the first lane's offset for a vector that keeps a usable stride, and else `irregular`.
void dispatch(Builder& b, const Pattern& pattern, int lanes, bool usable,
              const std::function<void(const Size&)>& regular, const std::function<void()>& irregular) {
  if (!usable) {
    irregular();
    return;
  }
  const Size first = pattern.varying.substitute([&](const Size::Atom& atom) { return b.firstLane(atom); });
  if (pattern.affine) {
    regular(pattern.uniform + first);
    return;
  }
  const Value expected = cast(b.lower(first + b.consecutive(0, lanes, lanes) * pattern.stride), DType::I32);
  const Value keepsStride = horizontal(Op::And, compute(Op::Equal, {b.lower(pattern.varying), expected}));
  b.branch(keepsStride, [&] { regular(pattern.uniform + first); }, irregular);
}

Value access(Builder& b, Code code, const Array& array, const Lanes& lanes, std::vector<int> operands,
             int64_t stride = 1) {
  if (lanes.mask) operands.push_back(splat(*lanes.mask, lanes.count).id);
  return b.effect({.code = code,
                   .dtype = array.dtype,
                   .lanes = lanes.count,
                   .operands = std::move(operands),
                   .immediate = stride,
                   .buffer = array.buffer});
}

Value loadOne(Builder& b, const Array& array, const Size& offset, bool mayStray) {
  const bool shares =
      b.conventions().widestLoad > 1 && (array.steady || (array.buffer >= 0 && array.buffer < b.inputs()));
  const auto laneIn = [&](int width) { return (Size(offset.offset()) % width).constant(); };
  int width = shares ? b.conventions().widestVector(array.dtype) : 1;
  while (width > 1 && !isAligned(array, offset - laneIn(width), width)) width /= 2;
  Value position = b.lower(offset - laneIn(width));
  if (mayStray) {
    position = compute(Op::Max, {compute(Op::Min, {position, b.lower(array.elements - width)}), number(position, 0)});
  }
  if (!shares) return access(b, Code::Load, array, {}, {position.id});
  return laneOf(b.once({Code::Load, array.dtype, width, {position.id}, Op::Input, 1, array.buffer}),
                static_cast<int>(laneIn(width)));
}

// Recognizes an offset that advances at every other lane, as in interleaving. Returns twice the first lane's offset,
// plus 1 if the vector starts in the middle of a pair.
std::optional<Size> doubledStart(const Builder& b, const Pattern& pattern) {
  const Size::Atom* half = pattern.varying.atom();
  if (half == nullptr || half->kind != Size::Atom::Kind::Div || half->b != 2) return std::nullopt;
  if (const Pattern whole = analyse(b, half->a); !whole.affine || whole.stride != 1) return std::nullopt;
  return pattern.uniform * 2 + half->a.substitute([&](const Size::Atom& atom) { return b.firstLane(atom); });
}

Value loadDoubled(Builder& b, const Array& array, const Size& doubled, const Lanes& lanes) {
  const auto from = [&](const Size& first) {
    const Size position = b.consecutive(0, lanes.count, lanes.count) + first;
    const Value inside = b.less(-1, position) & b.less(position, array.elements);
    return access(b, Code::Load, array, {lanes.count, inside}, {b.lower(first).id});
  };
  const Value even = from(doubled / 2);
  return lanes.fill(zip(even, from((doubled + 1) / 2), 0), b.constant(array.dtype, {}));
}

void taps(Builder& b, const Shape& extents, Shape tap, const std::function<void(const Shape&)>& body) {
  if (tap.size() == extents.size()) {
    body(tap);
    return;
  }
  const size_t axis = tap.size();
  tap.emplace_back();
  const auto next = [&](const Size& position) {
    tap.back() = position;
    taps(b, extents, tap, body);
  };
  if (product(std::span(extents).subspan(axis)).constant() > kUnrolledTaps) {
    b.loop(extents[axis], next);
  } else {
    for (int64_t position = 0; position < extents[axis].constant(); ++position) next(position);
  }
}

}  // namespace

// The array may be one of a scan's consecutive rows, so its start is aligned only to what divides its length.
bool isAligned(const Array& array, const Size& offset, int width) {
  const auto divides = [&](const Size& size) {
    return size.offset() % width == 0 &&
           std::ranges::all_of(size.terms(), [&](const Size::Term& term) { return term.coefficient % width == 0; });
  };
  return divides(offset) && divides(array.elements);
}

Value load(Builder& b, const Array& array, const Size& offset, const Lanes& lanes) {
  if (!b.varies(offset)) return loadOne(b, array, offset, lanes.mayStray);
  // Few processors can mask narrow lanes, and a mask that is the same for all of them needs only a branch.
  if (lanes.mask && lanes.mask->lanes() == 1 && bytesOf(array.dtype) == 1) {
    const Value result = b.variable(splat(b.constant(array.dtype, {}), lanes.count));
    b.branch(*lanes.mask, [&] { b.assign(result, load(b, array, offset, {lanes.count})); });
    return b.read(result);
  }
  const Pattern pattern = analyse(b, offset);
  if (const std::optional<Size> doubled = doubledStart(b, pattern)) return loadDoubled(b, array, *doubled, lanes);
  const Value result = b.variable(splat(b.constant(array.dtype, {}), lanes.count));
  dispatch(
      b, pattern, lanes.count, pattern.stride >= 0 && pattern.stride <= 2,
      [&](const Size& first) {
        b.assign(result, pattern.stride == 0
                             ? loadOne(b, array, first, true)
                             : access(b, Code::Load, array, lanes, {b.lower(first).id}, pattern.stride));
      },
      [&] {
        b.assign(result,
                 access(b, Code::Gather, array, lanes, {b.lower(pattern.uniform).id, b.lower(pattern.varying).id}));
      });
  return b.read(result);
}

void store(Builder& b, const Array& array, const Size& offset, const Lanes& lanes, Value value) {
  const int data = splat(value, lanes.count).id;
  const auto contiguous = [&](const Size& first) { access(b, Code::Store, array, lanes, {data, b.lower(first).id}); };
  if (!b.varies(offset)) {
    contiguous(offset);  // One lane, or a vector over a dimension of size 1, whose other lanes are masked.
    return;
  }
  const Pattern pattern = analyse(b, offset);
  dispatch(b, pattern, lanes.count, pattern.stride == 1, contiguous, [&] {
    access(b, Code::Scatter, array, lanes, {data, b.lower(pattern.uniform).id, b.lower(pattern.varying).id});
  });
}

void prefetch(Builder& b, const Array& array, const Size& offset) {
  access(b, Code::Prefetch, array, {}, {b.lower(offset).id});
}

Value pointerTo(Builder& b, const Array& array, const Size& offset) {
  return access(b, Code::Pointer, array, {}, {b.lower(offset).id});
}

Value loadScratch(Builder& b, const Size& offset, int lanes) {
  return access(b, Code::Load, {kScratch, b.working()}, {lanes}, {b.lower(offset).id});
}

void storeScratch(Builder& b, const Size& offset, Value value) {
  access(b, Code::Store, {kScratch, b.working()}, {value.lanes()}, {value.id, b.lower(offset).id});
}

void withVector(Builder& b, const Size& first, const Size& extent, int lanes, const VectorBody& body) {
  const Size index = b.consecutive(first, extent, lanes);
  Lanes active{lanes};
  if (extent % lanes != 0) active.mask = b.less(index, extent);
  body(index, first, active);
}

void forEachVector(Builder& b, const Size& begin, const Size& end, const Size& extent, int lanes,
                   const VectorBody& body) {
  const Size whole = extent / lanes * lanes;
  if (whole != 0) {
    b.loop(begin, whole == extent ? end : min(end, whole), lanes,
           [&](const Size& first) { body(lanes == 1 ? first : b.consecutive(first, extent, lanes), first, {lanes}); });
  }
  if (whole != extent) b.ifLess(max(begin, whole), end, [&] { withVector(b, whole, extent, lanes, body); });
}

void forEachTap(Builder& b, const Shape& extents, const std::function<void(const Shape&)>& body) {
  taps(b, extents, {}, body);
}

AccessCost probe(const std::function<void(Builder&)>& emit) {
  Builder trial(0);
  emit(trial);
  AccessCost cost;
  for (const Instruction& instruction : trial.finish().instructions) {
    if (instruction.code == Code::Load || instruction.code == Code::Store) ++cost.regular;
    if (instruction.code == Code::Gather || instruction.code == Code::Scatter) ++cost.irregular;
    if (instruction.code == Code::Quotient && instruction.lanes > 1) ++cost.divisions;
  }
  return cost;
}

}  // namespace sol::ir::loop
