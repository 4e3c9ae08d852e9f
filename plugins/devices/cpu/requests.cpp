#include "plugins/devices/cpu/requests.h"

#include "ir/serialize.h"
#include "kit/batch.h"
#include "plugins/devices/cpu/schedule.h"
#include "plugins/devices/cpu/search.h"
#include "sdk/wire.h"

namespace sol::cpu {
namespace {

ir::loop::Program answering(const Size& first, const Size& second) {
  Builder b(0);
  const ir::loop::Array answer{0, DType::I64, 2};
  store(b, answer, 0, {}, b.lower(first));
  store(b, answer, 1, {}, b.lower(second));
  return b.finish();
}

}  // namespace

std::string schedulesFor(wire::SchedulesRequest::Reader request, const Machine& machine) {
  const SearchSpace space =
      searchSpace(ir::fromBytes(viewOf(request.getKernel())), machine, vectorOf<int64_t>(request.getSizes()),
                  static_cast<Reach>(request.getReach()), viewOf(request.getAround()));
  return encode<wire::Schedules>([&](auto out) {
    out.setProblem(space.problem);
    out.setFamily(space.family);
    fillList(out.initExtents(space.extents.size()), space.extents);
    out.setCost(space.cost);
    auto candidates = out.initCandidates(space.candidates.size());
    for (unsigned i = 0; i < candidates.size(); ++i) candidates.set(i, toText(space.candidates[i]));
  });
}

std::vector<Function> functionsOf(const Kernel& kernel, const Machine& machine, wire::KernelRequest::Reader request) {
  Builder b(static_cast<int>(kernel.inputs().size()), workingType(kernel));
  const Grid grid = lowerKernel(b, kernel, machine, viewOf(request.getSchedule()));
  const std::string symbol = request.getSymbol();
  std::vector<Function> functions;
  functions.push_back({symbol, b.finish()});
  functions.push_back({symbol + SOL_GRID_SUFFIX, answering(grid.tasks, grid.scratchFloats * bytesOf(b.working()))});
  functions.push_back({symbol + SOL_ARGUMENTS_SUFFIX, answering(std::ssize(kernel.inputs()) + 1, symbolCount(kernel))});
  return functions;
}

}  // namespace sol::cpu
