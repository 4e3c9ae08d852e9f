// A small sort is one program, in which a team for each element counts those that go before it. A larger one is a merge
// sort, with a dispatch for each round and a thread for each element.
#include "plugins/devices/gpu/kernels/sort.h"

namespace sol::gpu {
namespace {

// A GPU makes this many comparisons in the time of the rounds that they replace.
constexpr int64_t kMostComparisons = 1 << 26;

// One round of a stable merge sort, from one half of `order` to the other. An element finds its place in the merged run
// by counting those of the other run that go before it.
void merge(Builder& b, const Size& count, const Size& length, const SortKey& keyOf, const Array& order,
           const Size& item) {
  const auto named = [&](Value value) { return b.name(value, Size::symbol(-1)); };
  const Value round = b.pure({Code::Round, b.conventions().positions});
  const Size total = count * length;
  const Shape at = place(b, item, {count, length});
  const Size odd = b.name(round & number(round, 1), 2);
  const auto source = [&](const Size& index) { return load(b, order, odd * total + at[0] * length + index, {}); };
  const auto key = [&](Value position) { return keyOf(b, at[0], b.name(position, length)); };

  const Value width = compute(Op::ShiftLeft, {number(round, 1), round});
  const Value offset = b.lower(at[1]) & (width - number(round, 1));
  const Value ownStart = b.lower(at[1]) - offset;
  const Value otherStart = compute(Op::Xor, {ownStart, width});
  const Value otherEnd = compute(Op::Min, {otherStart + width, b.lower(length)});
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
  store(b, order, (1 - odd) * total + at[0] * length + named(target), {}, own);
}

void sortByMerging(Lowering& out, const Size& count, const Size& length, const SortKey& keyOf, const Array& order) {
  out.addThreads(count * length, [&](Builder& b, const Size& item) {
    store(b, order, item, {}, cast(b.lower(item % length), DType::I32));
  });
  // In pairs, so that the result is in the first half. The runtime's limit on scratch memory rules out longer lines.
  Shape rounds;
  for (int64_t sorted = 1; sorted < 1 << 30 && !provablyNonNegative(sorted - length); sorted *= 4)
    rounds.insert(rounds.end(), 2, min(max(length - 1, 0) / sorted, 1));
  if (!rounds.empty())
    out.addThreads(
        count * length, [&](Builder& b, const Size& item) { merge(b, count, length, keyOf, order, item); }, rounds);
}

void sortByCounting(Lowering& out, const Size& count, const Size& length, const SortKey& keyOf, const Array& order) {
  const int size = powerOfTwoFor(typical(length) / 8, 32);
  const Teams teams{size, std::min(out.limits.threads, 128) / size, true};
  out.add(teams.threads(), ceilDiv(count * length, teams.count), [&](Workgroup& group) {
    Builder& b = group.b;
    const Run item = runOf(b, teams.item(group), 1, count * length);
    const Shape at = place(b, item.positions[0], {count, length});
    const Value own = keyOf(b, at[0], at[1]);
    const Value rank = teams.fold(group, Op::Add, DType::I32, 0, length, [&](const Size& position, Value total) {
      const Value other = keyOf(b, at[0], b.name(position, length));
      return total + cast(less(other, own) | (equal(other, own) & b.less(position, at[1])), DType::I32);
    });
    when(b, both(item.inside[0], below(b, teams.member(group), 1)),
         [&] { store(b, order, at[0] * length + b.name(rank, length), {}, cast(b.lower(at[1]), DType::I32)); });
  });
}

}  // namespace

Array addSort(Lowering& out, const Size& count, const Size& length, const SortKey& keyOf) {
  const Array order = out.scratch(DType::I32, count * length * 2);
  const auto merging = [&] { sortByMerging(out, count, length, keyOf, order); };
  if (out.limits.processor != 0) {
    merging();
  } else {
    const Size comparisons = min(count * length, kMostComparisons) * min(length, kMostComparisons);
    out.either(comparisons, kMostComparisons + 1, [&] { sortByCounting(out, count, length, keyOf, order); }, merging);
  }
  return order;
}

}  // namespace sol::gpu
