#include "plugins/devices/cpu/schedule.h"

#include <array>
#include <charconv>

#include "plugins/devices/cpu/heuristics.h"
#include "sdk/error.h"

namespace sol::cpu {
namespace {

struct Knob {
  std::string_view name;
  int Schedule::* field;
  int limit;
  int least = 1;  // A knob that may be 0 is left out of the text then.
};

constexpr auto kKnobs = std::to_array<Knob>({{"rows", &Schedule::rows, 16},
                                             {"vectors", &Schedule::vectors, 16},
                                             {"depth", &Schedule::depth, 1 << 16},
                                             {"block", &Schedule::blockKiB, 1 << 14},
                                             {"share", &Schedule::share, kNever},
                                             {"winograd", &Schedule::winograd, 1, 0}});

}  // namespace

std::string toText(const Schedule& schedule) {
  std::vector<std::string> words;
  words.reserve(kKnobs.size());
  for (const Knob& knob : kKnobs) {
    if (schedule.*knob.field != 0) words.push_back(fmt::format("{}={}", knob.name, schedule.*knob.field));
  }
  return fmt::format("{}", fmt::join(words, " "));
}

Schedule parseSchedule(std::string_view text) {
  Schedule schedule;
  for (const Knob& knob : kKnobs) {
    const size_t found = text.find(std::string(knob.name) + "=");
    int& value = schedule.*knob.field;
    if (found != std::string_view::npos)
      std::from_chars(text.begin() + found + knob.name.size() + 1, text.end(), value);
    if (value < knob.least || value > knob.limit) {
      fail(SOL_INVALID, "the schedule \"{}\" needs {}= from {} to {}", text, knob.name, knob.least, knob.limit);
    }
  }
  return schedule;
}

DType workingType(const Kernel& kernel) {
  const std::optional<NodeId> anchor = ir::loop::anchorOf(kernel);
  return anchor ? kernel[*anchor].type.dtype : DType::F32;
}

Grid lowerKernel(Builder& b, const Kernel& kernel, const Machine& target, std::string_view schedule) {
  Isa isa = target.isa;
  if (b.working() == DType::F64) isa.lanes /= 2;
  const Machine machine{isa, target.threads, target.mayTransform, target.pairsBFloat};
  const std::optional<NodeId> anchor = ir::loop::anchorOf(kernel);
  if (!anchor) return lowerMap(b, kernel, machine);
  const auto chosen = [&] { return schedule.empty() ? heuristic(kernel, *anchor, machine) : parseSchedule(schedule); };
  switch (loopsFor(kernel, *anchor, machine)) {
    case Loops::Rows: return lowerRows(b, kernel, *anchor, machine);
    case Loops::Scan: return lowerScan(b, kernel, *anchor, machine);
    case Loops::Sort: return lowerSort(b, kernel, *anchor, machine);
    case Loops::Scatter: return lowerScatter(b, kernel, *anchor, machine);
    case Loops::Contraction: return lowerContraction(b, kernel, *anchor, machine, chosen());
    case Loops::FeatureLanes: {
      const Schedule own = chosen();
      const bool transforms = own.winograd != 0 && allowsWinograd(kernel, *anchor, machine);
      return (transforms ? lowerWinograd : lowerFeatureLanes)(b, kernel, *anchor, machine, own);
    }
    case Loops::Depthwise: return lowerDepthwise(b, kernel, *anchor, machine, chosen());
    case Loops::WindowSums: return lowerWindowSums(b, kernel, *anchor, machine);
    case Loops::Attention:
      return (kernel[*anchor].op == Op::Attention ? lowerAttention : lowerAttentionGradient)(b, kernel, *anchor,
                                                                                             machine, chosen());
    default: return lowerMap(b, kernel, machine);
  }
}

}  // namespace sol::cpu
