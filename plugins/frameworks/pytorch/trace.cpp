// Reads the recorder's trace, which docs/formats.md describes, into a graph.
#include <nlohmann/json.hpp>

#include "ir/serialize.h"
#include "plugins/frameworks/pytorch/call.h"
#include "sdk/export.h"

namespace sol::pytorch {
namespace {

using Json = nlohmann::json;

constexpr int kTraceVersion = 1;

const Operators& operators() {
  static const Operators table = [] {
    Operators all;
    for (const auto add : {addViews, addIndexing, addPointwise, addReductions, addLayers}) add(all);
    return all;
  }();
  return table;
}

// Null for an operator that SOL lacks.
const Operator* operatorOf(const Json& call) {
  std::string name = call.at("op");
  if (!name.starts_with("aten::")) return nullptr;
  name.erase(0, name.find(':') + 2);
  if (call.contains("writes") && name.ends_with('_') && !name.ends_with("__")) name.pop_back();
  const auto found = operators().find(name);
  return found == operators().end() ? nullptr : &found->second;
}

void requireKnownOperators(const Json& trace) {
  std::set<std::string> missing;
  for (const Json& call : trace.at("calls")) {
    if (!call.contains("value") && operatorOf(call) == nullptr) missing.insert(call.at("op").get<std::string>());
  }
  if (!missing.empty())
    fail(SOL_UNSUPPORTED, "SOL lacks the operator{} {}", missing.size() > 1 ? "s" : "", fmt::join(missing, ", "));
}

DType dtypeOf(const Json& tensor) {
  const std::string name = tensor.at("dtype");
  const auto dtype = dtypeNamed(name);
  if (!dtype) fail(SOL_UNSUPPORTED, "tensors of {} are not supported", name);
  return *dtype;
}

class Translation {
 public:
  explicit Translation(Sizes& sizes) : sizes_(sizes) { sizes.begin(graph_); }

  std::string run(const Json& trace) {
    for (const Json& input : trace.at("inputs")) addInput(input);
    for (const Json& call : trace.at("calls")) {
      try {
        call.contains("value") ? addValueGuard(call) : addCall(call);
      } catch (const Error& error) {
        fail(error.status(), "{}: {}", call.at("op").get<std::string>(), error.what());
      }
    }
    for (const Json& guard : trace.at("guards")) addSizeGuard(guard);
    for (const Json& output : trace.at("outputs")) {
      const Tensor& tensor = current(output.at("id"));
      if (storages_[tensor.storage].external)
        fail(SOL_UNSUPPORTED, "the model returns a view of an input or a parameter");
      graph_.addOutput(tensor.value.id, output.at("order").get<Axes>());
    }
    return toBytes(graph_);
  }

 private:
  // Tensors that may share memory have one storage. A write through one of them outdates the others.
  struct Storage {
    bool external;
    int version = 0;
  };
  struct Tensor {
    Value value;
    size_t storage;
    int version;
  };

  size_t newStorage(bool external) {
    storages_.push_back({external});
    return storages_.size() - 1;
  }

  void define(const Json& entry, Value value, size_t storage) {
    tensors_.insert_or_assign(entry.at("id").get<int64_t>(), Tensor{value, storage, storages_[storage].version});
  }

  const Tensor& find(int64_t id) const {
    const auto found = tensors_.find(id);
    if (found == tensors_.end()) fail(SOL_INVALID, "tensor {} is used before it is made", id);
    return found->second;
  }

  const Tensor& current(int64_t id) const {
    const Tensor& tensor = find(id);
    if (tensor.version != storages_[tensor.storage].version) {
      fail(SOL_UNSUPPORTED, "a tensor is used after it was changed in place through another view");
    }
    return tensor;
  }

  Size sizeOf(const Json& expression) {
    if (!expression.is_array()) return expression.get<int64_t>();
    const std::string op = expression.at(0);
    if (op == "symbol") return sizes_.symbol(expression.at(1));
    if (op == "size") return find(expression.at(1)).value.shape().at(expression.at(2));
    const Size a = sizeOf(expression.at(1));
    const Size b = sizeOf(expression.at(2));
    if (op == "add") return a + b;
    if (op == "sub") return a - b;
    if (op == "mul") return a * b;
    if (op != "floordiv" && op != "mod") fail(SOL_INVALID, "unknown size operator \"{}\"", op);
    if (!sizes_.less(0, b)) sizes_.fix(b);
    return op == "mod" ? a % b : a / b;
  }

  Argument argumentOf(const Json& given) {
    if (given.is_null()) return {};
    if (given.is_boolean()) return {Size(given.get<bool>() ? 1 : 0)};
    if (given.is_number_integer()) return {Size(given.get<int64_t>())};
    if (given.is_number()) return {given.get<double>()};
    if (given.is_string()) return {given.get<std::string>()};
    if (given.is_object() && given.contains("size")) return {sizeOf(given.at("size"))};
    if (given.is_object()) return {current(given.at("id")).value};
    std::vector<Argument> items;
    for (const Json& item : given) items.push_back(argumentOf(item));
    return {std::move(items)};
  }

