// Reads the recorder's trace, which docs/formats.md describes, into a graph.
#include "ir/wire/serialize.h"
#include "plugins/frameworks/common/json.h"
#include "plugins/frameworks/pytorch/gradients.h"
#include "plugins/frameworks/pytorch/index_flag.h"
#include "plugins/frameworks/pytorch/memory.h"
#include "plugins/frameworks/pytorch/table.h"
#include "sdk/export.h"

namespace sol::pytorch {
namespace {

constexpr int kTraceVersion = 2;

const Operators::mapped_type& operatorOf(const Json& call) {
  const std::string whole = call.at("op");
  std::string name = whole.starts_with("aten::") || whole.starts_with("sol::") ? whole.substr(whole.find(':') + 2) : "";
  if (call.contains("writes") && name.ends_with('_') && !name.ends_with("__")) name.pop_back();
  const auto found = operators().find(name);
  if (found == operators().end()) fail(SOL_UNSUPPORTED, "SOL lacks the operator {}", whole);
  return found->second;
}

DType dtypeOf(const Json& tensor) {
  const std::string name = tensor.at("dtype");
  const auto dtype = dtypeNamed(name);
  if (!dtype) fail(SOL_UNSUPPORTED, "tensors of {} are not supported", name);
  return *dtype;
}

class Translation {
 public:
  explicit Translation(Sizes& sizes) : sizes_(sizes), memory_(sizes), gradients_(graph_) { sizes.begin(graph_); }

  // A Graph message.
  std::string run(const Json& trace) {
    requireFewNodes(trace.at("inputs").size() + trace.at("calls").size());
    for (const Json& input : trace.at("inputs")) addInput(input);
    sizes_.requireWithinLimit(0);
    const std::string libraries = trace.value("libraries", "");
    if (!libraries.empty()) libraries_ = libraries == "bfloat16" ? Libraries::BFloat16 : Libraries::All;
    if (trace.contains("index_flag")) indicesFit_ = read(trace.at("index_flag"));
    for (const Json& output : trace.at("outputs")) {
      if (output.value("differentiable", false)) gradients_.expose(output.at("id"));
    }
    Refusals refusals;
    for (size_t number = 0; const Json& call : trace.at("calls")) {
      const auto subject = [&] { return fmt::format("call {}: {}", number, call.at("op").get<std::string>()); };
      const bool translated = refusals.attempt(number, subject, [&] {
        graph_.setCheckpoint(call.value("checkpoint", uint16_t{0}));
        if (call.contains("value")) return addValueGuard(call);
        addCall(call);
      });
      if (!translated && (refusals.isFull() || !standInFor(call))) break;
      requireFewNodes(graph_.size());
      ++number;
    }
    if (!refusals.empty()) return refusedGraph(refusals);
    graph_.setCheckpoint(0);
    for (const Json& guard : trace.at("guards")) addSizeGuard(guard);
    addOutputs(trace.at("outputs"));
    return toBytes(graph_);
  }

 private:
  // Makes inputs of a refused call's results, so that the calls after it can be tried too. False if later calls depend
  // on more than its results' types.
  bool standInFor(const Json& entry) try {
    if (entry.contains("value")) return true;
    if (entry.contains("writes") || entry.contains("view")) return false;
    const bool tracked = gradients_.reach(callOf(entry).operands()) && !entry.contains("detached");
    for (const Json& result : entry.at("results")) {
      const ir::Type type{dtypeOf(result), shapeOf(result.at("shape"))};
      const bool differentiable = tracked && !result.contains("detached");
      memory_.addResult(result.at("id"),
                        {&graph_, graph_.addInput(type, ir::axesBetween(0, type.rank()), false, differentiable)});
    }
    return true;
  } catch (const std::exception&) {
    return false;
  }

  Value read(int64_t id) { return memory_.read(id); }

  // Autograd does not see a write that is `detached`, so the gradient still goes to what was there before.
  void write(int64_t id, Value value, bool detached) {
    const Value target = read(id);
    value = Call(graph_, sizes_).expand(cast(value, target.dtype()), target.shape());
    memory_.write(id, detached ? customGradient(value, target) : gradients_.distinct(id, value), indicesFit_);
  }

  Size sizeOf(const Json& expression) {
    if (!expression.is_array()) return expression.get<int64_t>();
    const std::string op = expression.at(0);
    if (op == "symbol") return sizes_.symbol(expression.at(1));
    if (op == "size") return memory_.shapeOf(expression.at(1)).at(expression.at(2));
    const Size a = sizeOf(expression.at(1));
    const Size b = sizeOf(expression.at(2));
    if (op == "add") return requireShort(a + b);
    if (op == "sub") return requireShort(a - b);
    if (op == "mul") return requireShort(a * b);
    if (op != "floordiv" && op != "mod") fail(SOL_INVALID, "unknown size operator \"{}\"", op);
    if (!sizes_.less(0, b)) sizes_.fix(b);
    return requireShort(op == "mod" ? a % b : a / b);
  }

