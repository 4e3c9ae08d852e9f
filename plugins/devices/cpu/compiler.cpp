// The compiler half's entry points.
#include <fmt/ranges.h>
#include "plugins/devices/cpu/emit.h"
#include "plugins/devices/llvm/machine.h"
#include "runtime/host/processor.h"
#include "sdk/determinism.h"
#include "sdk/export.h"

namespace sol::cpu {
namespace {

// `has` says whether the target has the feature of that name.
const ByteExtension* byteExtensionOf(const Isa& isa, const std::function<bool(const std::string&)>& has) {
  const auto* const found = std::ranges::find_if(kByteExtensions, [&](const ByteExtension& each) {
    return each.name == isa.needs || (each.base == isa.needs && isa.name == isa.needs && has(std::string(each.name)));
  });
  return found == kByteExtensions.end() ? nullptr : found;
}

Machine machineOf(wire::Target::Reader target) {
  if (target.getOptions().size() > 0) fail(SOL_INVALID, "the CPU plugin takes no compiler options");
  const std::string_view name = viewOf(target.getArchitecture());
  const auto* const isa = std::ranges::find(kIsas, name, &Isa::name);
  if (isa == kIsas.end()) fail(SOL_INVALID, "the CPU plugin knows no architecture \"{}\"", name);
  const std::string extensions = fmt::format(" {} ", viewOf(target.getExtensions()));
  const auto has = [&](const std::string& name) { return extensions.find(" " + name + " ") != std::string::npos; };
  return {*isa, std::max(static_cast<int>(target.getThreads()), 1),
          (target.getDeterminism() & kConvNonDeterministic) != 0, has(kBFloat), byteExtensionOf(*isa, has)};
}

// Those that this machine can run, its own first.
std::vector<const Isa*> hostIsas() {
  std::vector<const Isa*> found;
  for (const Isa& isa : kIsas) {
    if (sol_processor_has(std::string(isa.needs).c_str())) found.push_back(&isa);
  }
  return found;
}

std::string hostExtensions(const Isa& isa) {
  std::vector<std::string_view> names;
  const auto has = [](const std::string& name) { return sol_processor_has(name.c_str()); };
  if (has(kBFloat)) names.emplace_back(kBFloat);
  if (const ByteExtension* bytes = byteExtensionOf(isa, has)) names.push_back(bytes->name);
  return fmt::format("{}", fmt::join(names, " "));
}

std::string describe(std::string_view /*request*/) {
  return encode<wire::Description>([](auto out) {
    const std::vector<const Isa*> isas = hostIsas();
    auto device = out.initDevices(1)[0];
    std::array<char, 256> model{};
    sol_processor_model(model.data(), model.size());
    device.setModel(model.data());
    if (isas.empty()) {
      device.setName("cpu");
      device.setUnavailable("this processor has neither SSE4.2 nor NEON");
    } else {
      device.setName(std::string(isas.front()->device));
      device.setArchitecture(std::string(isas.front()->name));
    }
    auto runs = device.initRuns(isas.size());
    for (unsigned i = 0; i < runs.size(); ++i) runs.set(i, std::string(isas[i]->name));
    auto targets = out.initTargets(std::ranges::count_if(kIsas, [](const Isa& isa) { return !isa.model.empty(); }));
    for (unsigned i = 0; i < targets.size(); ++i) {
      targets[i].setName(std::string(kIsas[i].device));
      targets[i].setModel(std::string(kIsas[i].model));
      targets[i].setArchitecture(std::string(kIsas[i].name));
    }
    out.setRuntime("cpu");
    out.setComposites({"softmax", "normalize", "hadamard", "attention", "attention_forward", "attention_gradient",
                       "partial_attention", "argnth", "multiply_add", "dequantize", "unpack", "integer_matmul",
                       "integer_conv", "grouped_matmul"});
    out.setBoundsAttention(true);
    out.setChains(true);
    describeKernels(out);
    out.setFeatureBlock(16);  // A cache line.
    out.setPairsBFloat(sol_processor_has(kBFloat));
    if (!isas.empty()) device.setExtensions(hostExtensions(*isas.front()));
  });
}

std::string schedules(std::string_view bytes) {
  const Decoded<wire::SchedulesRequest> request(bytes);
  return schedulesFor(*request, machineOf(request->getTarget()));
}

std::string compile(std::string_view bytes) {
  const Decoded<wire::KernelRequest> request(bytes);
  const Machine machine = machineOf(request->getTarget());
  return objectFor(*request, machine, [&](auto functions) { return compileObject(functions, machine); });
}

std::string link(std::string_view bytes) {
  return codegen::linkFlatCode(viewsOf(Decoded<wire::LinkRequest>(bytes)->getObjects()));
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
