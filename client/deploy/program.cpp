#include "client/deploy/program.h"

#include <algorithm>
#include <set>

#include "kit/program.h"
#include "kit/runtimes.h"
#include "kit/types.h"
#include "sdk/schemas/plan.capnp.h"
#include "sdk/text.h"
#include "sdk/wire.h"

namespace sol::deploy {
namespace {

using Rows = std::vector<int64_t>;

constexpr size_t kPage = 4096;

class Tables {
 public:
  template <class Item>
  SolSpan put(const std::vector<Item>& items) {
    return append(items.data(), items.size(), sizeof(Item));
  }
  SolSpan put(std::string_view text) { return append(text.data(), text.size(), 1); }

  std::string finish(const SolProgram& program) {
    std::memcpy(bytes_.data(), &program, sizeof program);
    return std::move(bytes_);
  }

 private:
  // Zeros follow, up to a whole word.
  SolSpan append(const void* items, size_t count, size_t width) {
    const SolSpan span{std::ssize(bytes_), static_cast<int64_t>(count)};
    if (count > 0) bytes_.append(static_cast<const char*>(items), count * width);
    bytes_.resize((bytes_.size() + (width == 1 ? 8 : 7)) / 8 * 8);
    return span;
  }

  std::string bytes_ = std::string(sizeof(SolProgram), '\0');
};

std::vector<std::pair<std::string, uint32_t>> outputsOf(const Network& network, wire::Plan::Reader plan) {
  auto outputs = network.outputs;
  for (uint32_t i = 0; i < plan.getOutputs() && network.outputs.empty(); ++i)
    outputs.emplace_back(fmt::format("output_{}", i), plan.getInputs() + i);
  return outputs;
}

Port portOf(const std::string& name, wire::Plan::Reader plan, uint32_t number) {
  const auto buffer = plan.getBuffers()[number];
  Port port{name, static_cast<DType>(buffer.getDtype())};
  for (const uint32_t row : buffer.getShape()) {
    const auto step = plan.getSizes()[row];
    using enum wire::SizeStep::Kind;
    port.shape.push_back(step.getKind() == CONSTANT ? std::to_string(step.getA())
                         : step.getKind() == SYMBOL ? fmt::format("#{}", step.getA())
                                                    : "?");
  }
  std::vector<uint32_t> order = vectorOf<uint32_t>(buffer.getOrder());
  std::erase_if(order, [&](uint32_t axis) { return port.shape[axis] == "1"; });
  if (!std::ranges::is_sorted(order)) fail(SOL_UNSUPPORTED, "\"{}\" is not in row-major order", printable(name));
  if (port.shape.size() > SOL_MAX_RANK)
    fail(SOL_UNSUPPORTED, "\"{}\" is past the limit of {} dimensions", printable(name), SOL_MAX_RANK);
  return port;
}

class PlanWriter {
 public:
  PlanWriter(Tables& tables, const Network& network, wire::Plan::Reader plan)
      : tables_(tables), network_(network), plan_(plan) {
    if (plan.getBackward().size() > 0) fail(SOL_UNSUPPORTED, "it asks for gradients, and a deployed model only infers");
    if (plan.getInputs() != network.sources.size())
      fail(SOL_INVALID, "the model takes {} inputs, and got {}", plan.getInputs(), network.sources.size());
    for (const auto& [name, buffer] : outputsOf(network, plan)) results_.push_back(buffer);
    lasting_.insert(results_.begin(), results_.end());
  }

  void fill(SolProgramPlan& out) {
    out.steps = tables_.put(steps(out.most_arguments));
    out.sizes = tables_.put(sizes());
    out.assumptions = tables_.put(vectorOf<int64_t>(plan_.getAssumptions()));
    std::vector<SolProgramBuffer> buffers(plan_.getBuffers().size());
    for (uint32_t i = 0; i < buffers.size(); ++i) buffers[i] = bufferOf(i);
    out.buffers = tables_.put(buffers);
    out.results = tables_.put(results_);
    std::vector<SolProgramImage> images;
    for (const auto image : plan_.getImages())
      images.push_back({bytesOf(static_cast<DType>(image.getDtype())), image.getWidth(), image.getHeight()});
    out.images = tables_.put(images);
    out.preparation = plan_.getPreparation();
    out.arena_bytes = plan_.getArenaBytes();
  }

