#include "plugins/devices/gpu/compiler.h"

#include "ir/core/size_table.h"
#include "ir/core/text.h"
#include "ir/wire/serialize.h"
#include "plugins/devices/gpu/format/code.h"
#include "plugins/devices/gpu/format/survey.h"
#include "plugins/devices/gpu/kinds.h"
#include "sdk/export.h"

namespace sol::gpu {
namespace {

std::vector<std::string> allOptions() {
  std::vector<std::string> words{"no-float64", "no-library", "no-matrix", "no-subgroups"};
  words.insert(words.end(), backend().options.begin(), backend().options.end());
  return words;
}

// Adds to `own` the options that are for the plugin's last step.
Machine machineOf(wire::Target::Reader target, std::vector<std::string>* own = nullptr) {
  Machine machine{parseLimits(viewOf(target.getExtensions())), target.getDeterminism()};
  Limits& limits = machine.limits;
  if (limits.threads < 128 || limits.vector < 4)
    fail(SOL_INVALID, "the {} plugin knows no architecture \"{:.64}\"", backend().name,
         viewOf(target.getArchitecture()));
  if (backend().featuresOf != nullptr) machine.features = backend().featuresOf(limits);
  std::istringstream words(target.getOptions().cStr());
  for (std::string word; words >> word;) {
    if (word == "no-subgroups") limits.subgroup = 0;
    if (word == "no-subgroups" || word == "no-matrix") {
      limits.mmaM = 0;
    } else if (word == "no-library") {
      limits.library = 0;
    } else if (word == kWideOffsets && std::ranges::count(backend().options, word) > 0) {
      machine.wideOffsets = true;
    } else if (word == "no-float64") {
      limits.float64 = 0;
    } else if (std::ranges::count(backend().options, word) == 0) {
      fail(SOL_INVALID, "the {} plugin has no compiler option \"{:.64}\"; it has {}", backend().name, word,
           fmt::join(allOptions(), ", "));
    } else if (own != nullptr) {
      own->push_back(word);
    }
  }
  return machine;
}

std::string describe(std::string_view /*request*/) {
  return encode<wire::Description>([](auto out) {
    out.setRuntime(backend().name);
    out.setUsesDriver(true);
    out.setTargets(Decoded<wire::Description>(surveyOf(backend().name, backend().targets))->getDevices());
    fillList(out.initOptions(allOptions().size()), allOptions());
    out.setComposites({"softmax", "normalize", "attention", "attention_forward", "attention_gradient", "reduce_squares",
                       "pow_of_magnitude", "multiply_add", "dequantize", "unpack"});
    out.setSimt(true);
    out.setBoundsAttention(true);
    out.setFeatureBlock(16);
    out.setFusionLimit(96);
    out.setMostOutputs(8);
    out.setWritesInPlace(true);
    out.setRowsOfGroup(256);
    out.setScheduleVersion(kScheduleVersion);
  });
}

std::string schedules(std::string_view bytes) {
  const Decoded<wire::SchedulesRequest> request(bytes);
  return schedulesFor(*request, machineOf(request->getTarget()));
}

KernelCode::Gemm codeOf(const LibraryMatmul& gemm, ir::SizeTable& sizes) {
  const auto operand = [&](size_t i) {
    const auto& [buffer, strides] = gemm.operands[i];
    return KernelCode::Gemm::Operand{static_cast<uint32_t>(buffer), sizes.rows(strides)};
  };
  return {gemm.dtype,
          gemm.rounds,
          sizes.rows(gemm.extents),
          {operand(0), operand(1)},
          sizes.row(gemm.spare),
          static_cast<uint32_t>(gemm.sums),
          gemm.result,
          gemm.bias};
}

std::string compile(std::string_view bytes) {
  const Decoded<wire::KernelRequest> request(bytes);
  const Kernel kernel = ir::fromBytes(viewOf(request->getKernel()));
  std::vector<std::string> options;
  const Machine machine = machineOf(request->getTarget(), &options);
  const Lowering lowered = lowerKernel(kernel, machine, viewOf(request->getSchedule()));
  std::string source = ir::toText(kernel);
  ir::SizeTable sizes;
  KernelCode code{.symbol = request->getSymbol(),
                  .symbols = static_cast<uint32_t>(ir::symbolCount(kernel)),
                  .scratchBytes = sizes.row(lowered.scratchBytes)};
  for (const ir::Port& port : kernel.inputs()) code.textures.push_back(port.texture > 0);
  for (const ir::Port& port : kernel.outputs()) code.textures.push_back(port.texture > 0);
  for (const Part& part : lowered.parts) {
    const Emitted emitted =
        backend().emit({kernel, part, machine.limits, ir::symbolCount(kernel), options, code.symbol});
    code.programs.push_back({emitted.code, toText(part.needs), sizes.rows(part.groups)});
    if (part.gemm) code.programs.back().gemm = codeOf(*part.gemm, sizes);
    source += fmt::format("\n// Program {} of {}, in {} workgroups\n{}", code.programs.size(), lowered.parts.size(),
                          part.groups.front().text(), emitted.source);
  }
  for (const auto& [kind, a, b] : sizes.steps()) code.sizes.push_back({static_cast<SizeStep::Kind>(kind), a, b});
  return encode<wire::KernelObject>([&](auto out) {
    out.setCode(dataOf(toBytes(code)));
    out.setSource(source);
  });
}

std::string link(std::string_view bytes) {
  const Decoded<wire::LinkRequest> request(bytes);
  std::string binary;
  for (const auto object : request->getObjects()) binary += viewOf(object);
  return binary;
}

}  // namespace
}  // namespace sol::gpu

const SolCompilerPlugin* sol_compiler_plugin() {
  using namespace sol;
  static const SolCompilerPlugin table{
      {sizeof(SolCompilerPlugin), SOL_ABI_VERSION, gpu::backend().name, gpu::backend().version.c_str()},
      exported<gpu::describe>,
      exported<gpu::schedules>,
      exported<gpu::compile>,
      exported<gpu::link>};
  return &table;
}
