// The compiler half's entry points.
#include <llvm-c/Core.h>

#include "ir/serialize.h"
#include "ir/text.h"
#include "plugins/devices/cpu/backend.h"
#include "plugins/devices/cpu/entry.h"
#include "plugins/devices/cpu/schedule.h"
#include "plugins/devices/cpu/search.h"
#include "plugins/devices/llvm/machine.h"
#include "sdk/determinism.h"
#include "sdk/export.h"
#include "sdk/schemas/device.capnp.h"
#include "sdk/wire.h"

namespace sol::cpu {
namespace {

constexpr const char* kBFloat = "bf16";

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
  const SearchSpace space = searchSpace(ir::fromBytes(viewOf(request->getKernel())), machineOf(request->getTarget()),
                                        vectorOf<int64_t>(request->getSizes()), static_cast<Reach>(request->getReach()),
                                        viewOf(request->getAround()));
  return encode<wire::Schedules>([&](auto out) {
    out.setProblem(space.problem);
    out.setFamily(space.family);
    fillList(out.initExtents(space.extents.size()), space.extents);
    out.setCost(space.cost);
    auto candidates = out.initCandidates(space.candidates.size());
    for (unsigned i = 0; i < candidates.size(); ++i) candidates.set(i, toText(space.candidates[i]));
  });
}

ir::loop::Program answering(const Size& first, const Size& second) {
  Builder b(0);
  const ir::loop::Array answer{0, DType::I64, 2};
  store(b, answer, 0, {}, b.lower(first));
  store(b, answer, 1, {}, b.lower(second));
  return b.finish();
}

std::string compile(std::string_view bytes) {
  const Decoded<wire::KernelRequest> request(bytes);
  const Kernel kernel = ir::fromBytes(viewOf(request->getKernel()));
  const Machine machine = machineOf(request->getTarget());
  Builder b(static_cast<int>(kernel.inputs().size()), workingType(kernel));
  const Grid grid = lowerKernel(b, kernel, machine, viewOf(request->getSchedule()));
  const std::string symbol = request->getSymbol();
  const std::array functions{
      Function{symbol, b.finish()},
      Function{symbol + kGridSuffix, answering(grid.tasks, grid.scratchFloats * bytesOf(b.working()))},
      Function{symbol + kArgumentsSuffix, answering(std::ssize(kernel.inputs()) + 1, symbolCount(kernel))}};
  Isa isa = machine.isa;
  if (machine.pairsBFloat && !isa.withBFloat.empty()) isa.features = isa.withBFloat;
  return encode<wire::KernelObject>([&](auto out) {
    out.setCode(dataOf(compileObject(functions, isa)));
    out.setSource(ir::toText(kernel) + "\n" + toText(functions.front().program));
  });
}

std::string link(std::string_view bytes) {
  const Decoded<wire::LinkRequest> request(bytes);
  std::vector<std::string_view> objects;
  for (const auto object : request->getObjects()) objects.push_back(viewOf(object));
  return codegen::linkImage(objects);
}

std::string versionText() {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned patch = 0;
  LLVMGetVersion(&major, &minor, &patch);
  return fmt::format("{} (LLVM {}.{}.{})", SOL_VERSION, major, minor, patch);
}

}  // namespace
}  // namespace sol::cpu

const SolCompilerPlugin* sol_compiler_plugin() {
  using namespace sol;
  static const std::string version = cpu::versionText();
  static const SolCompilerPlugin table{{sizeof(SolCompilerPlugin), SOL_ABI_VERSION, "cpu", version.c_str()},
                                       exported<cpu::describe>,
                                       exported<cpu::schedules>,
                                       exported<cpu::compile>,
                                       exported<cpu::link>};
  return &table;
}
