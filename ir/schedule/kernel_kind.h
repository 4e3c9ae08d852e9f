// How a device chooses a kernel's algorithm and its schedule, and which other schedules it offers to the tuner.
//
// A device has a list of kinds, and a kernel gets the first that matches it. The device describes itself with a type:
//
//   struct Traits {
//     using Machine = ...;   // What it knows of its target.
//     using Schedule = ...;  // A struct of knobs.
//     using Lower = ...;     // The type of a function that writes a kernel's code.
//     static constexpr std::span<const Knob<Schedule>> knobs = ...;
//   };
#pragma once

#include <bit>

#include "ir/plan/plan.h"
#include "ir/schedule/knobs.h"
#include "sdk/schemas/device.capnp.h"
#include "sdk/wire.h"

namespace sol::ir {

// A kernel, with the machine that it is compiled for.
template <class Machine>
struct KernelSite {
  KernelSite(const Kernel& kernel, const Machine& machine) : kernel(kernel), machine(machine) {
    for (NodeId id = kernel.size() - 1; id >= 0; --id) anchor = isAnchor(kernel[id]) ? id : anchor;
  }

  // The anchor, or an input if there is none.
  const Node& node() const { return kernel[std::max(anchor, 0)]; }

  const Kernel& kernel;
  const Machine& machine;
  NodeId anchor = -1;
};

using Reach = wire::SchedulesRequest::Reach;

// What the tuner asks for.
struct Search {
  Reach reach;
  std::vector<int64_t> sizes;  // Of the kernel's symbols.

  int64_t valueOf(const Size& size) const { return size.evaluate(sizes); }
};

template <class Traits>
struct KernelKind {
  using Site = KernelSite<typename Traits::Machine>;
  using Schedule = Traits::Schedule;

  bool (*matches)(const Site& site);
  Traits::Lower* lower;

  // The knobs that must not be 0. A kind without knobs leaves out this field and those after it.
  std::span<int Schedule::* const> required;
  // The schedule that a kernel has until a tuning record says otherwise.
  Schedule (*heuristic)(const Site& site);
  // Other schedules near `centre`, the most promising first.
  std::vector<Schedule> (*candidates)(const Site& site, const Schedule& centre, const Search& search);
  // Its part of the tuning key. May be null.
  std::string (*traits)(const Site& site, const Search& search);

  bool isTunable() const { return heuristic != nullptr; }

  // Parses and checks a tuning record's schedule. Empty text gives the heuristic one.
  Schedule scheduleOf(const Site& site, std::string_view text) const {
    if (!isTunable()) return {};
    if (text.empty()) return heuristic(site);
    const auto schedule = parseKnobs<Schedule>(text, Traits::knobs);
    for (const Knob<Schedule>& knob : Traits::knobs) {
      if (std::ranges::count(required, knob.field) == 0) continue;
      const auto value = static_cast<unsigned>(schedule.*knob.field);
      if (value == 0) fail(SOL_INVALID, "the schedule \"{:.200}\" needs {}= from 1 to {}", text, knob.name, knob.most);
      if (knob.powerOfTwo && !std::has_single_bit(value))
        fail(SOL_INVALID, "the schedule \"{:.200}\" needs {}= as a power of two", text, knob.name);
    }
    return schedule;
  }
};

// The last of the kinds must match every kernel.
template <class Kinds, class Site>
const auto& kindFor(const Kinds& kinds, const Site& site) {
  return **std::ranges::find_if(kinds, [&](const auto* kind) { return kind->matches(site); });
}

// What a device adds to the search of all its kinds.
struct SearchPolicy {
  std::string traitsBefore;                               // Goes into the tuning key before the kind's own traits.
  std::string traitsAfter;                                // Goes after them.
  std::function<bool(const std::string& schedule)> fits;  // If it is set, only schedules that it accepts are offered.
  size_t mostCandidates = SIZE_MAX;
  bool walks = false;  // Whether the candidates' own candidates are offered too.
};

// Writes what identifies a kernel to the tuner: the key of its tuning record, its family, its extents and its cost.
// `traits` is what sets it apart beyond its anchor's sizes. The epilogue is left out, so that layers which differ only
// there share a record. Stored records are found by this text, so it must not change.
void writeTuningKey(wire::Schedules::Builder out, const Kernel& kernel, NodeId anchor, const std::string& traits,
                    std::span<const int64_t> sizes);

// The Schedules message for a tunable kind.
template <class Traits>
std::string searchSchedules(const KernelKind<Traits>& kind, const typename KernelKind<Traits>::Site& site,
                            wire::SchedulesRequest::Reader request, const SearchPolicy& policy) {
  using Schedule = Traits::Schedule;
  const Search search{request.getReach(), vectorOf<int64_t>(request.getSizes())};
  const Schedule usual = kind.heuristic(site);
  const Schedule centre = search.reach == Reach::ALL ? usual : kind.scheduleOf(site, viewOf(request.getAround()));
  std::vector<Schedule> waiting = kind.candidates(site, centre, search);
  std::set<Schedule> seen{usual, centre};
  std::vector<std::string> offered;
  for (size_t i = 0; i < waiting.size() && offered.size() < policy.mostCandidates; ++i) {
    const Schedule next = waiting[i];
    std::string text = knobsText<Schedule>(next, Traits::knobs);
    if (!seen.insert(next).second || (policy.fits && !policy.fits(text))) continue;
    offered.push_back(std::move(text));
    if (policy.walks) std::ranges::copy(kind.candidates(site, next, search), std::back_inserter(waiting));
  }
  const std::string traits = kind.traits == nullptr ? "" : kind.traits(site, search);
  return encode<wire::Schedules>([&](auto out) {
    writeTuningKey(out, site.kernel, site.anchor, policy.traitsBefore + traits + policy.traitsAfter, search.sizes);
    fillList(out.initCandidates(offered.size()), offered);
  });
}

}  // namespace sol::ir
