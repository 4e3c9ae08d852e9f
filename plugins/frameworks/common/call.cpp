#include "plugins/frameworks/common/call.h"

namespace sol::frontend {
namespace {

int64_t modest(int64_t value, const std::string& name) {
  if (value < INT32_MIN || value > INT32_MAX) fail(SOL_UNSUPPORTED, "its attribute {} is too large", name);
  return value;
}

}  // namespace

Value Call::raw(size_t i) const {
  if (!given(i)) fail(SOL_INVALID, "its input {} is missing", i);
  return operands[i];
}

std::vector<Value> Call::all() const {
  std::vector<Value> values{(*this)[0]};
  while (values.size() < operands.size()) values.push_back((*this)[values.size()]);
  return values;
}

Shape Call::sizesIn(size_t i) const {
  Shape contents;
  for (const Element& element : folding.of(cast(raw(i), DType::I64))) contents.push_back(element.integer);
  return contents;
}

Size Call::sizeIn(size_t i) const {
  const Shape contents = sizesIn(i);
  if (contents.size() != 1) fail(SOL_INVALID, "its input {} has {} elements, and needs one", i, contents.size());
  return contents.front();
}

std::vector<int64_t> Call::integersIn(size_t i) const {
  std::vector<int64_t> contents;
  for (const Size& size : given(i) ? sizesIn(i) : Shape()) contents.push_back(sizes.fix(size));
  return contents;
}

std::vector<double> Call::realsIn(size_t i) const {
  return given(i) ? folding.realsOf(cast(raw(i), DType::F64)) : std::vector<double>();
}

void Call::requireAllRead() const {
  for (const auto& [name, attribute] : attributes) {
    if (!read_.contains(name)) fail(SOL_UNSUPPORTED, "its attribute {} is not supported", name);
  }
}

template <class T>
std::vector<T> Call::list(const std::string& name) {
  if (!has(name)) return {};
  read_.insert(name);
  if (const auto* items = std::get_if<std::vector<T>>(&attributes.at(name))) return *items;
  const auto* whole = std::get_if<std::vector<int64_t>>(&attributes.at(name));
  if (whole == nullptr || (!whole->empty() && !std::is_same_v<T, double>))
    fail(SOL_INVALID, "its attribute {} is of the wrong type", name);
  if constexpr (std::is_same_v<T, double>) return {whole->begin(), whole->end()};
  return {};
}

std::vector<int64_t> Call::integers(const std::string& name) { return list<int64_t>(name); }
std::vector<double> Call::reals(const std::string& name) { return list<double>(name); }
std::vector<std::string> Call::texts(const std::string& name) { return list<std::string>(name); }

int64_t Call::integer(const std::string& name, int64_t fallback) {
  return has(name) ? modest(integers(name).at(0), name) : fallback;
}

double Call::real(const std::string& name, double fallback) { return has(name) ? reals(name).at(0) : fallback; }

std::string Call::text(const std::string& name, const std::string& fallback) {
  return has(name) ? texts(name).at(0) : fallback;
}

std::string Call::choice(const std::string& name, std::string_view choices) {
  std::string chosen = text(name, std::string(choices.substr(0, choices.find(' '))));
  if (chosen.find(' ') != std::string::npos ||
      fmt::format(" {} ", choices).find(fmt::format(" {} ", chosen)) == std::string::npos)
    fail(SOL_UNSUPPORTED, "its {} \"{:.40}\" is not supported", name, chosen);
  return chosen;
}

Value Call::scalar(const std::string& name, double fallback, Value like) {
  const Value* kept = has(name) ? std::get_if<Value>(&attributes.at(name)) : nullptr;
  read_.insert(name);
  return kept != nullptr ? cast(reshape(*kept, {}), like.dtype()) : number(like, real(name, fallback));
}

Shape Call::perDimension(const std::string& name, int count, int64_t fallback) {
  require(count >= 0, "an input has too few dimensions");
  Shape result;
  for (const int64_t value : integers(name)) result.emplace_back(modest(value, name));
  if (result.empty()) result.resize(count, fallback);
  if (std::ssize(result) != count) fail(SOL_INVALID, "its attribute {} needs {} numbers", name, count);
  return result;
}

DType Call::dtype(const std::string& name, DType fallback) {
  const std::string spelled = text(name, std::string(nameOf(fallback)));
  const std::optional<DType> found = dtypeNamed(spelled);
  if (!found) fail(SOL_UNSUPPORTED, "tensors of {:.40} are not supported here", spelled);
  return *found;
}

std::pair<Value, Value> Call::pair(size_t a, size_t b) const {
  const Shape shape = sizes.commonShape({raw(a).shape(), raw(b).shape()});
  return {broadcast((*this)[a], shape), broadcast((*this)[b], shape)};
}

Axes wrapped(const std::vector<int64_t>& axes, int rank) {
  Axes result;
  for (const int64_t axis : axes) result.push_back(wrapped(axis, rank));
  return result;
}

}  // namespace sol::frontend