  Shape shapeOf(const Json& expressions) {
    Shape shape;
    for (const Json& size : expressions) shape.push_back(sizeOf(size));
    return shape;
  }

  Argument argumentOf(const Json& given) {
    if (given.is_null()) return {};
    if (given.is_boolean()) return {Size(given.get<bool>() ? 1 : 0)};
    if (given.is_number_unsigned()) return {Size(static_cast<int64_t>(given.get<uint64_t>()))};
    if (given.is_number_integer()) return {Size(given.get<int64_t>())};
    if (given.is_number()) return {given.get<double>()};
    if (given.is_string()) return {given.get<std::string>()};
    if (given.is_object() && given.contains("size")) return {sizeOf(given.at("size"))};
    if (given.is_object() && given.contains("real")) return {std::stod(given.at("real").get<std::string>())};
    if (given.is_object()) return {read(given.at("id")), given.contains("number")};
    std::vector<Argument> items;
    for (const Json& item : given) items.push_back(argumentOf(item));
    return {std::move(items)};
  }

  void addInput(const Json& input) {
    const ir::Type type{dtypeOf(input), shapeOf(input.at("shape"))};
    inputs_[input.at("id")] = graph_.inputs().size();
    memory_.addInput(input.at("id"),
                     {&graph_, graph_.addInput(type, input.at("order").get<Axes>(), input.at("parameter"),
                                               input.value("differentiable", false))});
  }

  Value valueOf(const Json& output) {
    if (!output.contains("sizes")) return read(output.at("id"));
    // A tensor without elements, whose shape tells the client these sizes.
    Shape shape = output.at("sizes").is_array() ? shapeOf(output.at("sizes")) : memory_.shapeOf(output.at("sizes"));
    shape.emplace_back(0);
    return constant(graph_, {DType::Bool, shape}, {});
  }

  void addOutputs(const Json& outputs) {
    std::vector<Value> values;
    std::vector<bool> areInputs;
    bool tracked = false;
    for (const Json& output : outputs) {
      values.push_back(valueOf(output));
      areInputs.push_back(output.contains("id") && inputs_.contains(output.at("id")));
      tracked = tracked || output.value("differentiable", false);
    }
    if (indicesFit_) poison(*indicesFit_, values, areInputs, tracked);
    for (size_t i = 0; i < values.size(); ++i) addOutput(outputs[i], values[i]);
    if (indicesFit_) graph_.addOutput(indicesFit_->id, {});
  }

  void addOutput(const Json& output, Value value) {
    if (output.contains("sizes")) return graph_.addOutput(value.id, ir::axesBetween(0, value.rank()));
    graph_.addOutput(value.id, output.at("order").get<Axes>(), output.value("differentiable", false));
    if (!output.value("in_place", false)) return;
    const size_t input = inputs_.at(output.at("id"));
    const ir::Port& port = graph_.outputs().back();
    const bool fits = graph_.inputs()[input].order == port.order &&
                      graph_[graph_.inputs()[input].node].type == graph_[port.node].type;
    if (fits) graph_.setAlias(input, static_cast<int>(graph_.outputs().size()) - 1);
  }

  // The translation's type must come out as PyTorch's did.
  Value asRecorded(Value value, const Json& recorded) const {
    if (value.dtype() == widened(dtypeOf(recorded))) value = cast(value, dtypeOf(recorded));
    std::vector<int64_t> shape;
    for (const Size& size : value.shape()) shape.push_back(sizes_.recorded(size));
    if (value.dtype() != dtypeOf(recorded) || Json(shape) != recorded.at("shape")) {
      fail(SOL_UNSUPPORTED, "this form is not supported: SOL would yield {}, and PyTorch yields {}{}",
           value.node().type.text(), nameOf(dtypeOf(recorded)), recorded.at("shape").dump());
    }
    return value;
  }

  Call callOf(const Json& entry) {
    Call call(graph_, sizes_);
    call.libraries = libraries_;
    call.indicesFit = indicesFit_ ? &*indicesFit_ : nullptr;
    for (const auto& [name, given] : entry.at("arguments").items()) call.bind(name, argumentOf(given));
    return call;
  }