 private:
  std::vector<SolProgramStep> steps(int64_t& mostArguments) {
    std::vector<SolProgramStep> found;
    for (const auto step : plan_.getSteps()) {
      SolProgramStep own{SOL_STEP_CHECK};
      Rows buffers;
      if (step.isLaunch()) {
        const auto launch = step.getLaunch();
        own = {.kind = SOL_STEP_LAUNCH,
               .number = launch.getKernel(),
               .sizes = tables_.put(vectorOf<int64_t>(launch.getSizes()))};
        buffers = vectorOf<int64_t>(launch.getBuffers());
      } else if (step.isRepeat()) {
        const auto loop = step.getRepeat();
        own = {SOL_STEP_REPEAT, loop.getSteps()};
        buffers = {loop.getInitial(), loop.getSequence(), loop.getResult(),
                   loop.getState(),   loop.getItem(),     loop.getNext()};
      } else {
        buffers = {step.getCheck()};
      }
      own.buffers = tables_.put(buffers);
      mostArguments = std::max({mostArguments, own.buffers.count, own.sizes.count});
      if (found.size() < plan_.getPreparation()) {
        prepared_.insert(buffers.back());
      } else {
        lasting_.insert(buffers.begin(), buffers.end());
      }
      found.push_back(own);
    }
    return found;
  }

  std::vector<SolProgramSize> sizes() const {
    std::vector<SolProgramSize> rows;
    for (const auto step : plan_.getSizes()) {
      const bool isSymbol = step.getKind() == wire::SizeStep::Kind::SYMBOL;
      rows.push_back({static_cast<int64_t>(step.getKind()), isSymbol ? -1 : step.getA(), step.getB()});
    }
    for (uint32_t input = 0; input < plan_.getInputs(); ++input) {
      const auto shape = plan_.getBuffers()[input].getShape();
      for (uint32_t axis = 0; axis < shape.size() && network_.sources[input] < network_.inputs.size(); ++axis) {
        if (SolProgramSize& row = rows.at(shape[axis]); row.kind == SOL_SIZE_DIMENSION && row.a < 0)
          row = {row.kind, network_.sources[input], axis};
      }
    }
    if (std::ranges::any_of(rows,
                            [](const SolProgramSize& row) { return row.kind == SOL_SIZE_DIMENSION && row.a < 0; }))
      fail(SOL_UNSUPPORTED, "one of its variable sizes is no dimension of an input");
    return rows;
  }

  std::pair<int64_t, int64_t> roleOf(uint32_t number) const {
    const auto buffer = plan_.getBuffers()[number];
    if (number < plan_.getInputs()) {
      const int64_t source = network_.sources[number];
      const int64_t inputs = std::ssize(network_.inputs);
      return source < inputs ? std::pair(SOL_BUFFER_INPUT, source) : std::pair(SOL_BUFFER_WEIGHT, source - inputs);
    }
    if (prepared_.contains(number)) return {SOL_BUFFER_PREPARED, 0};
    if (number < plan_.getInputs() + plan_.getOutputs()) {
      const auto result = std::ranges::find(results_, number);
      if (result == results_.end())
        fail(SOL_UNSUPPORTED, "it changes its own state or asserts something, which a deployed model cannot");
      return {SOL_BUFFER_OUTPUT, result - results_.begin()};
    }
    if (buffer.getImage() >= 0) return {SOL_BUFFER_IMAGE, buffer.getImage()};
    return {SOL_BUFFER_TEMPORARY, buffer.getOffset()};
  }

