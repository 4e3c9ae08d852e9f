#include "plugins/frameworks/onnx/reader/conversion.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>

#include "ir/core/limits.h"
#include "sdk/error.h"

namespace sol::onnx {
namespace {

// The limit on the nesting of graphs and functions.
constexpr int kMaxDepth = 32;

// The fields of onnx.proto's messages.
namespace model {
enum : uint8_t { kGraph = 7, kImports = 8, kFunctions = 25 };
}
namespace graph {
enum : uint8_t { kNodes = 1, kName = 2, kInitializers = 5, kInputs = 11, kOutputs = 12, kSparse = 15 };
}
namespace function {
enum : uint8_t {
  kName = 1,
  kInputs = 4,
  kOutputs = 5,
  kNodes = 7,
  kImports = 9,
  kDomain = 10,
  kDefaults = 11,
  kOverload = 13
};
}
namespace node {
enum : uint8_t { kInputs = 1, kOutputs = 2, kName = 3, kOp = 4, kAttributes = 5, kDomain = 7, kOverload = 8 };
}
namespace attribute {
enum : uint8_t {
  kName = 1,
  kFloat = 2,
  kInt = 3,
  kText = 4,
  kTensor = 5,
  kGraph = 6,
  kFloats = 7,
  kInts = 8,
  kTexts = 9,
  kType = 20,
  kReference = 21
};
}
namespace tensor {
enum : uint8_t { kDims = 1, kType = 2, kIntegers = 5, kName = 8, kRaw = 9 };
}

bool isAmong(std::string_view word, std::string_view words) {
  return fmt::format(" {} ", words).find(fmt::format(" {} ", word)) != std::string::npos;
}

std::string domainOf(std::string_view given) { return std::string(given == "ai.onnx" ? "" : given); }

std::string signatureOf(std::string_view domain, std::string_view name, std::string_view overload) {
  return fmt::format("{}:{}:{}", domainOf(domain), name, overload);
}

// Of a tensor of bytes or smaller integers. False if its data is in another file.
bool hasOnlyZeros(const Message& given) {
  const auto isZero = [](auto element) { return element == 0; };
  if (given.has(tensor::kRaw)) return std::ranges::all_of(given.bytes(tensor::kRaw), isZero);
  return given.has(tensor::kIntegers) && std::ranges::all_of(given.integers(tensor::kIntegers), isZero);
}

Json realsIn(const std::string& bytes) {
  Json reals = Json::array();
  for (size_t at = 0; at + sizeof(float) <= bytes.size(); at += sizeof(float)) {
    float value = 0;
    std::memcpy(&value, bytes.data() + at, sizeof value);
    reals.push_back(std::isfinite(value) ? Json(value) : Json{{"real", std::to_string(value)}});
  }
  return reals;
}

// A writer may leave out a number that is 0, so its type says what is meant.
Json valueOf(const Message& given) {
  using namespace attribute;
  const int64_t type = given.integer(kType);
  if (given.has(kFloat) || given.has(kFloats)) return realsIn(given.fixed(kFloat) + given.fixed(kFloats));
  if (given.has(kText) || given.has(kTexts) || type == 3)
    return given.has(kTexts) ? Json(given.texts(kTexts)) : Json(given.text(kText));
  return given.has(kInt) || type == 1 || type == 2 ? Json(given.integer(kInt)) : Json(given.integers(kInts));
}

}  // namespace

int64_t Conversion::Use::integer(const std::string& name, int64_t fallback) const {
  return attributes.contains(name) ? attributes.at(name).integer(attribute::kInt) : fallback;
}

std::vector<int64_t> Conversion::Use::integers(const std::string& name) const {
  return attributes.contains(name) ? attributes.at(name).integers(attribute::kInts) : std::vector<int64_t>();
}

Message Conversion::Use::graph(const std::string& which) const {
  if (!attributes.contains(which)) fail(SOL_INVALID, "{} \"{:.200}\" has no {}", op, name, which);
  return attributes.at(which).message(attribute::kGraph);
}

Conversion::Versions Conversion::versionsIn(const std::vector<Message>& imports) {
  Versions versions;
  for (const Message& entry : imports) versions[domainOf(entry.bytes(1))] = entry.integer(2);
  return versions;
}

Conversion::Scope Conversion::inside(const Scope& scope, Json& nodes) {
  if (scope.depth == kMaxDepth)
    fail(SOL_UNSUPPORTED, "its graphs and functions are nested past the limit of {}", kMaxDepth);
  return {&scope, scope.versions, scope.arguments, &nodes, scope.depth + 1};
}

int Conversion::lookUp(const Scope& scope, const std::string& name) {
  if (name.empty()) return -1;
  for (const Scope* at = &scope; at != nullptr; at = at->outer) {
    if (const auto found = at->names.find(name); found != at->names.end()) return found->second;
  }
  fail(SOL_INVALID, "\"{:.200}\" is used, and no input, weight or earlier node has that name", name);
}

Json Conversion::portOf(const Message& info, int id, bool isInput) {
  Json port{{"name", info.text(1)}, {"id", id}};
  const std::string owner = fmt::format("the {} \"{:.200}\"", isInput ? "input" : "output", info.bytes(1));
  const Message type = info.message(2);
  if (!type.has(1) && (isInput || info.has(2)) && !info.bytes(2).empty())
    fail(SOL_UNSUPPORTED, "{} is a sequence, a map, optional or sparse, and only plain tensors are supported", owner);
  const Message plain = type.message(1);
  if (isInput || plain.has(1)) {
    const ElementType element = usableType(plain.integer(1), owner);
    port["dtype"] = nameOf(element.dtype());
    if (isInput && element.isCoded()) codings_[id] = element.name;
  }
  if (codings_.contains(id)) port["coding"] = codings_[id];
  if (!plain.has(2)) return port;
  Json& shape = port["shape"] = Json::array();
  for (const Message& size : plain.message(2).messages(1)) {
    const bool named = !size.bytes(2).empty() && size.bytes(2) != "?" && size.bytes(2) != "None";
    shape.push_back(size.has(1) && size.integer(1) >= 0 ? Json(size.integer(1)) : named ? Json(size.text(2)) : Json());
  }
  return port;
}

int Conversion::store(const Message& given, const std::string& name, bool isWeight) {
  readTensor(given, path_, storage_);
  const ElementType type = elementType(given.integer(tensor::kType));
  const std::vector<int64_t> shape = given.integers(tensor::kDims);
  if (type.isCoded()) codings_[values_] = type.name;
  if (!isFloat(type.dtype()) && !replaceable_.contains(name) && hasOnlyZeros(given)) zeros_.insert(values_);
  weights_[values_] = stored_.size();
  // Exporters store the constants in formulas as weights without dimensions.
  stored_.push_back({{"id", values_},
                     {"name", name},
                     {"dtype", nameOf(type.dtype())},
                     {"shape", shape},
                     {"trainable", isWeight && isFloat(type.dtype()) && !shape.empty()}});
  return values_++;
}

int Conversion::store(DType dtype, const std::vector<int64_t>& shape, std::string_view bytes) {
  std::ranges::copy(bytes, static_cast<char*>(allocate(storage_, bytes.size())));
  stored_.push_back({{"id", values_}, {"dtype", nameOf(dtype)}, {"shape", shape}});
  return values_++;
}

int Conversion::number(int64_t value) {
  return store(DType::I64, {}, {reinterpret_cast<const char*>(&value), sizeof value});
}

int Conversion::truth(bool value) { return store(DType::Bool, {}, std::string(1, value ? 1 : 0)); }

Json Conversion::run(const Message& whole) {
  file_ = whole.whole();
  const Versions versions = versionsIn(whole.messages(model::kImports));
  for (const Message& each : whole.messages(model::kFunctions)) {
    functions_.insert_or_assign(
        signatureOf(each.bytes(function::kDomain), each.bytes(function::kName), each.bytes(function::kOverload)), each);
  }
  const Message main = whole.message(model::kGraph);
  Json program{{"name", main.text(graph::kName)}, {"inputs", Json::array()}, {"outputs", Json::array()}};
  const Attributes none;
  Scope scope{nullptr, &versions, &none, &(program["nodes"] = Json::array()), 0};
  std::set<std::string> defaults;
  for (const Message& weight : main.messages(graph::kInitializers)) defaults.insert(weight.text(tensor::kName));
  for (const Message& info : main.messages(graph::kInputs)) {
    replaceable_.insert(info.text(1));
    if (!defaults.contains(info.text(1)))
      program["inputs"].push_back(portOf(info, scope.names[info.text(1)] = values_++, true));
  }
  const Ids outputs = convert(scope, main, {});
  for (const Message& info : main.messages(graph::kInputs)) {
    if (const auto found = weights_.find(lookUp(scope, info.text(1))); found != weights_.end())
      stored_[found->second]["optional"] = true;
  }
  for (size_t i = 0; const Message& info : main.messages(graph::kOutputs))
    program["outputs"].push_back(portOf(info, outputs[i++], false));
  for (const auto& [name, id] : scope.names) {
    if (id >= 0 && !name.empty()) program["names"].push_back({{"id", id}, {"name", name}});
  }
  program["stored"] = std::move(stored_);
  return program;
}

Ids Conversion::convert(Scope& scope, const Message& body, const Ids& inputs) {
  if (body.has(graph::kSparse)) fail(SOL_UNSUPPORTED, "sparse weights are not supported");
  for (const Message& weight : body.messages(graph::kInitializers))
    scope.names[weight.text(tensor::kName)] = store(weight, weight.text(tensor::kName), true);
  const std::vector<Message> declared = body.messages(graph::kInputs);
  if (declared.size() < inputs.size())
    fail(SOL_INVALID, "the graph \"{:.200}\" has too few inputs", body.bytes(graph::kName));
  for (size_t i = 0; i < inputs.size(); ++i) scope.names[declared[i].text(1)] = inputs[i];
  addNodes(scope, body.messages(graph::kNodes));
  Ids outputs;
  for (const Message& info : body.messages(graph::kOutputs)) {
    outputs.push_back(lookUp(scope, info.text(1)));
    if (outputs.back() < 0)
      fail(SOL_INVALID, "an output of the graph \"{:.200}\" has no name", body.bytes(graph::kName));
  }
  return outputs;
}

void Conversion::addNodes(Scope& scope, const std::vector<Message>& nodes) {
  for (const Message& each : nodes) {
    if (++work_ > ir::kMaxNodes) fail(SOL_UNSUPPORTED, "it is past the limit of {} nodes", ir::kMaxNodes);
    std::vector<std::string> outputs = each.texts(node::kOutputs);
    Use use{each.text(node::kOp), each.text(node::kName), {}, outputs.size()};
    if (use.name.empty() && !outputs.empty()) use.name = outputs.front();
    for (const std::string& name : each.texts(node::kInputs)) use.in.push_back(lookUp(scope, name));
    for (const Message& given : each.messages(node::kAttributes)) {
      const auto passed = scope.arguments->find(given.text(attribute::kReference));
      if (given.bytes(attribute::kReference).empty())
        use.attributes.insert_or_assign(given.text(attribute::kName), given);
      else if (passed != scope.arguments->end())
        use.attributes.insert_or_assign(given.text(attribute::kName), passed->second);
    }
    const std::string domain = domainOf(each.bytes(node::kDomain));
    const auto function = functions_.find(signatureOf(domain, use.op, each.bytes(node::kOverload)));
    const int64_t version = scope.versions->contains("") ? scope.versions->at("") : 0;
    const size_t before = scope.nodes->size();
    Ids out;
    if (function != functions_.end()) {
      out = call(scope, use, function->second);
    } else if (!domain.empty() || use.op.find('.') != std::string::npos) {
      out = addExtension(scope, use, domain);
    } else {
      const Use current = upgraded(use, version);
      std::optional<Ids> special = addControl(scope, current, version);
      if (!special) special = addOptional(scope, current);
      if (!special) special = addExpansion(scope, current, version);
      out = special ? *special : addOperator(scope, current, version);
    }
    if (function == functions_.end() && scope.nodes->size() == before + 1)
      scope.nodes->back()["source"] = sourceOf(scope, use, domain);
    if (out.size() < outputs.size()) fail(SOL_INVALID, "{:.80} \"{:.200}\" has too many outputs", use.op, use.name);
    for (size_t i = 0; i < outputs.size(); ++i) scope.names[outputs[i]] = out[i];
  }
}

// What another runtime needs to run the node. Each attribute is the offset and the length of its message in the file.
Json Conversion::sourceOf(const Scope& scope, const Use& use, const std::string& domain) const {
  Json attributes = Json::object();
  for (const auto& [name, given] : use.attributes)
    attributes[name] = {given.whole().data() - file_.data(), given.whole().size()};
  return {{"domain", domain},
          {"op", use.op},
          {"opset", scope.versions->contains(domain) ? scope.versions->at(domain) : 1},
          {"in", use.in},
          {"attributes", std::move(attributes)}};
}

Ids Conversion::call(Scope& scope, const Use& use, const Message& callee) {
  Versions versions = versionsIn(callee.messages(function::kImports));
  versions.insert(scope.versions->begin(), scope.versions->end());
  Attributes arguments = use.attributes;
  for (const Message& given : callee.messages(function::kDefaults))
    arguments.emplace(given.text(attribute::kName), given);
  Scope own = inside(scope, *scope.nodes);
  std::tie(own.outer, own.versions, own.arguments) = std::tuple(nullptr, &versions, &arguments);
  for (size_t i = 0; const std::string& name : callee.texts(function::kInputs)) own.names[name] = use.at(i++);
  addNodes(own, callee.messages(function::kNodes));
  Ids out;
  for (const std::string& name : callee.texts(function::kOutputs)) out.push_back(lookUp(own, name));
  return out;
}

int Conversion::constantOf(const Use& use) {
  const auto& [name, given] = *use.attributes.begin();
  if (name == "value") return store(given.message(attribute::kTensor), use.name, false);
  const bool single = name == "value_float" || name == "value_int";
  const auto shape = [&](size_t count) {
    return single ? std::vector<int64_t>() : std::vector{static_cast<int64_t>(count)};
  };
  if (name.starts_with("value_float")) {
    std::string bytes = given.fixed(single ? attribute::kFloat : attribute::kFloats);
    bytes.resize(single ? sizeof(float) : bytes.size() / sizeof(float) * sizeof(float));
    return store(DType::F32, shape(bytes.size() / sizeof(float)), bytes);
  }
  if (!name.starts_with("value_int"))
    fail(SOL_UNSUPPORTED, "Constant \"{:.200}\": its {:.40} is not supported", use.name, name);
  const std::vector<int64_t> values = single ? std::vector{use.integer(name, 0)} : use.integers(name);
  return store(DType::I64, shape(values.size()),
               {reinterpret_cast<const char*>(values.data()), sizeof(int64_t) * values.size()});
}

Json Conversion::attributesOf(Use& use) {
  Json attributes = Json::object();
  for (const auto& [name, given] : use.attributes) {
    if (use.op == "ConstantOfShape" && name == "value") {
      use.in = {use.at(0), store(given.message(attribute::kTensor), use.name, false)};
    } else if (isAmong(name, "to dtype output_dtype output_datatype stash_type precision")) {
      if (const int64_t type = given.integer(attribute::kInt); type != 0) attributes[name] = elementType(type).name;
    } else if (name == "epsilon" && given.fixed(attribute::kFloat).size() == sizeof(float)) {
      attributes[name] = {{"id", store(DType::F32, {}, given.fixed(attribute::kFloat))}};  // An input, as in PyTorch.
    } else {
      attributes[name] = valueOf(given);
    }
  }
  return attributes;
}

// Tracks the coded types: tells conversion operators what the bytes mean, and lets no other compute with them.
void Conversion::followTypes(const Use& use, const Ids& out, Json& attributes) {
  const auto codingAt = [&](size_t i) { return codings_.contains(use.at(i)) ? codings_[use.at(i)] : ""; };
  std::string result;
  if (isAmong(use.op, "Cast CastLike DequantizeLinear GatherBlockQuantized")) {
    if (!codingAt(0).empty()) attributes["from"] = codingAt(0);
    if (use.op == "CastLike" && !codingAt(1).empty()) attributes["to"] = codingAt(1);
    if (attributes.contains("to")) result = attributes["to"].get<std::string>();
  } else if (use.op == "QuantizeLinear") {
    if (!codingAt(2).empty()) attributes["output_dtype"] = codingAt(2);
    result = attributes.value("output_dtype", "");
  } else if (isAmong(use.op, "Concat Expand Flatten Gather Reshape Slice Split Squeeze Tile Transpose Unsqueeze")) {
    result = codingAt(0);
  } else if (!isAmong(use.op, "Shape Size")) {
    for (size_t i = 0; i < use.in.size(); ++i) {
      if (!codingAt(i).empty())
        fail(SOL_UNSUPPORTED, "{:.80} \"{:.200}\": tensors of {} are not supported here", use.op, use.name,
             codingAt(i));
    }
  }
  for (const int id : result.empty() || dtypeNamed(result) ? Ids() : out) codings_[id] = result;
}

Ids Conversion::addOperator(Scope& scope, Use use, int64_t version) {
  if (use.op == "Identity" && use.at(0) >= 0) return {use.at(0)};
  if (use.op == "Constant" && use.attributes.size() == 1) return {constantOf(use)};
  // Statistics and scales are not learned by gradients.
  const size_t firstFixed = use.op == "BatchNormalization"                       ? 3
                            : isAmong(use.op, "QuantizeLinear DequantizeLinear") ? 1
                                                                                 : use.in.size();
  for (size_t i = firstFixed; i < use.in.size(); ++i) {
    if (weights_.contains(use.in[i])) stored_[weights_[use.in[i]]]["trainable"] = false;
  }
  dropZeroPoints(use);
  Json attributes = attributesOf(use);
  const Ids out = emit(scope, use.op, use.name, use.in, use.results);
  followTypes(use, out, attributes);
  scope.nodes->back()["attributes"] = std::move(attributes);
  scope.nodes->back()["version"] = version;
  return out;
}

// The plugin has some operators of other domains. Any other is only named in the message that refuses it.
Ids Conversion::addExtension(Scope& scope, Use use, const std::string& domain) {
  const std::string name = fmt::format("{}::{}", domain, use.op);
  if (name == "ai.onnx.preview::FlexAttention") return addFlexAttention(scope, use);
  const bool mayBeKnown = (domain == "com.microsoft" && !isAmong(use.op, "Identity Constant")) ||
                          (domain == "ai.onnx.ml" && isAmong(use.op, "ArrayFeatureExtractor Binarizer"));
  if (!mayBeKnown) return emit(scope, name, use.name, use.in, use.results);
  const Ids out = addOperator(scope, std::move(use), kNewestOpset);
  scope.nodes->back()["op"] = name;
  return out;
}

// Weights whose zero points are known to be 0 need no sums of their inputs.
void Conversion::dropZeroPoints(Use& use) const {
  const size_t position = use.op == "DequantizeLinear"                                              ? 2
                          : isAmong(use.op, "MatMulInteger ConvInteger DynamicQuantizeMatMul")      ? 3
                          : isAmong(use.op, "QLinearConv QLinearMatMul QGemm MatMulIntegerToFloat") ? 5
                                                                                                    : use.in.size();
  if (zeros_.contains(use.at(position))) use.in[position] = -1;
}

Ids Conversion::emit(Scope& scope, const std::string& op, const std::string& name, const Ids& in, size_t results,
                     Json attributes) {
  Ids out(results);
  for (int& id : out) id = values_++;
  scope.nodes->push_back({{"op", op}, {"name", name}, {"in", in}, {"out", out}, {"attributes", std::move(attributes)}});
  return out;
}

}  // namespace sol::onnx
