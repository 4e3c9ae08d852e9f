#include "client/deploy/tables.h"

#include <algorithm>

#include "runtime/host/runtimes.h"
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

SolSpan putPorts(Writer& out, const std::vector<Port>& ports, const std::vector<Tensor>& examples) {
  std::vector<SolPortRow> rows;
  rows.reserve(ports.size());
  for (const Port& port : ports) {
    rows.push_back({out.put(printable(clipped(port.name, 200))), out.put(port.type()), static_cast<int64_t>(port.dtype),
                    out.put(examples.empty() ? Rows() : examples[rows.size()].array.shape)});
  }
  return out.put(rows);
}

SolSpan putState(Writer& out, const Module& module, const SharedWeights& weights) {
  std::vector<SolStateRow> rows;
  rows.reserve(module.state.size());
  for (const auto& [initial, batchAxis] : module.state) {
    rows.push_back({static_cast<int64_t>(initial.array.dtype), out.put(initial.array.shape), batchAxis,
                    initial.array.data ? weights.numberOf(initial) : -1});
  }
  return out.put(rows);
}

// Appends the version's code objects to `code`.
SolTargetRow putTarget(Writer& out, const Version& version, const SharedWeights& weights, std::string_view runtimeFile,
                       std::string& code) {
  RoleAssigner roles(weights);
  std::vector<SolPlanRow> rows;
  int64_t threads = 0;
  for (const CompiledPlan& compiled : version.plans) {
    std::vector<SolSpan> symbols(compiled.symbols.size());
    std::ranges::transform(compiled.symbols, symbols.begin(), [&](std::string_view name) { return out.put(name); });
    code.resize((code.size() + kPage - 1) / kPage * kPage);
    rows.push_back({{std::ssize(code), std::ssize(compiled.code)},
                    out.put(symbols),
                    out.put(compiled.tables),
                    out.put(roles.assign(compiled)),
                    out.put(compiled.results),
                    out.put(compiled.example)});
    code += compiled.code;
    threads = std::max(threads, compiled.threads);
  }
  return {out.put(version.target), out.put(runtimeFile), threads, out.put(rows), out.put(roles.constants())};
}

}  // namespace

Tables::Tables(const std::string& name, const Module& module, const SharedWeights& weights, const WeightsFile& file,
               const std::vector<Version>& versions, const std::string& runtimeFile) {
  Writer out;
  std::vector<SolTargetRow> targets;
  for (const Version& version : versions) {
    const std::string& own = version.plans.front().runtime;
    const bool onHost = own == SOL_HOST_RUNTIME;
    if (!onHost && !runtime.empty() && runtime != own)
      fail(SOL_INVALID, "a library is for one kind of GPU, and not for both {} and {}", runtime, own);
    if (!onHost) runtime = own;
    for (const CompiledPlan& compiled : version.plans) {
      if (compiled.code.starts_with("!<arch>\n")) archives.push_back(compiled.code);
    }
    targets.push_back(putTarget(out, version, weights, onHost ? "" : runtimeFile, code));
  }
  std::vector<SolMethodRow> rows;
  for (int64_t first = 0; const Method& method : module.methods) {
    const Signature& signature = methods.emplace_back(method, versions.front().plans[first].plan);
    const bool usesState = std::ranges::any_of(method.plans, [](const auto& plan) { return !plan.state.empty(); });
    rows.push_back({out.put(method.name.empty() ? name : name + "." + printable(clipped(method.name, 200))),
                    putPorts(out, signature.inputs, method.inputs), putPorts(out, signature.outputs, {}),
                    method.batchInput, usesState ? 1 : 0, first, std::ssize(method.plans)});
    first += std::ssize(method.plans);
  }
  for (const StateTensor& tensor : module.state) state.push_back(portOf(tensor));
  std::vector<SolWeightRow> stored;
  stored.reserve(file.entries.size());
  for (const auto& entry : file.entries)
    stored.push_back({out.put(entry.name), entry.offset, entry.bytes, entry.checksum});
  bytes = out.finish({SOL_PLAN_FORMAT, out.put(name), out.put(rows), putState(out, module, weights), out.put(stored),
                      out.put(file.header), file.bytes, out.put(targets)});
}

}  // namespace sol::deploy
