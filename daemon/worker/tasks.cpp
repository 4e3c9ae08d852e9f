#include "daemon/worker/tasks.h"

#include <unistd.h>
#include <cmath>

#include "daemon/worker/descriptors.h"
#include "daemon/worker/outline.h"
#include "ir/core/size_table.h"
#include "ir/core/text.h"
#include "ir/core/texture.h"
#include "ir/core/value.h"
#include "ir/plan/flatten.h"
#include "ir/wire/options.h"
#include "ir/wire/serialize.h"
#include "sdk/wire.h"
#include "support/crypto/digest.h"
#include "support/os/descriptor.h"
#include "timing/backend.h"
#include "timing/comparer.h"

namespace sol::worker {
namespace {

std::string inspect(const SolPluginHeader& header, std::string_view description) {
  return encode<wire::Inspection>([&](auto out) {
    out.setName(header.name);
    out.setVersion(header.version);
    out.setBuildId(digest(readWhole(Descriptor(dup(kPlugin))), header.version));
    out.setDescription(dataOf(description));
  });
}

std::string check(wire::CheckRequest::Reader request) {
  const ir::Graph network = ir::checkedNetwork(viewOf(request.getGraph()), request.getMaxNodes());
  return encode<wire::Checked>([&](auto out) {
    out.setNetwork(dataOf(toBytes(network)));
    const auto inputs = portLines(network, network.inputs());
    const auto outputs = portLines(network, network.outputs());
    fillList(out.initInputs(inputs.size()), inputs);
    fillList(out.initOutputs(outputs.size()), outputs);
    out.setSketch(sketchOf(network));
  });
}

std::string compare(wire::CompareRequest::Reader request) {
  const auto found = differences(ir::fromBytes(viewOf(request.getBefore())), ir::fromBytes(viewOf(request.getAfter())));
  return fmt::format("{}", fmt::join(found, "; "));
}

// The values of the network's symbols at the caller's input shapes, for tuning trials.
std::vector<int64_t> symbolValues(const ir::Graph& network, wire::Recipe::Reader request) {
  const auto dimensions = request.getDimensions();
  std::vector<int64_t> values;
  unsigned position = 0;
  for (const ir::Port& port : network.inputs()) {
    for (const ir::Size& size : network[port.node].type.shape) {
      const auto binding = ir::bindingBy(size);
      if (position < dimensions.size() && binding && static_cast<unsigned>(binding->symbol) < dimensions.size()) {
        values.resize(std::max<size_t>(values.size(), binding->symbol + 1), 1);
        values[binding->symbol] = dimensions[position] / binding->multiple;
      }
      ++position;
    }
  }
  return values;
}

void writeOperands(wire::Lowered::Kernel::Builder out, const ir::Graph& kernel) try {
  const auto sizes = vectorOf<int64_t>(out.getSizes().asReader());
  std::vector<ir::Port> ports = kernel.inputs();
  ports.insert(ports.end(), kernel.outputs().begin(), kernel.outputs().end());
  auto operands = out.initOperands(ports.size());
  for (unsigned i = 0; i < ports.size(); ++i) {
    const ir::Type& type = kernel[ports[i].node].type;
    const std::optional<ir::Subarray>& part = ports[i].subarray;
    ir::Size elements = part ? part->elements : product(type.shape);
    if (ports[i].texture > 0) {
      const auto [width, height] = textureExtents(type.shape, ports[i].texture);
      operands[i].setTextureWidth(width.evaluate(sizes));
      operands[i].setTextureHeight(height.evaluate(sizes));
      elements = width * height * ir::kTexel;
    }
    operands[i].setDtype(static_cast<wire::DType>(type.dtype));
    operands[i].setBytes((elements * bytesOf(type.dtype)).evaluate(sizes));
    operands[i].setParameter(ports[i].parameter);
    operands[i].setIsOutput(i >= kernel.inputs().size());
  }
} catch (const Error&) {  // If a size overflows, the kernel cannot be timed, but the plan is still made.
  out.initOperands(0);
}

std::string comparerFor(wire::Operand::Reader operand) {
  ir::Graph graph;
  const ir::Type rows{static_cast<DType>(operand.getDtype()), {ir::Size::symbol(0), timing::kComparedRow}};
  const ir::Value a = cast(ir::Value{&graph, graph.addInput(rows, ir::Axes{0, 1})}, DType::F32);
  const ir::Value b = cast(ir::Value{&graph, graph.addInput(rows, ir::Axes{0, 1})}, DType::F32);
  const ir::Value k = broadcast(ir::Value{&graph, graph.addInput({DType::F32, {}}, ir::Axes{})}, rows.shape);
  const ir::Value gap = larger(a - k * b, k * b - a);
  const ir::Value infinity = number(a, HUGE_VAL);
  const ir::Value ifNan = select(equal(a, a), infinity, select(equal(b, b), infinity, 0));
  const ir::Value otherwise = select(equal(k, 0), 0, select(equal(a, b), 0, ifNan));
  graph.addOutput(reduce(ir::Op::ReduceMax, select(less(gap, infinity), gap, otherwise), {1}).id, {0, 1});
  return toBytes(removeDeadCode(graph));
}

template <class Request>
std::string runTrial(std::string (*trial)(typename Request::Reader, timing::Backend&), std::string_view bytes,
                     const SolRuntimePlugin& runtime) {
  const Decoded<Request> request(bytes);
  timing::Backend backend(runtime, request->getDevice());
  return trial(*request, backend);
}

std::string lower(wire::LowerRequest::Reader request) {
  const ir::Graph network = ir::fromBytes(viewOf(request.getNetwork()));
  ir::LoweringOptions options = ir::readOptions(request.getRecipe().getOptions());
  if (request.getOtherLayouts()) options.layouts = ir::Layouts::Other;
  ir::DeviceTraits traits = ir::readTraits(request.getDescription());
  traits.textureWidth = request.getTextureWidth();
  traits.textureHeight = request.getTextureHeight();
  const ir::Plan plan = ir::lower(network, traits, options);
  const std::vector<int64_t> symbols = symbolValues(network, request.getRecipe());
  const auto sizeAt = [&](const ir::Size& size) {
    const std::set<int> used = size.symbols();
    return used.empty() || *used.rbegin() < std::ssize(symbols) ? size.evaluate(symbols) : size.nominal();
  };
  return encode<wire::Lowered>([&](auto out) {
    out.setPlan(dataOf(flattenPlan(plan)));
    auto kernels = out.initKernels(plan.kernels.size());
    fillList(out.initSymbols(symbols.size()), symbols);
    for (const ir::Step& step : plan.steps) {
      if (!step.isLaunch()) continue;
      auto kernel = kernels[step.kernel];
      kernel.setLaunches(kernel.getLaunches() + 1);
      kernel.setPrepacks(&step - plan.steps.data() < plan.prepacking);
      if (kernel.getLaunches() > 1) continue;
      const ir::Graph graph = removeDeadCode(plan.kernels[step.kernel]);
      kernel.setGraph(dataOf(toBytes(graph)));
      kernel.setOperators(operatorsOf(plan.kernels[step.kernel]));
      const auto types = mapped(graph.outputs(), [&](const ir::Port& port) { return graph[port.node].type.text(); });
      kernel.setOutput(fmt::format("{}", fmt::join(types, ", ")));
      kernel.setEnds(std::string(textOf(step.cut)));
      auto sizes = kernel.initSizes(step.sizes.size());
      for (unsigned i = 0; i < sizes.size(); ++i) sizes.set(i, sizeAt(step.sizes[i]));
      writeOperands(kernel, graph);
    }
  });
}

}  // namespace

Tasks::Tasks(wire::Setup::Reader setup) {
  using enum wire::Setup::Role;
  const std::string plugin = setup.getPlugin();
  try {
    if (setup.getRole() == PARSER) framework_ = &loadFramework(plugin);
    if (setup.getRole() == COMPILER) compiler_ = &loadCompiler(plugin);
    if (setup.getRole() == TIMER) runtime_ = &loadRuntime(plugin);
  } catch (...) {
    failure_ = std::current_exception();
  }
}

std::string Tasks::run(wire::Task::Reader task) const {
  using enum wire::Task::Kind;
  if (failure_) std::rethrow_exception(failure_);
  const std::string_view payload = viewOf(task.getPayload());
  switch (task.getKind()) {
    case INSPECT_FRAMEWORK: return inspect(framework_->header, "");
    case PARSE: return callPlugin(framework_->parse, borrow(payload));
    case CONFINEMENT: return confinementGaps;
    case CHECK: return check(*Decoded<wire::CheckRequest>(payload));
    case COMPARE: return compare(*Decoded<wire::CompareRequest>(payload));
    case PRINT: return toText(ir::fromBytes(payload));
    case INSPECT_DEVICE: return inspect(compiler_->header, callPlugin(compiler_->describe, SolBytes{}));
    case LOWER: return lower(*Decoded<wire::LowerRequest>(payload));
    case COMPARER: return comparerFor(*Decoded<wire::Operand>(payload));
    case SCHEDULES:
      return compiler_->schedules == nullptr ? encode<wire::Schedules>([](auto) {})
                                             : callPlugin(compiler_->schedules, borrow(payload));
    case COMPILE: return callPlugin(compiler_->compile, borrow(payload));
    case LINK: return callPlugin(compiler_->link, borrow(payload));
    case MEASURE: return runTrial<wire::MeasureRequest>(timing::benchmarkKernels, payload, *runtime_);
    case BENCHMARK_PLANS: return runTrial<wire::PlanBenchmark>(timing::benchmarkPlans, payload, *runtime_);
    case INSPECT_RUNTIME: return "";
    case SURVEY: return surveyDevices(*runtime_, payload);
  }
  fail(SOL_INVALID, "unknown task");
}

}  // namespace sol::worker
