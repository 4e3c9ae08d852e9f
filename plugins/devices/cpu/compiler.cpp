// The compiler half's entry points.
#include <algorithm>

#include "ir/serialize.h"
#include "ir/text.h"
#include "plugins/devices/cpu/backend.h"
#include "plugins/devices/cpu/schedule.h"
#include "plugins/devices/llvm/machine.h"
#include "sdk/determinism.h"
#include "sdk/export.h"
#include "sdk/schemas/device.capnp.h"
#include "sdk/wire.h"

namespace sol::cpu {
namespace {

Machine machineOf(wire::Target::Reader target) {
  if (target.getOptions().size() > 0) fail(SOL_INVALID, "the CPU plugin takes no compiler options");
  return {isaNamed(viewOf(target.getArchitecture())), std::max(static_cast<int>(target.getThreads()), 1),
          (target.getDeterminism() & kConvNonDeterministic) != 0, viewOf(target.getExtensions()) == kBFloat};
}

std::string describe(std::string_view /*request*/) {
  return encode<wire::Description>([](auto out) {
    const std::vector<const Isa*> isas = hostIsas();
    auto device = out.initDevices(1)[0];
    device.setModel(hostModel());
    if (isas.empty()) {
      device.setName("cpu");
      device.setUnavailable("this processor has neither SSE4.2 nor NEON");
    } else {
      device.setName(std::string(isas.front()->device));
      device.setArchitecture(std::string(isas.front()->name));
    }
    std::vector<std::string> architectures;
    architectures.reserve(isas.size());
    for (const Isa* isa : isas) architectures.emplace_back(isa->name);
    fillList(device.initRuns(architectures.size()), architectures);
    auto targets = out.initTargets(std::ranges::count_if(allIsas(), [](const Isa& isa) { return !isa.model.empty(); }));
    for (unsigned i = 0; i < targets.size(); ++i) {
      targets[i].setName(std::string(allIsas()[i].device));
      targets[i].setModel(std::string(allIsas()[i].model));
      targets[i].setArchitecture(std::string(allIsas()[i].name));
    }
    out.setRuntime("cpu");
    out.setComposites({"softmax", "normalize", "attention", "attention_gradient"});
    out.setFeatureMajor(true);
    out.setFeatureBlock(16);  // A cache line.
    out.setPairsBFloat(hostHasBFloat());
    if (hostHasBFloat()) device.setExtensions(kBFloat);
    out.setFusionLimit(48);
    out.setScheduleVersion(kScheduleVersion);
  });
}

std::string schedules(std::string_view bytes) {
  const Decoded<wire::SchedulesRequest> request(bytes);
  return schedulesFor(*request, machineOf(request->getTarget()));
}

std::string compile(std::string_view bytes) {
  const Decoded<wire::KernelRequest> request(bytes);
  const Kernel kernel = ir::fromBytes(viewOf(request->getKernel()));
  const Machine machine = machineOf(request->getTarget());
  const std::vector<Function> functions = functionsOf(kernel, machine, *request);
  return encode<wire::KernelObject>([&](auto out) {
    out.setCode(dataOf(compileObject(functions, machine.isa, machine.pairsBFloat)));
    out.setSource(ir::toText(kernel) + "\n" + toText(functions.front().program));
  });
}

std::string link(std::string_view bytes) {
  return codegen::linkFlatImage(viewsOf(Decoded<wire::LinkRequest>(bytes)->getObjects()));
}

}  // namespace
}  // namespace sol::cpu

const SolCompilerPlugin* sol_compiler_plugin() {
  using namespace sol;
  static const std::string version = fmt::format("{} (LLVM {})", SOL_VERSION, sol::codegen::llvmVersion());
  static const SolCompilerPlugin table{{sizeof(SolCompilerPlugin), SOL_ABI_VERSION, "cpu", version.c_str()},
                                       exported<cpu::describe>,
                                       exported<cpu::schedules>,
                                       exported<cpu::compile>,
                                       exported<cpu::link>};
  return &table;
}
