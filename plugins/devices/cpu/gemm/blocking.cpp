#include "plugins/devices/cpu/gemm/blocking.h"

namespace sol::cpu {

Tiles channelsFirstTiles(const Isa& isa) {
  if (isa.registers == 32) return {{6, 4}, {8, 3}, {12, 2}, {4, 5}, {8, 2}};
  return {{6, 2}, {4, 3}, {5, 2}};
}

Schedule channelsFirstBlocking(const Isa& isa) {
  const auto [rows, vectors] = channelsFirstTiles(isa).front();
  // A block holds 128 of M, and fills less than half of the L2 cache that such processors have.
  const int depth = isa.lanes == 16 ? 768 : 384;
  return {rows, vectors, depth, depth / 2, 1};
}

// The other values of a knob that could make a difference at these sizes.
std::vector<int> BlockingSpace::valuesOf(int Schedule::* field, const Schedule& usual) const {
  if (k == 0) return {};
  const int value = usual.*field;
  if (field == &Schedule::share) {
    const int64_t units = lanesOfShare > 0 ? m / (int64_t{usual.vectors} * lanesOfShare) : m;
    if (threads == 1 || units < 2) return {};
    return usual.winograd != 0 ? std::vector{1, kNever} : std::vector{units >= int64_t{2} * value ? kNever : 1};
  }
  // What the knob would have to be to take everything at once.
  const int64_t whole = field == &Schedule::depth ? k * 4 : m * k / 256;
  std::vector<int> values;
  if (value >= 64 && value / 2 < whole) values.push_back(value / 2);
  if (value <= 4096 && value < whole) values.push_back(value * 2);
  return values;
}

std::vector<Schedule> BlockingSpace::around(const Schedule& centre, ir::Reach reach) const {
  std::vector<Schedule> found;
  const auto addTiles = [&](Schedule schedule, size_t most) {
    const Tiles ranked = tiles(schedule);
    for (const auto& tile : std::span(ranked).first(std::min(ranked.size(), most))) {
      std::tie(schedule.rows, schedule.vectors) = tile;
      found.push_back(schedule);
    }
  };
  const auto vary = [&](int Schedule::* field, const Schedule& from) {
    for (const int value : valuesOf(field, from)) found.emplace_back(from).*field = value;
  };
  if (reach == ir::Reach::ALL) {
    addTiles(centre, SIZE_MAX);
    if (otherAlgorithm) addTiles(*otherAlgorithm, SIZE_MAX);
    for (const auto field : {&Schedule::depth, &Schedule::blockKiB, &Schedule::share}) {
      for (const Schedule& known : std::vector(found)) vary(field, known);
    }
    return found;
  }
  const bool thorough = reach == ir::Reach::NEIGHBOURS;
  if (otherAlgorithm) found.push_back(*otherAlgorithm);
  addTiles(centre, thorough ? 8 : 3);
  vary(&Schedule::depth, centre);
  vary(&Schedule::blockKiB, centre);
  // A first compile leaves `share` alone. Threads that divide the work as the layer before did find their inputs in
  // their own caches, and a trial of one kernel cannot see that.
  if (thorough) vary(&Schedule::share, centre);
  return found;
}

}  // namespace sol::cpu
