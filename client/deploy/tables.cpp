#include "client/deploy/tables.h"

#include <algorithm>

#include "runtime/deployed/tables.h"
#include "runtime/deployed/types.h"
#include "runtime/host/runtimes.h"
#include "sdk/schemas/plan.capnp.h"
#include "sdk/wire.h"
#include "support/text/text.h"

namespace sol::deploy {
namespace {

using Rows = std::vector<int64_t>;

constexpr size_t kPage = 4096;

class Writer {
 public:
  template <class Item>
  SolSpan put(const std::vector<Item>& items) {
    return append(items.data(), items.size(), sizeof(Item));
  }
  SolSpan put(std::string_view text) { return append(text.data(), text.size(), 1); }

  std::string finish(const SolTables& head) {
    std::memcpy(bytes_.data(), &head, sizeof head);
    return std::move(bytes_);
  }

 private:
  // Pads with zeros to a multiple of 8 bytes. A string gets at least one.
  SolSpan append(const void* items, size_t count, size_t width) {
    const SolSpan span{std::ssize(bytes_), static_cast<int64_t>(count)};
    if (count > 0) bytes_.append(static_cast<const char*>(items), count * width);
    bytes_.resize((bytes_.size() + (width == 1 ? 8 : 7)) / 8 * 8);
    return span;
  }