  void addInput(const Json& input) {
    Shape shape;
    for (const Json& size : input.at("shape")) shape.push_back(sizeOf(size));
    const ir::NodeId id =
        graph_.addInput({dtypeOf(input), shape}, input.at("order").get<Axes>(), input.at("parameter"));
    define(input, {&graph_, id}, newStorage(true));
  }

  // The translation's shape must come out as PyTorch's did.
  void requireAsRecorded(Value value, const Json& recorded) const {
    std::vector<int64_t> shape;
    for (const Size& size : value.shape()) shape.push_back(sizes_.recorded(size));
    if (value.dtype() != dtypeOf(recorded) || Json(shape) != recorded.at("shape")) {
      fail(SOL_UNSUPPORTED, "this form is not supported: SOL would yield {}, and PyTorch yields {}{}",
           value.node().type.text(), nameOf(dtypeOf(recorded)), recorded.at("shape").dump());
    }
    if (const int64_t elements = sizes_.recorded(product(value.shape())); elements > kMaxElements) {
      fail(SOL_UNSUPPORTED, "a tensor of {} elements is past the limit of {}", elements, kMaxElements);
    }
  }

  void addCall(const Json& entry) {
    const Json& recorded = entry.at("results");
    Call call(graph_, sizes_);
    call.results = static_cast<int>(recorded.size());
    if (!recorded.empty()) call.dtype = dtypeOf(recorded.front());
    for (const auto& [name, given] : entry.at("arguments").items()) call.bind(name, argumentOf(given));
    const Operator& op = *operatorOf(entry);
    Results results = op.translate(call);
    call.requireAllRead();
    if (results.size() != recorded.size())
      fail(SOL_UNSUPPORTED, "the form with {} results is not supported", recorded.size());

    std::optional<size_t> shared;
    if (entry.contains("writes")) {
      const Tensor& target = current(entry.at("writes"));
      shared = target.storage;
      // An in-place view, such as eval-mode dropout_, changes no element.
      if (op.view && results.at(0).id != target.value.id) fail(SOL_UNSUPPORTED, "it changes a tensor's shape in place");
      if (!op.view && storages_[*shared].external)
        fail(SOL_UNSUPPORTED,
             "it writes to an input, a parameter or a buffer, as batch norm does unless eval() was called");
      if (!op.view) ++storages_[*shared].version;
      results.at(0) = call.expand(cast(results.at(0), target.value.dtype()), target.value.shape());
    } else if (op.view) {
      const Tensor& source = current(entry.at("arguments").at(call.has("self") ? "self" : "input").at("id"));
      if (source.value.dtype() == call.dtype && !entry.contains("copies")) shared = source.storage;
    }
    for (size_t i = 0; i < results.size(); ++i) {
      requireAsRecorded(results[i], recorded[i]);
      define(recorded[i], results[i], shared ? *shared : newStorage(false));
    }
  }

  // The model's Python read a value out of a tensor, so the rest of the trace holds only for that value.
  void addValueGuard(const Json& entry) {
    const Value read = Call(graph_, sizes_).view(current(entry.at("arguments").at("self").at("id")).value, {});
    const Json& value = entry.at("value");
    if (!value.is_boolean() && !value.is_number_integer())
      fail(SOL_UNSUPPORTED, "Python reads a float out of a tensor");
    const DType dtype = value.is_boolean() ? DType::Bool : DType::I64;
    const int64_t expected = value.is_boolean() ? static_cast<int64_t>(value.get<bool>()) : value.get<int64_t>();
    graph_.addCheck(make(Op::Equal, {cast(read, dtype), constant(graph_, {dtype, {}}, {expected})}).id);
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
  std::vector<Storage> storages_;
  std::map<int64_t, Tensor> tensors_;
};

std::string parse(std::string_view bytes) {
  try {
    const Json trace = Json::parse(bytes);
    if (trace.at("version") != kTraceVersion) {
      fail(SOL_INVALID, "the trace has version {}, and this plugin reads {}", trace.at("version").dump(),
           kTraceVersion);
    }
    requireKnownOperators(trace);
    Sizes sizes(trace.at("symbols").get<std::vector<int64_t>>());
    for (;;) {  // Each round does away with a symbol.
      try {
        return Translation(sizes).run(trace);
      } catch (const Respecialized&) {
        continue;
      }
    }
  } catch (const Json::exception& error) {
    fail(SOL_INVALID, "not a PyTorch trace: {}", error.what());
  }
}

}  // namespace
}  // namespace sol::pytorch

const SolFrameworkPlugin* sol_framework_plugin() {
  static const SolFrameworkPlugin table{{sizeof(SolFrameworkPlugin), SOL_ABI_VERSION, "pytorch", SOL_VERSION},
                                        sol::exported<sol::pytorch::parse>};
  return &table;
}
