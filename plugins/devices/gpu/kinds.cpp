#include "plugins/devices/gpu/kinds.h"

#include "ir/wire/serialize.h"

namespace sol::gpu {

// Each is defined at the end of its own file.
extern const KernelKind kSort, kScan, kScatter, kRows, kAttention, kDepthwise, kGemm, kMap;

namespace {

// A kernel gets the first that matches it.
constexpr std::array kKinds{&kSort, &kScan, &kScatter, &kRows, &kAttention, &kDepthwise, &kGemm, &kMap};

constexpr int kMostAccumulators = 512;
constexpr size_t kLikelyCandidates = 6;
constexpr size_t kMostCandidates = 96;

// Lowering it is the one way to know all that it needs.
bool fits(const Site& site, const std::string& schedule) {
  try {
    lowerKernel(site.kernel, site.machine, schedule);
    return true;
  } catch (const Error& error) {
    if (error.status() != SOL_INVALID) throw;
    return false;
  }
}

}  // namespace

Lowering lowerKernel(const Kernel& kernel, const Machine& machine, std::string_view text) {
  const Site site(kernel, machine);
  const KernelKind& kind = kindFor(kKinds, site);
  const Schedule schedule = kind.scheduleOf(site, text);
  if (schedule.rows * std::max(schedule.vectors, 1) * std::max(schedule.width, 1) > kMostAccumulators)
    fail(SOL_INVALID, "the schedule \"{:.200}\" gives a thread more than {} accumulators", text, kMostAccumulators);
  Lowering out(site, schedule);
  kind.lower(out);
  return out;
}

std::string schedulesFor(wire::SchedulesRequest::Reader request, const Machine& machine) {
  const Kernel kernel = ir::fromBytes(viewOf(request.getKernel()));
  const Site site(kernel, machine);
  const KernelKind& kind = kindFor(kKinds, site);
  if (!kind.isTunable()) return encode<wire::Schedules>([](auto) {});
  ir::SearchPolicy policy{
      .traitsBefore = fmt::format(" {}", nameOf(ir::loop::workingType(kernel))),
      .fits = [&](const std::string& schedule) { return fits(site, schedule); },
      .mostCandidates = request.getReach() == ir::Reach::LIKELY ? kLikelyCandidates : kMostCandidates,
      .walks = request.getReach() == ir::Reach::ALL};
  if (std::ranges::any_of(kernel.inputs(), &ir::Port::texture)) policy.traitsAfter += " from an image";
  if (kernel.outputs().front().texture > 0) policy.traitsAfter += " to an image";
  return searchSchedules(kind, site, request, policy);
}

}  // namespace sol::gpu
