// The kernels in which one element depends on those before it.
//
//   A scan has a team for each line. Each member sums a chunk, and then scans it from the sum of the chunks before.
//   A sort is a stable merge sort in scratch memory, with a dispatch for each round and a thread for each element.
//   A scatter copies its base. Each element then belongs to one thread, which applies its updates in their order.
#include <algorithm>

#include "plugins/devices/gpu/kernels/map.h"

namespace sol::gpu {
namespace {

// The lines of a tensor that run along one axis.
struct Lines {
  Lines(const Kernel& kernel, const Node& node)
      : shape(kernel[node.operands[0]].type.shape), axis(axisOf(node)), others(memoryOrder(kernel, node.operands[0])) {
    std::erase(others, axis);
  }

  Size count() const { return product(pick(shape, others)); }
  const Size& length() const { return shape[axis]; }

  Shape at(const Size& line, const Size& position) const {
    Shape coordinates(shape.size());
    const Shape outer = unflatten(line, pick(shape, others));
    for (size_t i = 0; i < outer.size(); ++i) coordinates[others[i]] = outer[i];
    coordinates[axis] = position;
    return coordinates;
  }

  Shape shape;
  int axis;
  Axes others;
};

// One round of a stable merge sort, from one half of `order` to the other. An element finds its place in the merged run
// by counting those of the other run that go before it.
void merge(Builder& b, const Lowering& out, const Lines& lines, const Array& order, const Size& item) {
  const auto named = [&](Value value) { return b.name(value, Size::symbol(-1)); };
  const Value round = b.pure({Code::Round, b.conventions().positions});
  const Size total = lines.count() * lines.length();
  const Shape at = place(b, item, {lines.count(), lines.length()});
  const Size odd = b.name(round & number(round, 1), 2);
  const auto source = [&](const Size& index) {
    return load(b, order, odd * total + at[0] * lines.length() + index, {});
  };
  const auto key = [&](Value position) {
    const Shape where = lines.at(at[0], b.name(position, lines.length()));
    return elementOf(b, out.kernel, out.node().operands[0], where, {});
  };

  const Value width = compute(Op::ShiftLeft, {number(round, 1), round});
  const Value offset = b.lower(at[1]) & (width - number(round, 1));
  const Value ownStart = b.lower(at[1]) - offset;
  const Value otherStart = compute(Op::Xor, {ownStart, width});
  const Value otherEnd = compute(Op::Min, {otherStart + width, b.lower(lines.length())});
  const Value own = source(at[1]);
  const Value ownKey = key(own);
  const Value before = b.variable(number(round, 0));
  b.loop(named(round) + 1, [&](const Size& step) {
    const Value trial = b.read(before) + compute(Op::ShiftRight, {width, b.lower(step)});
    const Value last = otherStart + trial - number(round, 1);
    b.branch(less(last, otherEnd), [&] {
      const Value otherKey = key(source(named(last)));
      const Value precedes = less(otherKey, ownKey) | (equal(otherKey, ownKey) & less(otherStart, ownStart));
      b.assign(before, select(precedes, trial, b.read(before)));
    });
  });
  const Value target = compute(Op::Min, {ownStart, otherStart}) + offset + b.read(before);
  store(b, order, (1 - odd) * total + at[0] * lines.length() + named(target), {}, own);
}

void lowerScan(Lowering& out) {
  const Node& node = out.node();
  const Lines lines(out.kernel, node);
  const Op op = combinerOf(node.op);
  const int threads = std::min(out.limits.threads, 64);
  const int size = typical(lines.count()) < 1024 ? powerOfTwoFor(typical(lines.length()) / 32, threads) : 1;
  const Teams teams{size, threads / size, true};
  out.add(threads, ceilDiv(lines.count(), teams.count), [&](Workgroup& group) {
    Builder& b = group.b;
    const Run line = runOf(b, teams.item(group), 1, lines.count());
    const Size member = teams.member(group);
    const Size piece = b.name(ceilDiv(lines.length(), size));
    const Value neutral = b.constant(b.working(), identityOf(op, b.working()));
    const Value total = b.variable(neutral);
    const auto walk = [&](bool writes) {
      b.loop(member * piece, b.name(min(member * piece + piece, lines.length())), 1, [&](const Size& position) {
        const Shape at = lines.at(line.positions[0], b.name(position, lines.length()));
        b.assign(total, compute(op, {b.read(total), elementOf(b, out.kernel, node.operands[0], at, {})}));
        if (writes) writeOutput(b, out.kernel, at, {}, b.read(total));
      });
    };
    if (size > 1) {
      const Array sums = group.shared(b.working(), threads);
      walk(false);
      store(b, sums, group.thread, {}, b.read(total));
      group.barrier();
      b.assign(total, neutral);
      b.loop(member, [&](const Size& earlier) {
        b.assign(total, compute(op, {b.read(total), load(b, sums, group.thread - member + earlier, {})}));
      });
    }
    when(b, line.inside[0], [&] { walk(true); });
  });
}

void lowerSort(Lowering& out) {
  const Lines lines(out.kernel, out.node());
  const Size total = lines.count() * lines.length();
  const Array order = out.scratch(DType::I32, total * 2);
  out.addThreads(total,
                 [&](Builder& b, const Size& item) { store(b, order, item, {}, b.lower(item % lines.length())); });
  // In pairs, so that the result is in the first half. The runtime's limit on scratch memory rules out longer lines.
  Shape rounds;
  for (int64_t sorted = 1; sorted < 1 << 30 && !provablyNonNegative(sorted - lines.length()); sorted *= 4)
    rounds.insert(rounds.end(), 2, min(max(lines.length() - 1, 0) / sorted, 1));
  if (!rounds.empty())
    out.addThreads(total, [&](Builder& b, const Size& item) { merge(b, out, lines, order, item); }, rounds);
  lowerMap(out, [&](Builder& b, const Shape& at) {
    const Size line = flatten(pick(at, lines.others), pick(lines.shape, lines.others));
    return cast(load(b, order, line * lines.length() + at[lines.axis], {}), DType::I64);
  });
}

// Each element of the output belongs to one thread, so updates that collide apply in their order, with no atomics.
// Threads divide the axes along which updates stay in place, and then bands of another.
void lowerScatter(Lowering& out) {
  constexpr int64_t kEnoughThreads = 8192;
  constexpr int64_t kMostRounds = 32;
  const Kernel& kernel = out.kernel;
  const Node& node = out.node();
  const Shape& shape = node.type.shape;
  const Shape& updates = kernel[node.operands[1]].type.shape;
  if (!ir::loop::scattersInPlace(kernel, node))
    lowerMap(out, [&](Builder& b, const Shape& at) { return elementOf(b, kernel, node.operands[0], at, {}); });

  Axes parallel;
  Axes serial;
  Axes aimed = ir::axesBetween(0, node.type.rank());
  for (int own = 0; own < std::ssize(updates); ++own) {
    const auto kept = std::ranges::find_if(aimed, [&](int axis) {
      return provablyNonNegative(shape[axis] - updates[own]) &&
             ir::loop::countsAlong(kernel, node.operands[axis + 2], own);
    });
    Axes& axes = kept == aimed.end() ? serial : parallel;
    axes.push_back(own);
    if (kept != aimed.end()) aimed.erase(kept);
  }
  const Size lines = product(pick(updates, parallel));
  const Size steps = product(pick(updates, serial));
  const auto widest = std::ranges::max_element(aimed, {}, [&](int axis) { return typical(shape[axis]); });
  const Size extent = widest == aimed.end() ? 1 : shape[*widest];
  // On a CPU, a thread that skips an update is no quicker than one that applies it.
  const Size bands = out.limits.processor != 0 ? 1 : max(min(min(kEnoughThreads / max(lines, 1), steps), extent), 1);
  Shape rounds{1};
  const Size share = out.limits.processor != 0 ? max(ceilDiv(steps, kMostRounds), kMostTurns) : steps;
  while (std::ssize(rounds) < kMostRounds && !provablyNonNegative(share * std::ssize(rounds) - steps))
    rounds.push_back(min(max(steps - 1, 0) / (share * std::ssize(rounds)), 1));
  const auto apply = [&](Builder& b, const Size& item) {
    const Shape own = place(b, item, {b.name(bands), lines});
    const Size length = b.name(ceilDiv(extent, b.name(bands)));
    std::optional<ir::loop::Band> band;
    if (bands != 1 && widest != aimed.end()) band = {*widest, own[0] * length, own[0] * length + length};
    Shape at(updates.size());
    const auto put = [&](const Axes& axes, const Size& position) {
      const Shape coordinates = place(b, position, pick(updates, axes));
      for (size_t i = 0; i < axes.size(); ++i) at[axes[i]] = coordinates[i];
    };
    put(parallel, own[1]);
    const Size first =
        rounds.size() == 1 ? 0 : b.name(b.pure({Code::Round, b.conventions().positions}), kMostRounds) * share;
    b.loop(first, rounds.size() == 1 ? steps : b.name(min(first + share, steps)), 1, [&](const Size& step) {
      put(serial, b.name(step, steps));
      applyUpdate(b, kernel, node, at, {}, band);
    });
  };
  out.addThreads(lines * bands * min(product(shape), 1), apply, rounds);
}

}  // namespace

extern constexpr KernelKind kSort{[](const Site& site) { return site.node().op == Op::Argsort; }, lowerSort};

extern constexpr KernelKind kScan{[](const Site& site) { return site.node().family() == ir::Family::Serial; },
                                  lowerScan};

extern constexpr KernelKind kScatter{[](const Site& site) { return site.node().family() == ir::Family::Scatter; },
                                     lowerScatter};

}  // namespace sol::gpu
