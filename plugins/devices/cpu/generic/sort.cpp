// Sorting and selection, one row at a time in scratch memory. Tasks divide the rows.
//
//   A sort is a stable merge sort.
//   A selection is a radix select from the top byte down, as in Alabi and others, "Fast k-selection algorithms for
//   graphics processing units" (2012). Each pass keeps only the entries in the bucket of the wanted rank.
//   For the k first of a long row, a filter drops most elements a vector at a time, a selection finds the last one
//   that is wanted, and only k entries are sorted.
#include <algorithm>
#include <bit>

#include "plugins/devices/cpu/lowering/sweep.h"

namespace sol::cpu {
namespace {

constexpr int kDigitBits = 8;
constexpr int64_t kBuckets = 1 << kDigitBits;
// Sorting this many entries takes about as long as a selection's passes over its buckets.
constexpr int64_t kShortList = 48;

// Entries in the order of their positions in the row.
struct List {
  Size count;
  std::function<Value(const Size&)> key;
  std::function<Value(const Size&)> position;
};

// The scratch memory has two halves of entries, each a key and a position, and then the buckets and the row's keys.
class Row {
 public:
  Row(Builder& b, const ir::Type& keys, int axis, int lanes)
      : b_(b),
        dtype_(keys.dtype),
        length_(keys.shape[axis]),
        lanes_(lanes),
        keys_{ir::loop::kScratch, dtype_, Size::symbol(-1)},
        firstKey_((length_ * 4 + kBuckets) * (bytesOf(DType::I64) / bytesOf(dtype_))) {}

  Size scratch() const { return length_ * 5 + kBuckets + lanes_; }

  void read(const std::function<Value(const Size& position, const Lanes& lanes)>& key) const {
    forEachVector(b_, 0, length_, length_, lanes_, [&](const Size& position, const Size& first, const Lanes& active) {
      store(b_, keys_, firstKey_ + b_.consecutive(first, Size::symbol(-1), lanes_), {lanes_}, key(position, active));
    });
  }

  // Sorts the `wanted` first elements, and returns the entry at which they start.
  Size sortFirst(const Size& wanted) const {
    if (wanted == length_ || provablyLess(length_, kShortList)) return sort(keepIf(all(), {}).count, wanted);
    const Value count = b_.variable(b_.lower(0));
    b_.ifLess(
        length_, b_.name(max(wanted, 1)) * (2 * lanes_), [&] { b_.assign(count, b_.lower(keepIf(all(), {}).count)); },
        [&] { b_.assign(count, b_.lower(filter(wanted))); });
    b_.ifLess(wanted * 2 + kShortList, named(b_.read(count)), [&] {
      const List list = entries(0, named(b_.read(count)));
      const Size last = select(list, b_.lower(max(wanted - 1, 0)));
      const auto isWanted = [key = keyAt(last), position = positionAt(last)](Value own, Value place) {
        return less(own, key) | (equal(own, key) & compute(Op::LessEqual, {place, position}));
      };
      b_.assign(count, b_.lower(keepIf(list, isWanted).count));
    });
    return sort(named(b_.read(count)), wanted);
  }

  // The position of the element of that rank, which is clamped into range.
  Value positionOfRank(Value rank) const {
    rank = compute(Op::Max, {compute(Op::Min, {rank, b_.lower(length_ - 1)}), b_.lower(0)});
    const Value found = b_.variable(rank);
    b_.ifLess(
        length_, kShortList, [&] { b_.assign(found, positionAt(sortFirst(length_) + named(rank))); },
        [&] { b_.assign(found, positionAt(select(all(), rank))); });
    return b_.read(found);
  }

  Value positionAt(const Size& entry) const { return loadScratch(b_, entry * 2 + 1, 1); }

 private:
  Size named(Value value) const { return b_.name(value, Size::symbol(-1)); }
  Value keyAt(const Size& entry) const { return loadScratch(b_, entry * 2, 1); }
  Value count(Value condition) const { return cast(condition, DType::I64); }

  void put(const Size& entry, Value key, Value position) const {
    storeScratch(b_, entry * 2, key);
    storeScratch(b_, entry * 2 + 1, position);
  }

  // As i64, in the same order.
  Value widened(Value key) const {
    return dtype_ == DType::U64 ? cast(key, DType::I64) + b_.integer(DType::I64, INT64_MIN) : cast(key, DType::I64);
  }
  Value keyVector(const Size& first) const {
    return load(b_, keys_, firstKey_ + b_.consecutive(first, Size::symbol(-1), lanes_), {lanes_});
  }