  std::string bytes_ = std::string(sizeof(SolTables), '\0');
};

std::vector<std::pair<std::string, uint32_t>> outputsOf(const FrozenModel& frozen, const FlatPlan& plan) {
  if (!frozen.outputs.empty()) return frozen.outputs;
  std::vector<std::pair<std::string, uint32_t>> outputs;
  for (const int32_t buffer : plan.items(plan.stages().front().outputs))
    outputs.emplace_back(fmt::format("output_{}", outputs.size()), buffer);
  return outputs;
}

Port portOf(const std::string& name, const FlatPlan& plan, uint32_t number) {
  const SolBuffer& buffer = plan.buffers()[number];
  Port port{name, static_cast<DType>(buffer.dtype)};
  for (const int32_t row : plan.items(buffer.shape)) {
    const SolSize& size = plan.size(row);
    port.shape.push_back(size.kind == SOL_SIZE_CONSTANT ? std::to_string(size.a)
                         : size.kind == SOL_SIZE_SYMBOL ? fmt::format("#{}", size.a)
                                                        : "?");
  }
  std::vector<int32_t> order = vectorOf<int32_t>(plan.items(buffer.order));
  std::erase_if(order, [&](int32_t axis) { return port.shape[axis] == "1"; });
  if (!std::ranges::is_sorted(order)) fail(SOL_UNSUPPORTED, "\"{}\" is not in row-major order", printable(name));
  if (port.shape.size() > SOL_MAX_RANK)
    fail(SOL_UNSUPPORTED, "\"{}\" is past the limit of {} dimensions", printable(name), SOL_MAX_RANK);
  return port;
}

// Returns the buffer of each of the model's outputs.
Rows requireDeployable(const FrozenModel& frozen, const FlatPlan& plan) {
  if (plan.stages().size() > 1) fail(SOL_UNSUPPORTED, "it asks for gradients, and a deployed model only infers");
  if (plan.inputs() != std::ssize(frozen.sources))
    fail(SOL_INVALID, "the model takes {} inputs, and got {}", plan.inputs(), frozen.sources.size());
  for (const SolSymbol& symbol : plan.items<SolSymbol>(plan->symbols)) {
    if (frozen.sources[symbol.input] >= frozen.inputs.size())
      fail(SOL_UNSUPPORTED, "one of its variable sizes is no dimension of an input");
  }
  Rows results;
  for (const auto& [name, buffer] : outputsOf(frozen, plan)) results.push_back(buffer);
  for (const int32_t output : plan.items(plan.stages().front().outputs)) {
    if (std::ranges::count(results, output) == 0)
      fail(SOL_UNSUPPORTED, "it changes its own state or asserts something, which a deployed model cannot");
  }
  return results;
}

// Describes a model input. One that the plan does not read may have any shape.
Port inputOf(const FrozenModel& frozen, const FlatPlan& plan, uint32_t number) {
  const auto& [name, example] = frozen.inputs[number];
  const auto source = std::ranges::find(frozen.sources, number);
  if (source == frozen.sources.end()) return {name, example.dtype, std::vector<std::string>(example.shape.size(), "?")};
  Port port = portOf(name, plan, source - frozen.sources.begin());
  const auto suits = [](const std::string& size, int64_t given) {
    return std::isdigit(size.front()) == 0 || size == std::to_string(given);
  };
  if (port.dtype != example.dtype || !std::ranges::equal(port.shape, example.shape, suits))
    fail(SOL_INVALID, "the input \"{}\" takes {}, and got {}", printable(name), port.type(), example.text());
  return port;
}

}  // namespace

std::string Port::type() const { return fmt::format("{}[{}]", longNameOf(dtype), fmt::join(shape, ", ")); }

Tables::Tables(const std::string& name, const FrozenModel& frozen, const WeightsFile& weights,
               const std::vector<Version>& versions, const std::string& runtimeFile) {
  Writer out;
  std::vector<SolTargetRow> targets;
  Rows results;
  for (const auto& [target, message] : versions) {
    const Decoded<wire::Executable> executable(message);
    const std::string_view own = viewOf(executable->getRuntime());
    const std::string_view object = viewOf(executable->getCode());
    const bool onHost = own == SOL_HOST_RUNTIME;
    if (!onHost && !runtime.empty() && runtime != own)
      fail(SOL_INVALID, "a library is for one kind of GPU, and not for both {} and {}", runtime, own);
    if (!onHost) runtime = own;
    if (object.starts_with("!<arch>\n")) archive = object;
    std::vector<SolSpan> symbols;
    for (const auto symbol : executable->getSymbols()) symbols.push_back(out.put(viewOf(symbol)));
    code.resize((code.size() + kPage - 1) / kPage * kPage);
    targets.push_back({out.put(target),
                       out.put(onHost ? "" : runtimeFile),
                       executable->getThreads(),
                       {std::ssize(code), std::ssize(object)},
                       out.put(symbols),
                       out.put(viewOf(executable->getPlan()))});
    code += object;
    const FlatPlan plan(viewOf(executable->getPlan()));
    results = requireDeployable(frozen, plan);
    if (targets.size() > 1) continue;
    for (uint32_t i = 0; i < frozen.inputs.size(); ++i) inputs.push_back(inputOf(frozen, plan, i));
    for (const auto& [title, buffer] : outputsOf(frozen, plan)) outputs.push_back(portOf(title, plan, buffer));
  }
  const auto ports = [&](const std::vector<Port>& list, const std::vector<Tensor>& examples) {
    std::vector<SolPortRow> rows;
    rows.reserve(list.size());
    for (const Port& port : list) {
      rows.push_back({out.put(printable(clipped(port.name, 200))), out.put(port.type()),
                      static_cast<int64_t>(port.dtype),
                      out.put(examples.empty() ? Rows() : examples[rows.size()].array.shape)});
    }
    return out.put(rows);
  };
  std::vector<SolWeightRow> stored;
  stored.reserve(weights.entries.size());
  for (const auto& entry : weights.entries)
    stored.push_back({out.put(entry.name), entry.offset, entry.bytes, entry.checksum});
  bytes = out.finish({SOL_PLAN_FORMAT, out.put(name), ports(inputs, frozen.inputs), ports(outputs, {}), out.put(stored),
                      out.put(weights.header), weights.bytes, out.put(targets),
                      out.put(vectorOf<int64_t>(frozen.sources)), out.put(results)});
}

}  // namespace sol::deploy
