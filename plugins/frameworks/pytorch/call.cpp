#include "plugins/frameworks/pytorch/call.h"

#include <algorithm>

namespace sol::pytorch {
namespace {

template <class T>
const T& as(const Argument& argument, std::string_view name, std::string_view kind) {
  const T* value = std::get_if<T>(&argument.value);
  if (value == nullptr) fail(SOL_UNSUPPORTED, "its argument {} is not {}", name, kind);
  return *value;
}

}  // namespace

void Call::bind(std::string name, Argument argument) {
  if (!std::holds_alternative<std::monostate>(argument.value)) arguments_[std::move(name)] = std::move(argument);
}

void Call::requireAllRead() const {
  for (const auto& [name, argument] : arguments_) {
    if (!read_.contains(name)) fail(SOL_UNSUPPORTED, "its argument {} is not supported", name);
  }
}

std::vector<Value> Call::operands() const {
  std::vector<Value> found;
  const auto add = [&](const Argument& argument) {
    if (const auto* value = std::get_if<Value>(&argument.value)) found.push_back(*value);
  };
  for (const auto& [name, argument] : arguments_) {
    add(argument);
    if (const auto* items = std::get_if<std::vector<Argument>>(&argument.value)) std::ranges::for_each(*items, add);
  }
  return found;
}

const Argument& Call::argument(const std::string& name) {
  if (!has(name)) fail(SOL_UNSUPPORTED, "it is supported only with the argument {}", name);
  read_.insert(name);
  return arguments_.at(name);
}

std::string Call::which(std::initializer_list<const char*> names) const {
  const auto* found = std::ranges::find_if(names, [&](const char* name) { return has(name); });
  return found == names.end() ? *names.begin() : *found;
}

Value Call::tensorOf(const Argument& argument) {
  if (const auto* size = std::get_if<Size>(&argument.value)) {
    // PyTorch refuses some integers that do not fit the result's dtype, so a variable one has to fit any of its width.
    const bool wide = stored == DType::Bool || stored == DType::F32 || stored == DType::BF16 || bytesOf(stored) == 8;
    const int64_t limit = int64_t{1} << (wide ? 62 : 8 * bytesOf(stored) - 1);
    if (!size->isConstant() && (!sizes.less(*size, limit) || sizes.less(*size, isSigned(stored) ? -limit : 0))) {
      sizes.fix(*size);
    }
    return extent(graph, *size);
  }
  if (const auto* real = std::get_if<double>(&argument.value)) return constant(graph, {DType::F64, {}}, {0, *real});
  const Value x = as<Value>(argument, "list", "made of tensors");
  return widens ? cast(x, widened(x.dtype())) : x;
}

// PyTorch rounds tensors to a 16-bit result's dtype before it computes, but keeps scalars as they are.
Value Call::promotedOf(const Argument& argument) {
  const auto* given = std::get_if<Value>(&argument.value);
  return cast(given != nullptr && given->rank() > 0 ? cast(*given, stored) : tensorOf(argument), dtype);
}

std::pair<Value, Value> Call::pair(const std::string& a, const std::string& b) {
  const Value left = promoted(a);
  const Value right = promoted(b);
  const Shape shape = commonShape({left.shape(), right.shape()});
  return {broadcast(left, shape), broadcast(right, shape)};
}

// Floats beat integers, which beat booleans. Within a kind, a tensor with dimensions beats one without, which beats a
// Python number.
DType Call::commonType(const std::string& a, const std::string& b) {
  const auto standing = [&](const std::string& name) {
    const Argument& given = argument(name);
    const Value x = is<Value>(name) ? std::get<Value>(given.value) : tensorOf(given);
    return std::pair(
        std::tuple(isFloat(x.dtype()), x.dtype() != DType::Bool, x.rank() > 0, is<Value>(name) && !given.number),
        x.dtype());
  };
  const auto [left, first] = standing(a);
  const auto [right, second] = standing(b);
  if (left != right || first == second) return left > right ? first : second;
  if (isHalf(first) && isHalf(second)) return DType::F32;
  if (isSigned(first) == isSigned(second)) return bytesOf(first) > bytesOf(second) ? first : second;
  return signedOfWidth(std::max({bytesOf(first), bytesOf(second), 2}));
}

std::vector<Value> Call::tensors(const std::string& name) {
  std::vector<Value> found;
  for (const Argument& item : list(name)) found.push_back(promotedOf(item));
  return found;
}

Value Call::checkedIndex(Value index, const Size& size, bool wraps) const {
  require(!isFloat(index.dtype()) && isSigned(index.dtype()), "a mask makes sizes depend on values");
  // An index that has been expanded, as for a scatter of whole rows, is checked once for each row.
  if (index.node().op == Op::Broadcast)
    return broadcast(checkedIndex({index.graph, index.node().operands.front()}, size, wraps), index.shape());
  return indexInRange(index, size, wraps, indicesFit);
}

Value Call::promoted(const std::string& name, double fallback) {
  return has(name) ? promoted(name) : constant(graph, {dtype, {}}, ir::Scalar::ofReal(dtype, fallback));
}

std::vector<Argument> Call::list(const std::string& name) {
  const Argument& given = argument(name);
  const auto* items = std::get_if<std::vector<Argument>>(&given.value);
  return items != nullptr ? *items : std::vector{given};
}

Size Call::size(const std::string& name) { return as<Size>(argument(name), name, "an integer"); }

int64_t Call::modest(const Size& size, const std::string& name) {
  const int64_t value = sizes.fix(size);
  if (value < INT32_MIN || value > INT32_MAX) fail(SOL_UNSUPPORTED, "its argument {} is too large", name);
  return value;
}

double Call::literal(const std::string& name) {
  if (std::holds_alternative<Size>(argument(name).value)) return static_cast<double>(sizes.fix(size(name)));
  return as<double>(argument(name), name, "a plain number");
}

std::string Call::text(const std::string& name, const std::string& fallback) {
  return has(name) ? as<std::string>(argument(name), name, "a string") : fallback;
}

Shape Call::shape(const std::string& name) {
  Shape result;
  for (const Argument& item : list(name)) result.push_back(as<Size>(item, name, "made of integers"));
  return result;
}

Shape Call::perDimension(const std::string& name, int count, int64_t fallback) {
  Shape result = has(name) ? shape(name) : Shape{};
  if (result.size() <= 1) result = Shape(count, result.empty() ? fallback : result.front());
  if (std::ssize(result) != count) fail(SOL_INVALID, "its argument {} needs {} numbers", name, count);
  for (const Size& size : result) modest(size, name);
  return result;
}

Axes Call::axes(const std::string& name, int rank) {
  Axes result;
  for (const Size& axis : shape(name)) result.push_back(wrapped(sizes.fix(axis), rank));
  return result;
}

}  // namespace sol::pytorch