  List all() const {
    return {length_, [this](const Size& i) { return widened(load(b_, keys_, firstKey_ + i, {})); },
            [this](const Size& i) { return b_.lower(i); }};
  }
  List entries(const Size& first, const Size& count) const {
    return {count, [=, this](const Size& i) { return keyAt(first + i); },
            [=, this](const Size& i) { return positionAt(first + i); }};
  }

  // Adds one entry of a list at `end`, and moves `end` past it if it is to be kept. There is no branch to mispredict.
  using Test = std::function<Value(Value key, Value position)>;
  void append(const List& list, const Size& i, const Test& keeps, const Size& first, Value end) const {
    const Value key = list.key(i);
    const Value position = list.position(i);
    const Value before = b_.read(end);
    put(first + named(before), key, position);
    b_.assign(end, before + (keeps ? count(keeps(key, position)) : b_.lower(1)));
  }

  // Copies some entries, or all, to those from `first` on. The list may lie there itself.
  List keepIf(const List& list, const Test& keeps, const Size& first = 0) const {
    const Value end = b_.variable(b_.lower(0));
    b_.loop(list.count, [&](const Size& i) { append(list, i, keeps, first, end); });
    return entries(first, keeps ? named(b_.read(end)) : list.count);
  }

  // Cuts the row into `wanted` pieces. No wanted element is above the highest of their minima, so only those up to it
  // become entries. Returns their number.
  Size filter(const Size& wanted) const {
    const Size vectors = b_.name(length_ / lanes_ / b_.name(max(wanted, 1)));
    const Value bound = b_.variable(b_.constant(dtype_, identityOf(Op::Max, dtype_)));
    b_.loop(wanted, [&](const Size& piece) {
      const Value lowest = b_.variable(splat(b_.constant(dtype_, identityOf(Op::Min, dtype_)), lanes_));
      b_.loop(vectors, [&](const Size& i) {
        b_.assign(lowest, compute(Op::Min, {b_.read(lowest), keyVector((piece * vectors + i) * lanes_)}));
      });
      b_.assign(bound, compute(Op::Max, {b_.read(bound), horizontal(Op::Min, b_.read(lowest))}));
    });
    const Value limit = b_.read(bound);
    const Test keeps = [&](Value key, Value) { return compute(Op::LessEqual, {key, widened(limit)}); };
    const Value end = b_.variable(b_.lower(0));
    b_.loop(0, length_, lanes_, [&](const Size& first) {
      b_.branch(horizontal(Op::Or, compute(Op::LessEqual, {keyVector(first), limit})), [&] {
        b_.loop(first, b_.name(min(first + lanes_, length_)), 1,
                [&](const Size& i) { append(all(), i, keeps, 0, end); });
      });
    });
    return named(b_.read(end));
  }

  // One pass of the radix select. The entries that are left go to the second half. Returns their number.
  Size narrow(const List& list, Value rank, const std::function<Value(Value key)>& digitOf) const {
    const Size buckets = length_ * 4;
    b_.loop(kBuckets, [&](const Size& digit) { storeScratch(b_, buckets + digit, b_.lower(0)); });
    b_.loop(list.count, [&](const Size& i) {
      const Size bucket = buckets + named(digitOf(list.key(i)));
      storeScratch(b_, bucket, loadScratch(b_, bucket, 1) + b_.lower(1));
    });
    const Value wanted = b_.read(rank);
    const Value total = b_.variable(b_.lower(0));
    const Value chosen = b_.variable(b_.lower(0));
    b_.loop(kBuckets, [&](const Size& digit) {
      const Value upTo = b_.read(total) + loadScratch(b_, buckets + digit, 1);
      const Value isPassed = compute(Op::LessEqual, {upTo, wanted});
      b_.assign(total, upTo);
      b_.assign(chosen, b_.read(chosen) + count(isPassed));
      b_.assign(rank, ir::loop::select(isPassed, wanted - upTo, b_.read(rank)));
    });
    const Value digit = b_.read(chosen);
    return keepIf(list, [&](Value key, Value) { return equal(digitOf(key), digit); }, length_).count;
  }

