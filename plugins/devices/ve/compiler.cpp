// The compiler half for NEC's SX-Aurora: the CPU's loops and schedules, with vectors of 256 lanes.
#include "plugins/devices/llvm/machine.h"
#include "plugins/devices/ve/emit.h"
#include "plugins/devices/ve/vectors.h"
#include "sdk/export.h"

namespace sol::ve {
namespace {

constexpr int kCores = 8;
constexpr const char* kEmulate = "emulate";
// Half of its registers are left for the addresses and conditions, which are vectors too.
constexpr cpu::Isa kIsa{.name = "aurora", .device = "ve", .lanes = kLanes, .registers = 32};

cpu::Machine machineOf(wire::Target::Reader target) {
  if (target.getOptions().size() > 0 && viewOf(target.getOptions()) != kEmulate)
    fail(SOL_INVALID, "the ve plugin has no compiler option \"{:.64}\"; it has {}", viewOf(target.getOptions()),
         kEmulate);
  return {kIsa, kCores};
}

// Lanes run over pixels and tokens, of which there are far more than features.
std::string describe(std::string_view /*request*/) {
  return encode<wire::Description>([](auto out) {
    auto target = out.initTargets(1)[0];
    target.setName("ve");
    target.setModel("NEC Vector Engine");
    target.setArchitecture(std::string(kIsa.name));
    out.setRuntime("ve");
    out.setUsesDriver(true);
    out.setOptions({kEmulate});
    out.setComposites({"softmax", "normalize"});
    cpu::describeKernels(out);
  });
}

std::string schedules(std::string_view bytes) {
  const Decoded<wire::SchedulesRequest> request(bytes);
  return schedulesFor(*request, machineOf(request->getTarget()));
}

std::string compile(std::string_view bytes) {
  const Decoded<wire::KernelRequest> request(bytes);
  const bool emulated = viewOf(request->getTarget().getOptions()) == kEmulate;
  return objectFor(*request, machineOf(request->getTarget()),
                   [&](auto functions) { return compileObject(functions, emulated); });
}

// lld cannot link for it, so a code object is an archive. The runtime half has NEC's toolchain do the rest.
std::string link(std::string_view bytes) {
  return codegen::archiveOf(viewsOf(Decoded<wire::LinkRequest>(bytes)->getObjects()));
}

}  // namespace
}  // namespace sol::ve

const SolCompilerPlugin* sol_compiler_plugin() {
  using namespace sol;
  static const std::string version = fmt::format("{} (LLVM {})", SOL_VERSION, codegen::llvmVersion());
  static const SolCompilerPlugin table{{sizeof(SolCompilerPlugin), SOL_ABI_VERSION, "ve", version.c_str()},
                                       exported<ve::describe>,
                                       exported<ve::schedules>,
                                       exported<ve::compile>,
                                       exported<ve::link>};
  return &table;
}
