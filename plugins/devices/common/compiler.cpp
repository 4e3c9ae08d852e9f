#include "plugins/devices/common/compiler.h"

#include <algorithm>
#include <sstream>

#include "ir/serialize.h"
#include "ir/size_table.h"
#include "ir/text.h"
#include "plugins/devices/common/gpu.capnp.h"
#include "plugins/devices/common/search.h"
#include "sdk/export.h"
#include "sdk/wire.h"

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
  std::istringstream words(target.getOptions().cStr());
  for (std::string word; words >> word;) {
    if (word == "no-subgroups") limits.subgroup = 0;
    if (word == "no-subgroups" || word == "no-matrix") {
      limits.matrixRows = 0;
    } else if (word == "no-library") {
      limits.library = 0;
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
    auto targets = out.initTargets(backend().targets.size());
    for (unsigned i = 0; i < targets.size(); ++i) writeDevice(targets[i], backend().name, backend().targets[i]);
    fillList(out.initOptions(allOptions().size()), allOptions());
    out.setComposites({"softmax", "normalize", "attention"});
    out.setFeatureBlock(16);
    out.setFusionLimit(48);
    out.setScheduleVersion(kScheduleVersion);
  });
}

std::string schedules(std::string_view bytes) {
  const Decoded<wire::SchedulesRequest> request(bytes);
  return encode<wire::Schedules>([&](auto out) {
    writeSearchSpace(out, ir::fromBytes(viewOf(request->getKernel())), machineOf(request->getTarget()), *request);
  });
}

void writeProduct(wire::LibraryProduct::Builder out, const LibraryProduct& product, ir::SizeTable& sizes) {
  out.setDtype(static_cast<wire::DType>(product.dtype));
  out.setRounds(product.rounds);
  out.setSums(product.sums);
  out.setSpare(sizes.row(product.spare));
  fillList(out.initExtents(product.extents.size()), sizes.rows(product.extents));
  auto operands = out.initOperands(product.operands.size());
  for (unsigned i = 0; const auto& [buffer, strides] : product.operands) {
    operands[i].setBuffer(buffer);
    fillList(operands[i++].initStrides(strides.size()), sizes.rows(strides));
  }
}

std::string compile(std::string_view bytes) {
  const Decoded<wire::KernelRequest> request(bytes);
  const Kernel kernel = ir::fromBytes(viewOf(request->getKernel()));
  std::vector<std::string> options;
  const Machine machine = machineOf(request->getTarget(), &options);
  const Lowering lowered = lowerKernel(kernel, machine, viewOf(request->getSchedule()));
  std::string source = ir::toText(kernel);
  const std::string code = encode<wire::GpuKernel>([&](auto out) {
    ir::SizeTable sizes;
    out.setSymbol(request->getSymbol());
    out.setSymbols(ir::symbolCount(kernel));
    out.setScratchBytes(sizes.row(lowered.scratchBytes));
    auto images = out.initImages(kernel.inputs().size() + 1);
    for (unsigned i = 0; i < images.size(); ++i)
      images.set(i, (i < kernel.inputs().size() ? kernel.inputs()[i] : kernel.outputs().front()).image > 0);
    auto programs = out.initPrograms(lowered.parts.size());
    for (unsigned i = 0; i < programs.size(); ++i) {
      const Part& part = lowered.parts[i];
      const Emitted emitted = backend().emit({kernel, part, machine.limits, ir::symbolCount(kernel), options});
      source += fmt::format("\n// Program {} of {}, in {} workgroups\n{}", i + 1, programs.size(),
                            part.groups.front().text(), emitted.source);
      programs[i].setCode(dataOf(emitted.code));
      programs[i].setNeeds(toText(part.needs));
      fillList(programs[i].initGroups(part.groups.size()), sizes.rows(part.groups));
      if (part.product) writeProduct(programs[i].initProduct(), *part.product, sizes);
    }
    sizes.write(out.initSizes(sizes.size()));
  });
  return encode<wire::KernelObject>([&](auto out) {
    out.setCode(dataOf(code));
    out.setSource(source);
  });
}

std::string link(std::string_view bytes) {
  const Decoded<wire::LinkRequest> request(bytes);
  return encode<wire::GpuModule>([&](auto out) { out.setKernels(request->getObjects()); });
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
