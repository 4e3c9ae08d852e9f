#include "plugins/devices/cpu/head.h"

#include <cmath>

#include "ir/kernel/math.h"

namespace sol::cpu {

Head::Head(Builder& b, const Kernel& kernel, const Node& node, int lanes, const Schedule& schedule)
    : b(b),
      kernel(kernel),
      node(node),
      schedule(schedule),
      lanes(lanes),
      width(lanes * schedule.vectors),
      queries(sizeOf(kQuery, 2)),
      keys(sizeOf(kKey, 2)) {}

Shape Head::at(const Size& row, const Size& column) const {
  Shape coordinates = position;
  coordinates.insert(coordinates.end(), {row, column});
  return coordinates;
}

Value Head::read(Operand operand, const Size& row, const Size& column, const Lanes& lanes) const {
  return elementOf(b, kernel, node.operands[operand], at(row, column), lanes);
}

Size Head::forEach(const Machine& machine, const Size& parts, const Size& work,
                   const std::function<void(const Size&)>& body) {
  const Shape& shape = kernel[node.operands[kQuery]].type.shape;
  Shape units(shape.begin(), shape.end() - 2);
  units.push_back(parts);
  const Size total = product(units);
  Size tasks = min(threadsFor(machine, total * work), total);
  const Size task = taskIndex(b, tasks);
  const Size begin = boundary(b, task, tasks, total);
  b.loop(begin, boundary(b, task + 1, tasks, total), 1, [&](const Size& unit) {
    Shape place = unflatten(unit, units);
    for (size_t i = 0; i < place.size(); ++i) place[i] = b.name(place[i], units[i]);
    position.assign(place.begin(), place.end() - 1);
    body(place.back());
  });
  return tasks;
}

void Head::forEachQuery(const ir::loop::VectorBody& body) const {
  const Size end = queries % width == 0 ? first + width : b.name(min(first + width, queries));
  forEachVector(b, first, end, queries, lanes,
                [&](const Size& query, const Size& start, const Lanes& active) { body(query, start - first, active); });
}

void Head::pack(Operand operand, const Size& to) const {
  const Size features = sizeOf(operand, 1);
  if (queries % width != 0) {  // Leftovers in the unused columns could be subnormal, which is slow.
    b.loop(0, features * width, lanes, [&](const Size& i) { storeScratch(b, to + i, splat(b.real(0), lanes)); });
  }
  forEachQuery([&](const Size& query, const Size& column, const Lanes& active) {
    b.loop(features, [&](const Size& feature) {
      storeScratch(b, to + feature * width + column, splat(read(operand, query, feature, active), lanes));
    });
  });
}

void Head::score(Operand operand, const Size& panel, const Size& to) const {
  b.loop(0, keys, schedule.rows, [&](const Size& key) {
    const Shape rows = tileRows(b, key, schedule.rows, keys);
    const auto scalar = [&](int row, const Size& step, const Shape&) { return read(operand, rows[row], step); };
    Tile{schedule.rows, schedule.vectors, lanes, sizeOf(operand, 1), {}, panel, to + key * width, width, scalar}.emit(
        b);
  });
}

Value Head::exponentiate(const Size& scores, const Size& query, const Lanes& active, bool withFactors) const {
  const Value factor = scale();
  const Value peak = b.variable(splat(b.real(-HUGE_VAL), lanes));
  b.loop(keys, [&](const Size& key) {
    const Value score = fma(loadScratch(b, scores + key * width, lanes), factor, read(kBias, query, key, active));
    storeScratch(b, scores + key * width, score);
    b.assign(peak, compute(Op::Max, {b.read(peak), score}));
  });
  const Value highest = b.read(peak);
  const Value allMasked = compute(Op::Equal, {highest, b.real(-HUGE_VAL)});
  const Value origin = select(allMasked, b.real(0), highest);
  const Value sum = b.variable(splat(b.real(0), lanes));
  b.loop(keys, [&](const Size& key) {
    const Value weight = ir::loop::elementwise(Op::Exp, {loadScratch(b, scores + key * width, lanes) - origin});
    storeScratch(b, scores + key * width, withFactors ? weight * read(kFactors, query, key, active) : weight);
    b.assign(sum, b.read(sum) + weight);
  });
  return select(allMasked, b.real(0), b.real(1) / b.read(sum));
}

void Head::mix(Operand operand, const Size& weights, const Size& sums, const Sink& sink) const {
  const Size features = sizeOf(operand, 1);
  b.loop(0, features, schedule.rows, [&](const Size& feature) {
    const Shape rows = tileRows(b, feature, schedule.rows, features);
    const auto scalar = [&](int row, const Size& step, const Shape&) { return read(operand, step, rows[row]); };
    Tile{schedule.rows, schedule.vectors, lanes, keys, {}, weights, sums, width, scalar}.emit(b);
    forEachQuery([&](const Size& query, const Size& column, const Lanes& active) {
      b.loop(b.name(min(features - feature, schedule.rows)), [&](const Size& row) {
        sink(query, feature + row, column, active, loadScratch(b, sums + row * width + column, lanes));
      });
    });
  });
}

}  // namespace sol::cpu
