// Reads the recorder's trace, which docs/formats.md describes, into a graph.
#include <cmath>
#include <numeric>

#include "ir/wire/serialize.h"
#include "plugins/frameworks/common/calibration.h"
#include "plugins/frameworks/common/json.h"
#include "plugins/frameworks/pytorch/gradients.h"
#include "plugins/frameworks/pytorch/index_flag.h"
#include "plugins/frameworks/pytorch/memory.h"
#include "plugins/frameworks/pytorch/table.h"
#include "sdk/export.h"

namespace sol::pytorch {
namespace {

constexpr int kTraceVersion = 2;
constexpr int64_t kLargestMultiple = 64;

// For some of the trace's symbols, a number of which they are multiples.
using Multiples = std::map<size_t, int64_t>;

const Operators::mapped_type& operatorOf(const Json& call) {
  const std::string whole = call.at("op");
  std::string name =
      whole.starts_with("aten::") || whole.starts_with("sol::") ? whole.substr(whole.find(':') + 2) : whole;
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

// Those with one operand take no notice of the second.
const auto& floatOperators() {
  static const std::map<std::string, std::pair<Op, double (*)(double, double)>> kOperators{
      {"add", {Op::Add, [](double a, double b) { return a + b; }}},
      {"sub", {Op::Sub, [](double a, double b) { return a - b; }}},
      {"mul", {Op::Mul, [](double a, double b) { return a * b; }}},
      {"truediv", {Op::Div, [](double a, double b) { return a / b; }}},
      {"pow", {Op::Pow, [](double a, double b) { return std::pow(a, b); }}},
      {"sqrt", {Op::Sqrt, [](double a, double) { return std::sqrt(a); }}},
      {"log", {Op::Log, [](double a, double) { return std::log(a); }}}};
  return kOperators;
}

class Translation {
 public:
  Translation(Sizes& sizes, const Multiples& multiples)
      : sizes_(sizes), multiples_(multiples), memory_(sizes), gradients_(graph_) {
    sizes.begin(graph_);
  }

  // The position of the call in hand. Guards are counted after the calls.
  size_t position() const { return position_; }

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
    for (const Json& call : trace.value("caches", Json::array())) addCall(call);
    Refusals refusals;
    for (const Json& call : trace.at("calls")) {
      const auto subject = [&] { return fmt::format("call {}: {}", position_, call.at("op").get<std::string>()); };
      const bool translated = refusals.attempt(position_, subject, [&] {
        graph_.setCheckpoint(call.value("checkpoint", uint16_t{0}));
        if (call.contains("value")) return addValueGuard(call);
        addCall(call);
      });
      if (!translated && (refusals.isFull() || !standInFor(call))) break;
      requireFewNodes(graph_.size());
      ++position_;
    }
    if (!refusals.empty()) return refusedGraph(refusals);
    graph_.setCheckpoint(0);
    for (const Json& guard : trace.at("guards")) {
      addSizeGuard(guard);
      ++position_;
    }
    addOutputs(trace.at("outputs"));
    return toBytes(withCalibration(graph_, trace));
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
    if (op == "symbol") {
      const auto multiple = multiples_.find(expression.at(1));
      return sizes_.symbol(expression.at(1)) * (multiple == multiples_.end() ? 1 : multiple->second);
    }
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

  // Python's float arithmetic on sizes. It is done here as far as the sizes are fixed.
  Value quantityOf(const Json& expression) {
    const auto number = [&](double real) { return constant(graph_, {DType::F64, {}}, {0, real}); };
    if (!expression.is_array()) return number(expression.get<double>());
    const std::string op = expression.at(0);
    if (op == "float") {
      const Size size = sizeOf(expression.at(1));
      return size.isConstant() ? number(static_cast<double>(size.constant())) : cast(extent(graph_, size), DType::F64);
    }
    const auto found = floatOperators().find(op);
    if (found == floatOperators().end()) fail(SOL_INVALID, "unknown float operator \"{}\"", op);
    const auto& [irOp, fold] = found->second;
    const Value a = quantityOf(expression.at(1));
    const Value b = quantityOf(expression.at(2));
    if (a.node().op == Op::Constant && b.node().op == Op::Constant)
      return number(fold(a.node().value.real, b.node().value.real));
    return irOp == Op::Sqrt || irOp == Op::Log ? ir::make(irOp, {a}) : ir::make(irOp, {a, b});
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
    if (given.is_object() && given.contains("float"))
      return {cast(quantityOf(given.at("float")), dtypeOf(given)), true};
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
    if (fits) graph_.setAlias(input, static_cast<int>(graph_.outputs().size()) - 1, output.value("appended", false));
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
    for (const Json& result : recorded) call.resultTypes.push_back(dtypeOf(result));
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
  const Multiples& multiples_;
  ir::Graph graph_;
  Memory memory_;
  Gradients gradients_;
  size_t position_ = 0;
  Libraries libraries_ = Libraries::None;
  std::optional<Value> indicesFit_;   // As index_flag.h describes it, after the calls so far.
  std::map<int64_t, size_t> inputs_;  // The position of each, by its id.
};

// The refusal of the call or the guard that fixes a symbol which the trace needs to stay variable.
std::string refusedForFixing(size_t position) {
  Refusals refusals;
  refusals.push_back({static_cast<uint32_t>(position), SOL_UNSUPPORTED, fmt::format("call {}", position),
                      "it fixes a size that has to stay variable"});
  return refusedGraph(refusals);
}

// Given a `watched` symbol, it stops at the call or the guard that fixes that one.
std::string translate(const Json& trace, Sizes& sizes, const Multiples& multiples, std::optional<size_t> watched = {}) {
  for (;;) {  // Each round eliminates a symbol.
    Translation translation(sizes, multiples);
    try {
      return translation.run(trace);
    } catch (const Respecialized&) {
      if (watched && sizes.symbol(*watched).isConstant()) return refusedForFixing(translation.position());
    }
  }
}

Sizes sizesOf(const Json& trace, const Multiples& multiples) {
  auto recorded = trace.at("symbols").get<std::vector<int64_t>>();
  for (const auto& [symbol, multiple] : multiples) recorded.at(symbol) /= multiple;
  Sizes sizes(std::move(recorded));
  if (trace.value("wide", false)) sizes.mostElements = kMaxWideElements;
  return sizes;
}

// A U-Net halves a picture and doubles it again, and the two agree only if its height is a multiple of a power of 2.
// For each such symbol among the fixed ones, this finds the least power with which it stays variable.
Multiples multiplesThatStayVariable(const Json& trace, const Sizes& plain) {
  Multiples found;
  for (const size_t symbol : trace.value("multiples", std::set<size_t>())) {
    if (!plain.symbol(symbol).isConstant()) continue;
    for (int64_t power = std::gcd(plain.symbol(symbol).constant(), kLargestMultiple); power > 1; power /= 2) {
      Multiples tried = found;
      tried[symbol] = power;
      Sizes sizes = sizesOf(trace, tried);
      translate(trace, sizes, tried, symbol);
      if (sizes.symbol(symbol).isConstant()) break;
      found = std::move(tried);
    }
  }
  return found;
}

std::string parse(std::string_view bytes) try {
  const Json trace = parseJson(bytes);
  const Json& version = trace.at("version");
  if (version != kTraceVersion) {
    fail(SOL_INVALID, "the trace has version {}, and this plugin reads {}", version.dump(), kTraceVersion);
  }
  Sizes sizes = sizesOf(trace, {});
  std::string graph = translate(trace, sizes, {});
  const Multiples multiples = multiplesThatStayVariable(trace, sizes);
  if (!multiples.empty() || trace.contains("variable")) {
    sizes = sizesOf(trace, multiples);
    if (trace.contains("variable")) return translate(trace, sizes, multiples, trace.at("variable").get<size_t>());
    graph = translate(trace, sizes, multiples);
  }
  const auto vdims = trace.value("vdims", std::vector<bool>());
  const auto tentative = trace.value("tentative", std::set<int>());
  const auto keep = [&](size_t now, int before) {
    return now < vdims.size() ? vdims[now] : !tentative.contains(before);
  };
  return sizes.renumber(keep) ? translate(trace, sizes, multiples) : graph;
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
