// Greedy non-maximum suppression, in tiles.
//
// The candidates are the scores above the threshold. They are sorted by group, which is a pair of a sample and a class,
// and then by falling score. A loop takes them a tile at a time:
//
//   1. An inner loop compares the tile with the boxes that its first group has kept so far, a chunk at a time.
//   2. The tile's boxes suppress each other. A box stays unless an earlier one that stays overlaps it, and that rule is
//      applied to the whole tile until nothing changes (Zheng et al., "Cluster-NMS", 2020).
//   3. The boxes that the tile's last group keeps are listed for the next tile. A group that has reached its limit is
//      skipped to its end.
//
// So the work grows with candidates times kept boxes, and the memory with the candidates alone. The results are each
// candidate's indices, and a mask of those that are kept. The reader adds the Compress that applies the mask.
#include "ir/library/control.h"
#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {
namespace {

using ir::Values;

constexpr int64_t kTile = 128;
constexpr int64_t kChunk = 256;

// The rows of a table of boxes, which has a column for each.
enum Row : uint8_t { kTop, kLeft, kBottom, kRight, kArea, kRows };

// The first element of an optional operand. An empty one counts as missing, as in ONNX Runtime.
std::optional<Value> settingIn(Call& c, size_t operand) {
  if (!c.given(operand) || product(c.raw(operand).shape()) == 0) return std::nullopt;
  return take(reshape(c[operand], {product(c.raw(operand).shape())}), 0, 0);
}

// [samples, classes, boxes]
Value candidatesOf(Call& c) {
  require(c.raw(0).rank() == 3 && c.raw(1).rank() == 3, "its boxes and its scores need three dimensions");
  const std::optional<Value> lowest = settingIn(c, 4);
  return lowest ? less(cast(*lowest, c[1].dtype()), c[1])
                : broadcast(scalarOf(c.graph, DType::Bool, 1), c.raw(1).shape());
}

Value overlapLimitOf(Call& c) {
  const Value limit = cast(settingIn(c, 3).value_or(number(c[0], 0)), c[0].dtype());
  if (c.given(3) && c.folding.knows(c.raw(3))) {
    for (const double given : c.realsIn(3)) require(given >= 0 && given <= 1, "its iou_threshold is not from 0 to 1");
  } else {
    c.check(lessEqual(0, limit) & lessEqual(limit, 1));
  }
  return detached(limit);
}

// From [boxes, 4].
Value tableOf(Value boxes, bool centred) {
  const Value first = transpose(slice(boxes, 1, 0, 2), 0, 1);
  const Value second = transpose(slice(boxes, 1, 2, 2), 0, 1);
  const Value low = centred ? first - second / 2 : smaller(first, second);
  const Value high = centred ? first + second / 2 : larger(first, second);
  return ir::concat({low, high, slice(high - low, 0, 0, 1) * slice(high - low, 0, 1, 1)}, 0);
}

// Whether the intersection over union is above `limit`, with a row for each box of `a` and a column for each of `b`.
Value overlaps(Value a, Value b, Value limit) {
  const auto down = [&](Row row) { return withAxis(take(a, 0, row), 1); };
  const auto across = [&](Row row) { return slice(b, 0, row, 1); };
  // These selects are single instructions. Min and Max are not, because they keep NaN.
  const auto shared = [&](Row low, Row high) {
    const Value length = select(less(down(high), across(high)), down(high), across(high)) -
                         select(less(across(low), down(low)), down(low), across(low));
    return select(less(0, length), length, 0);
  };
  const Value intersection = shared(kTop, kBottom) * shared(kLeft, kRight);
  return less(limit, intersection / (down(kArea) + across(kArea) - intersection));
}

// The number of true elements along the first axis.
Value countDown(Value mask) { return take(reduce(Op::ReduceSum, cast(mask, DType::I32), {0}), 0, 0); }

// Which boxes of the tile overlap any of the first `length` of the list.
Value struckBy(Value list, Value length, Value tile, Value limit) {
  ir::Region body;
  const Value start = body.addInput({DType::I64, {}});
  const Value struck = body.addInput({DType::Bool, {kTile}});
  const Value end = body.capture(length);
  const Value chunk = lookUp(body.capture(list), 1, smaller(start + ramp(body.graph(), kChunk), end - 1));
  const Value hits = less(0, countDown(overlaps(chunk, body.capture(tile), body.capture(limit))));
  const Values firsts{number(length, 0), constant(*list.graph, struck.node().type, {})};
  return addWhile(less(0, length), firsts, body, {less(start + kChunk, end), start + kChunk, struck | hits})[1];
}

// `strikes` says whether the box of a row suppresses that of a column, which must be a later one.
Value survivorsOf(Value alive, Value strikes) {
  ir::Region body;
  const Value kept = body.addInput(alive.node().type);
  const Value next = body.capture(alive) & equal(countDown(withAxis(kept, 1) & body.capture(strikes)), 0);
  return addWhile(scalarOf(*alive.graph, DType::Bool, 1), {alive}, body, {~allOf(equal(next, kept)), next})[0];
}

struct Candidates {
  Value table;
  Value groups;
  Value ends;  // For each group, the position after its last candidate.
};

Value keptAmong(const Candidates& all, const Size& boxes, Value mostKept, Value overlapLimit) {
  ir::Graph& outer = *all.table.graph;
  const Size count = all.groups.shape()[0];
  // The list and the mask each have a spare last place, for what a scatter is to drop.
  const Values firsts{extent(outer, 0), extent(outer, 0), constant(outer, {all.table.dtype(), {kRows, boxes + 1}}, {}),
                      constant(outer, {DType::Bool, {count + 1}}, {})};
  ir::Region body;
  const Value start = body.addInput(firsts[0].node().type);
  const Value listed = body.addInput(firsts[1].node().type);
  const Value list = body.addInput(firsts[2].node().type);
  const Value mask = body.addInput(firsts[3].node().type);
  ir::Graph& graph = body.graph();
  const Value limit = body.capture(overlapLimit);
  const Value most = body.capture(mostKept);

  const Value places = start + ramp(graph, kTile);
  const Value tile = lookUp(body.capture(all.table), 1, places);
  const Value group = lookUp(body.capture(all.groups), 0, places);
  const Value continues = equal(group, take(group, 0, 0));
  const Value alive = less(places, extent(graph, count)) & ~(continues & struckBy(list, listed, tile, limit));
  const Value lane = cast(ramp(graph, kTile), DType::I32);
  const Value precedes = less(withAxis(lane, 1), lane) & equal(withAxis(group, 1), group);
  const Value survives = survivorsOf(alive, precedes & overlaps(tile, tile, limit));
  const Value rank = cast(countDown(withAxis(survives, 1) & precedes), DType::I64) + select(continues, listed, 0);

  const Value lastGroup = take(group, 0, kTile - 1);
  const Value slots = select(survives & equal(group, lastGroup), rank, extent(graph, boxes));
  const Value length = take(rank + cast(survives, DType::I64), 0, kTile - 1);
  const Value end = lookUp(body.capture(all.ends), 0, cast(lastGroup, DType::I64));
  const Value isDone = lessEqual(most, length) | lessEqual(end, start + kTile);
  const Value next = select(isDone, end, start + kTile);
  const Values outputs{
      less(next, extent(graph, count)), next, select(isDone, 0, length),
      scatter(Op::ScatterSet, list, tile, coordinatesInPlaceOf(list.shape(), 1, {slots})),
      scatter(Op::ScatterSet, mask, survives & less(rank, most), {smaller(places, extent(graph, count))})};
  return slice(addWhile(less(0, mostKept), firsts, body, outputs)[3], 0, 0, count);
}

Results suppress(Call& c) {
  const Value isCandidate = candidatesOf(c);
  const Shape& shape = isCandidate.shape();
  const Size& boxes = shape[2];
  const Size groups = shape[0] * shape[1];
  c.sizes.requireEqual(c.raw(0).shape()[0], shape[0]);
  c.sizes.requireEqual(c.raw(0).shape()[1], boxes);
  c.sizes.requireEqual(c.raw(0).shape()[2], 4);
  const bool centred = c.flag("center_point_box");
  const Value overlapLimit = overlapLimitOf(c);
  const Size count = c.sizeIn(c.operands.size() - 1);
  if (count == 0) return {constant(c.graph, {DType::I64, {0, 3}}, {}), constant(c.graph, {DType::Bool, {0}}, {})};

  const auto groupAt = [&](Value places) { return places / extent(c.graph, boxes); };
  const auto sortedBy = [&](Value places, Value keys, bool descending) {
    return lookUp(places, 0, sortedPositions(keys, 0, descending, count));
  };
  Value places = truePositions(c, isCandidate, count);
  places = sortedBy(places, lookUp(reshape(detached(c[1]), {groups * boxes}), 0, places), true);
  if (groups != 1) places = sortedBy(places, cast(groupAt(places), DType::I32), false);
  const Value group = groupAt(places);
  const Value sample = group / extent(c.graph, shape[1]);
  const Value box = places - group * extent(c.graph, boxes);

  const Value corners = gather(detached(c[0]), coordinatesInPlaceOf(c.raw(0).shape(), 0, {sample, box}));
  const Value members = reshape(reduce(Op::ReduceSum, cast(isCandidate, DType::I64), {2}), {groups});
  const Candidates all{tableOf(corners, centred), cast(group, DType::I32), make(Op::ScanSum, {members}, {0})};
  const Value mostKept = cast(settingIn(c, 2).value_or(extent(c.graph, 0)), DType::I64);
  const Value label = group - sample * extent(c.graph, shape[1]);
  return {ir::concat({withAxis(sample, 1), withAxis(label, 1), withAxis(box, 1)}, 1),
          keptAmong(all, boxes, mostKept, overlapLimit)};
}

}  // namespace

void addSuppression(Operators& table) {
  // The reader gives it all five operands, so the count is the sixth.
  table.define("NonMaxSuppression", suppress,
               {.wants = {3}, .count = [](Call& c) { return trueCount(candidatesOf(c)); }});
}

}  // namespace sol::onnx
