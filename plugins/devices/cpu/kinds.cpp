#include "plugins/devices/cpu/kinds.h"

#include "ir/core/text.h"
#include "ir/wire/serialize.h"
#include "runtime/host/batch.h"

namespace sol::cpu {

// Each is defined at the end of its own file.
extern const KernelKind kChain, kColumns, kRows, kSort, kScan, kScatter, kAttention, kPartialAttention,
    kAttentionGradient, kDepthwise, kDepthwiseGradient, kDenseGradient, kNarrowGradient, kFewFilters, kWinograd,
    kWinograd1d, kGroupedGemm, kChannelsLastGemm, kChannelsFirstGemm, kTranspose, kMap;

namespace {

// A kernel gets the first that matches it.
constexpr std::array kKinds{&kChain,
                            &kColumns,
                            &kRows,
                            &kSort,
                            &kScan,
                            &kScatter,
                            &kAttention,
                            &kPartialAttention,
                            &kAttentionGradient,
                            &kDepthwise,
                            &kDepthwiseGradient,
                            &kDenseGradient,
                            &kNarrowGradient,
                            &kFewFilters,
                            &kWinograd,
                            &kWinograd1d,
                            &kGroupedGemm,
                            &kChannelsLastGemm,
                            &kChannelsFirstGemm,
                            &kTranspose,
                            &kMap};

ir::loop::Function answering(const Size& first, const Size& second) {
  Builder b(0);
  const ir::loop::Array answer{0, DType::I64, 2};
  store(b, answer, 0, {}, b.lower(first));
  store(b, answer, 1, {}, b.lower(second));
  return b.finish();
}

}  // namespace

void describeKernels(wire::Description::Builder out) {
  out.setFeatureMajor(true);
  out.setFusionLimit(48);
  out.setMostOutputs(8);
  out.setWritesInPlace(true);
  out.setRowsOfGroup(8);
  out.setScheduleVersion(kScheduleVersion);
}

const KernelKind& kindOf(const Site& site) { return kindFor(kKinds, site); }

std::string schedulesFor(wire::SchedulesRequest::Reader request, const Machine& machine) {
  const Kernel kernel = ir::fromBytes(viewOf(request.getKernel()));
  const Site site(kernel, machine);
  const KernelKind& kind = kindOf(site);
  if (!kind.isTunable()) return encode<wire::Schedules>([](auto) {});
  // Narrower operands shift the balance between memory and arithmetic.
  ir::SearchPolicy policy;
  for (const ir::Port& port : kernel.inputs()) {
    const ir::Type& type = kernel[port.node].type;
    const bool isNarrow = isFloat(type.dtype) ? type.dtype != DType::F32 : type.dtype == DType::I8;
    if (isNarrow && type.rank() > 1) policy.traitsAfter += fmt::format(" {}", nameOf(type.dtype));
  }
  return searchSchedules(kind, site, request, policy);
}

std::string objectFor(wire::KernelRequest::Reader request, const Machine& machine,
                      const std::function<std::string(std::span<const Entry>)>& compile) {
  const Kernel kernel = ir::fromBytes(viewOf(request.getKernel()));
  // Scratch memory has the anchor's dtype.
  Builder b(static_cast<int>(kernel.inputs().size()), ir::loop::workingType(kernel));
  Isa isa = machine.isa;
  if (b.working() == DType::F64) isa.lanes /= 2;
  const Machine adapted{isa, machine.threads, machine.mayTransform, machine.pairsBFloat, machine.bytes};
  const Site site(kernel, adapted);
  const KernelKind& kind = kindOf(site);
  const Grid grid = kind.lower(b, site, kind.scheduleOf(site, viewOf(request.getSchedule())));
  const std::string symbol = request.getSymbol();
  std::vector<Entry> functions;
  functions.push_back({symbol, b.finish()});
  functions.push_back({symbol + SOL_GRID_SUFFIX, answering(grid.tasks, grid.scratchFloats * bytesOf(b.working()))});
  functions.push_back({symbol + SOL_ARGUMENTS_SUFFIX,
                       answering(std::ssize(kernel.inputs()) + std::ssize(kernel.outputs()), symbolCount(kernel))});
  return encode<wire::KernelObject>([&](auto out) {
    out.setCode(dataOf(compile(functions)));
    out.setSource(ir::toText(kernel) + "\n" + toText(functions.front().program));
  });
}

}  // namespace sol::cpu