  // The entry that has this rank in the list, which must not lie in the second half.
  Size select(const List& list, Value wanted) const {
    const int bits = bytesOf(dtype_) * 8;
    const Value mask = b_.lower(kBuckets - 1);
    const Value sign = b_.lower(isSigned(dtype_) || dtype_ == DType::U64 ? kBuckets / 2 : 0);
    const Value rank = b_.variable(wanted);
    const auto topDigit = [&](Value key) { return ((key >> (bits - kDigitBits)) + sign) & mask; };
    const Value left = b_.variable(b_.lower(narrow(list, rank, topDigit)));
    b_.loop(bits / kDigitBits - 1, [&](const Size& pass) {
      const Value shift = b_.lower(Size(bits - 2 * kDigitBits) - pass * kDigitBits);
      const auto digit = [&](Value key) { return compute(Op::ShiftRight, {key, shift}) & mask; };
      const Size remaining = named(b_.read(left));
      b_.ifLess(1, remaining, [&] { b_.assign(left, b_.lower(narrow(entries(length_, remaining), rank, digit))); });
    });
    return length_ + named(b_.read(rank));
  }

  // Merges back and forth between the halves. Only the first `wanted` entries of a run can matter, so no more are
  // merged. Returns where the sorted entries start.
  Size sort(const Size& count, const Size& wanted) const {
    const Value side = b_.variable(b_.lower(0));
    const auto most = static_cast<uint64_t>(length_.isConstant() ? length_.constant() : kMaxElements);
    b_.loop(std::bit_width(most), [&](const Size& pass) {
      const Size width = named(compute(Op::ShiftLeft, {b_.lower(1), b_.lower(pass)}));
      b_.ifLess(width, count, [&] {
        const Size from = named(b_.read(side));
        b_.loop(b_.name(ceilDiv(count, width * 2)),
                [&](const Size& pair) { merge(from, b_.name(pair * width * 2), width, count, wanted); });
        b_.assign(side, b_.lower(length_ - from));
      });
    });
    return named(b_.read(side));
  }

  void merge(const Size& from, const Size& begin, const Size& width, const Size& count, const Size& wanted) const {
    const Size middle = b_.name(min(begin + width, count));
    const Size end = b_.name(min(begin + width * 2, count));
    const Value left = b_.variable(b_.lower(begin));
    b_.loop(b_.name(min(end - begin, wanted)), [&](const Size& done) {
      const Size i = named(b_.read(left));
      const Size j = b_.name(middle + done - (i - begin));
      const Value rightWins = less(keyAt(from + min(j, count - 1)), keyAt(from + min(i, count - 1)));
      const Value takesRight = b_.less(j, end) & (b_.less(middle - 1, i) | rightWins);
      const Size taken = from + named(ir::loop::select(takesRight, b_.lower(j), b_.lower(i)));
      put(length_ - from + begin + done, keyAt(taken), positionAt(taken));
      b_.assign(left, ir::loop::select(takesRight, b_.lower(i), b_.lower(i + 1)));
    });
  }

  Builder& b_;
  const DType dtype_;
  const Size length_;
  const int lanes_;
  const ir::loop::Array keys_;
  const Size firstKey_;
};

Grid lowerSort(Builder& b, const Site& site, const Schedule& /*schedule*/) {
  const Kernel& kernel = site.kernel;
  const Node& node = site.node();
  const auto axis = axisOf(node);
  const ir::Type& keys = kernel[node.operands[0]].type;
  Sweep rows{keys.shape, kernel.outputs().front().order, {}, 1};
  std::erase(rows.outer, axis);
  const Row row(b, keys, axis, site.machine.isa.lanes);
  const Size& results = node.type.shape[axis];
  const Size tasks = rows.emit(b, site.machine, keys.shape[axis] * 16, [&](Shape at, const Lanes&) {
    row.read([&](const Size& position, const Lanes& lanes) {
      at[axis] = position;
      return elementOf(b, kernel, node.operands[0], at, lanes);
    });
    const bool selects = node.op == Op::ArgNth;
    const Size wanted = selects ? results : min(results, keys.shape[axis]);
    const Size sorted = selects ? 0 : row.sortFirst(wanted);
    b.loop(wanted, [&](const Size& place) {
      at[axis] = place;
      const Value position =
          selects ? row.positionOfRank(elementOf(b, kernel, node.operands[1], at, {})) : row.positionAt(sorted + place);
      writeOutput(b, kernel, at, {}, position);
    });
  });
  return {tasks, row.scratch()};
}

bool matches(const Site& site) { return site.node().op == Op::Argsort || site.node().op == Op::ArgNth; }

}  // namespace

extern constexpr KernelKind kSort{matches, lowerSort};

}  // namespace sol::cpu