  SolProgramBuffer bufferOf(uint32_t number) {
    const auto buffer = plan_.getBuffers()[number];
    const auto [role, source] = roleOf(number);
    const auto dtype = static_cast<DType>(buffer.getDtype());
    return {role,
            source,
            lasting_.contains(number),
            static_cast<int64_t>(dtype),
            bytesOf(dtype),
            tables_.put(vectorOf<int64_t>(buffer.getShape()))};
  }

  Tables& tables_;
  const Network& network_;
  wire::Plan::Reader plan_;
  Rows results_;
  std::set<int64_t> prepared_;
  std::set<int64_t> lasting_;
};

// One that the plan does not read may have any shape.
Port inputOf(const Network& network, wire::Plan::Reader plan, uint32_t number) {
  const auto& [name, example] = network.inputs[number];
  const auto source = std::ranges::find(network.sources, number);
  if (source == network.sources.end())
    return {name, example.dtype, std::vector<std::string>(example.shape.size(), "?")};
  Port port = portOf(name, plan, source - network.sources.begin());
  const auto suits = [](const std::string& size, int64_t given) {
    return std::isdigit(size.front()) == 0 || size == std::to_string(given);
  };
  if (port.dtype != example.dtype || !std::ranges::equal(port.shape, example.shape, suits))
    fail(SOL_INVALID, "the input \"{}\" takes {}, and got {}", printable(name), port.type(), example.text());
  return port;
}

}  // namespace

std::string Port::type() const { return fmt::format("{}[{}]", longNameOf(dtype), fmt::join(shape, ", ")); }

Program::Program(const std::string& name, const Network& network, const WeightsFile& weights,
                 const std::vector<Version>& versions, const std::string& runtimeFile) {
  Tables out;
  std::vector<SolProgramPlan> plans;
  for (const auto& [target, bytes] : versions) {
    const Decoded<wire::Executable> executable(bytes);
    const std::string_view own = viewOf(executable->getRuntime());
    const std::string_view image = viewOf(executable->getImage());
    const bool onHost = own == SOL_HOST_RUNTIME;
    if (!onHost && !runtime.empty() && runtime != own)
      fail(SOL_INVALID, "a library is for one kind of GPU, and not for both {} and {}", runtime, own);
    if (!onHost) runtime = own;
    if (image.starts_with("!<arch>\n")) objects = image;
    std::vector<SolSpan> symbols;
    for (const auto symbol : executable->getSymbols()) symbols.push_back(out.put(viewOf(symbol)));
    images.resize((images.size() + kPage - 1) / kPage * kPage);
    plans.push_back({out.put(target),
                     out.put(onHost ? "" : runtimeFile),
                     executable->getThreads(),
                     {std::ssize(images), std::ssize(image)},
                     out.put(symbols)});
    images += image;
    const auto plan = executable->getPlan();
    PlanWriter(out, network, plan).fill(plans.back());
    if (plans.size() > 1) continue;
    for (uint32_t i = 0; i < network.inputs.size(); ++i) inputs.push_back(inputOf(network, plan, i));
    for (const auto& [title, buffer] : outputsOf(network, plan)) outputs.push_back(portOf(title, plan, buffer));
  }
  const auto ports = [&](const std::vector<Port>& list, const std::vector<Tensor>& examples) {
    std::vector<SolProgramPort> rows;
    rows.reserve(list.size());
    for (const Port& port : list) {
      rows.push_back({out.put(printable(clipped(port.name, 200))), out.put(port.type()),
                      static_cast<int64_t>(port.dtype),
                      out.put(examples.empty() ? Rows() : examples[rows.size()].array.shape)});
    }
    return out.put(rows);
  };
  std::vector<SolProgramWeight> stored;
  stored.reserve(weights.entries.size());
  for (const auto& entry : weights.entries)
    stored.push_back({out.put(entry.name), entry.offset, entry.bytes, entry.checksum});
  tables = out.finish({SOL_DEPLOYED_FORMAT, out.put(name), ports(inputs, network.inputs), ports(outputs, {}),
                       out.put(stored), out.put(weights.header), weights.bytes, out.put(plans)});
}

}  // namespace sol::deploy
