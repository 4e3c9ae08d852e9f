#include "daemon/worker/tasks.h"

#include <fcntl.h>

#include "ir/plan_wire.h"
#include "ir/serialize.h"
#include "ir/text.h"
#include "sdk/descriptor.h"
#include "sdk/digest.h"
#include "sdk/library.h"
#include "sdk/wire.h"

namespace sol::worker {
namespace {

std::string inspect(const std::string& path, bool device) {
  const SolPluginHeader& header = device ? loadCompiler(path).header : loadFramework(path).header;
  return encode<wire::Inspection>([&](auto out) {
    out.setName(header.name);
    out.setVersion(header.version);
    out.setBuildId(digest(readWhole(Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC))) + header.version));
    if (device) out.setDescription(dataOf(callPlugin(loadCompiler(path).describe, SolBytes{})));
  });
}

std::string lower(wire::LowerRequest::Reader request) {
  const ir::Plan plan =
      ir::lower(ir::fromBytes(viewOf(request.getNetwork())), ir::readTraits(request.getDescription()));
  const auto symbols = vectorOf<int64_t>(request.getSizes());
  const auto sizeAt = [&](const ir::Size& size) {
    const std::set<int> used = size.symbols();
    return used.empty() || *used.rbegin() < std::ssize(symbols) ? size.evaluate(symbols) : size.nominal();
  };
  return encode<wire::Lowered>([&](auto out) {
    writePlan(out.initPlan(), plan);
    auto kernels = out.initKernels(plan.kernels.size());
    for (const ir::Step& step : plan.steps) {
      const auto* launch = std::get_if<ir::Launch>(&step);
      if (launch == nullptr) continue;
      auto kernel = kernels[launch->kernel];
      kernel.setLaunches(kernel.getLaunches() + 1);
      if (kernel.getLaunches() > 1) continue;
      kernel.setGraph(dataOf(toBytes(plan.kernels[launch->kernel])));
      kernel.setHash(canonicalHash(plan.kernels[launch->kernel]));
      auto sizes = kernel.initSizes(launch->sizes.size());
      for (unsigned i = 0; i < sizes.size(); ++i) sizes.set(i, sizeAt(launch->sizes[i]));
    }
  });
}

}  // namespace

std::string runTask(wire::Task::Reader task) {
  using enum wire::Task::Kind;
  const std::string plugin = task.getPlugin();
  const std::string_view payload = viewOf(task.getPayload());
  switch (task.getKind()) {
    case INSPECT_FRAMEWORK: return inspect(plugin, false);
    case INSPECT_DEVICE: return inspect(plugin, true);
    case PARSE: return callPlugin(loadFramework(plugin).parse, borrow(payload));
    case LOWER: return lower(*Decoded<wire::LowerRequest>(payload));
    case SCHEDULES: return callPlugin(loadCompiler(plugin).schedules, borrow(payload));
    case COMPILE: return callPlugin(loadCompiler(plugin).compile, borrow(payload));
    case LINK: return callPlugin(loadCompiler(plugin).link, borrow(payload));
    case MEASURE: return measure(*Decoded<wire::MeasureRequest>(payload));
  }
  fail(SOL_INVALID, "unknown task");
}

}  // namespace sol::worker