  void addCall(const Json& entry) {
    const auto& [translate, sharing] = operatorOf(entry);
    const Json& arguments = entry.at("arguments");
    const Json& recorded = entry.at("results");
    const ir::NodeId first = graph_.size();
    Call call = callOf(entry);
    call.widens = sharing == Sharing::Never;
    call.results = static_cast<int>(recorded.size());
    if (!recorded.empty()) call.setResultType(dtypeOf(recorded.front()));
    // In place, PyTorch computes in the operands' common dtype, and converts only the result.
    if (entry.contains("writes") && call.is<Value>("self") && call.is<Value>("other")) {
      call.setResultType(call.commonType("self", "other"));
    }
    call.tracked = gradients_.reach(call.operands()) && !entry.contains("detached");
    Results results = translate(call);
    call.requireAllRead();
    sizes_.requireWithinLimit(first);
    if (results.size() != recorded.size())
      fail(SOL_UNSUPPORTED, "the form with {} results is not supported", recorded.size());
    for (const auto& [name, value] : call.updates) write(arguments.at(name).at("id"), value, call.tracked);
    for (size_t i = 0; i < results.size(); ++i) {
      const bool detached = entry.contains("detached") || recorded[i].contains("detached");
      if (detached && !entry.contains("writes")) results[i] = ir::detached(results[i]);
      if (!detached && call.tracked && sharing == Sharing::Never)
        results[i] = gradients_.connect(results[i], call.operands(), first);
    }

    if (entry.contains("writes")) {
      const int64_t target = entry.at("writes");
      require(sharing == Sharing::Never || results.at(0).id == read(target).id, "it changes a tensor's shape in place");
      if (sharing == Sharing::Never) write(target, results.at(0), entry.contains("detached"));
      memory_.addView(recorded.at(0).at("id"), asRecorded(read(target), recorded[0]), target);
      return;
    }
    require(sharing != Sharing::Never || !entry.contains("view"), "its result shares memory with its argument");
    for (size_t i = 0; i < results.size(); ++i) {
      const int64_t id = recorded[i].at("id");
      const Value value = asRecorded(results[i], recorded[i]);
      const int64_t source =
          sharing == Sharing::Never ? 0 : arguments.at(call.which({"self", "input"})).at("id").get<int64_t>();
      const bool mayShare = sharing != Sharing::Never && read(source).dtype() == value.dtype();

      require(mayShare || !entry.contains("view"), "viewing a tensor as another dtype is not supported");
      if (entry.contains("view")) {
        memory_.addView(id, value, source);
      } else {
        memory_.addResult(id, gradients_.distinct(id, value));
      }
      if (mayShare && sharing == Sharing::IfStridesAllow && !entry.contains("always")) memory_.doubt(id, source);
    }
  }

  // The model's Python read a value out of a tensor, so the rest of the trace holds only for that value.
  void addValueGuard(const Json& entry) {
    Call call = callOf(entry);
    const Json& value = entry.at("value");
    Value seen = call.tensor();
    if (call.has("other")) {  // torch.equal
      const DType common = widened(call.commonType("self", "other"));
      const Value other = call.tensor("other");
      bool alike = seen.rank() == other.rank();
      for (int i = 0; alike && i < seen.rank(); ++i) alike = sizes_.equal(seen.shape()[i], other.shape()[i]);
      if (!alike) return;
      seen = allOf(equal(cast(seen, common), cast(other, common)));
    }
    require(!value.is_null(), "Python reads a float out of a tensor");
    seen = call.view(seen, {});
    if (value.is_boolean()) seen = cast(seen, DType::Bool);
    const Value expected = cast(call.tensorOf(argumentOf(value)), seen.dtype());
    call.check(equal(seen, expected) | (isNan(seen) & isNan(expected)));
  }

  // The recorded sizes decide each comparison as they did in Python.
  void addSizeGuard(const Json& guard) {
    const Size a = sizeOf(guard.at(1));
    const Size b = sizeOf(guard.at(2));
    if (guard.at(0) == "less") {
      sizes_.less(a, b);
    } else {
      sizes_.equal(a, b);
    }
  }

  Sizes& sizes_;
  ir::Graph graph_;
  Memory memory_;
  Gradients gradients_;
  Libraries libraries_ = Libraries::None;
  std::optional<Value> indicesFit_;   // As index_flag.h describes it, after the calls so far.
  std::map<int64_t, size_t> inputs_;  // The position of each, by its id.
};

std::string translate(const Json& trace, Sizes& sizes) {
  for (;;) {  // Each round eliminates a symbol.
    try {
      return Translation(sizes).run(trace);
    } catch (const Respecialized&) {
      continue;
    }
  }
}

std::string parse(std::string_view bytes) try {
  const Json trace = parseJson(bytes);
  const Json& version = trace.at("version");
  if (version != kTraceVersion) {
    fail(SOL_INVALID, "the trace has version {}, and this plugin reads {}", version.dump(), kTraceVersion);
  }
  Sizes sizes(trace.at("symbols").get<std::vector<int64_t>>());
  if (trace.value("wide", false)) sizes.mostElements = kMaxWideElements;
  const std::string graph = translate(trace, sizes);
  const auto vdims = trace.value("vdims", std::vector<bool>());
  const auto tentative = trace.value("tentative", std::set<int>());
  const auto keep = [&](size_t now, int before) {
    return now < vdims.size() ? vdims[now] : !tentative.contains(before);
  };
  return sizes.renumber(keep) ? translate(trace, sizes) : graph;
} catch (const Json::exception& error) {
  fail(SOL_INVALID, "not a PyTorch trace: {}", error.what());
}

}  // namespace
}  // namespace sol::pytorch

const SolFrameworkPlugin* sol_framework_plugin() {
  static const SolFrameworkPlugin table{{sizeof(SolFrameworkPlugin), SOL_ABI_VERSION, "pytorch", SOL_VERSION},
                                        sol::exported<sol::pytorch::parse>};
  return &table;
}
