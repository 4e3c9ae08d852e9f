// What the translations of PyTorch's traces and of programs' segments share.
#pragma once

#include <functional>
#include <numeric>

#include "ir/core/limits.h"
#include "plugins/frameworks/common/sizes.h"
#include "sdk/refusals.h"

namespace sol::frontend {

// One tensor or several.
struct Results : std::vector<Value> {
  using vector::vector;
  Results(Value one) : vector{one} {}                          // NOLINT(google-explicit-constructor)
  Results(std::vector<Value> all) : vector(std::move(all)) {}  // NOLINT(google-explicit-constructor)
};

inline void requireFewNodes(size_t count) {
  if (count > ir::kMaxNodes) fail(SOL_INVALID, "the network is past the limit of {} nodes", ir::kMaxNodes);
}

// One plugin's operators by their names. `Traits` is what it records of each beside the translation.
template <class Call, class Traits>
struct OperatorTable : std::map<std::string, std::pair<std::function<Results(Call&)>, Traits>> {
  // Each of `kinds` adds some operators.
  OperatorTable(std::initializer_list<void (*)(OperatorTable&)> kinds) {
    for (const auto add : kinds) add(*this);
  }

  // Enters one translation under several names, which are separated by spaces.
  void define(std::string_view names, const std::function<Results(Call&)>& translate, const Traits& traits = {}) {
    while (!names.empty()) {
      const std::string name(names.substr(0, names.find(' ')));
      if (!this->try_emplace(name, translate, traits).second) fail(SOL_INTERNAL, "{} is defined twice", name);
      names.remove_prefix(std::min(name.size() + 1, names.size()));
    }
  }

  void unary(std::string_view names, Value (*function)(Value)) {
    define(names, [function](Call& c) { return function(c.input()); });
  }

  // The operands are broadcast against each other.
  void binary(std::string_view names, Value (*function)(Value, Value)) {
    define(names, [function](Call& c) { return std::apply(function, c.pair()); });
  }
};

// The nodes of one model that could not be translated.
struct Refusals : std::vector<Refusal> {
  // Translates a node. If that fails, it adds a refusal and returns false.
  bool attempt(size_t node, const std::function<std::string()>& subject, const std::function<void()>& translate) {
    try {
      translate();
      return true;
    } catch (const Error& error) {
      push_back({static_cast<uint32_t>(node), error.status(), subject(), error.what()});
    } catch (const std::logic_error&) {
      push_back({static_cast<uint32_t>(node), SOL_UNSUPPORTED, subject(), "this form is not supported"});
    }
    return false;
  }

  bool isFull() const { return size() >= kMostRefusals; }
};

// Cuts `x` into parts, whose lengths must add up to its own.
inline std::vector<Value> consecutiveSlices(Sizes& sizes, Value x, int axis, const Shape& lengths) {
  sizes.requireEqual(std::accumulate(lengths.begin(), lengths.end(), Size(0)), x.shape()[axis]);
  std::vector<Value> parts;
  for (Size start = 0; const Size& length : lengths) {
    parts.push_back(slice(x, axis, start, length));
    start = start + length;
  }
  return parts;
}

// Whether each of the integers is from 0 to below `size`, by the way in which it is made.
bool isInRange(Value index, const Size& size);

// As i64. An index out of range fails one of the graph's checks. With `wraps`, negative ones count from the end.
// Given a `flag`, such an index makes that false instead.
inline Value indexInRange(Value index, const Size& size, bool wraps, Value* flag = nullptr) {
  index = cast(index, DType::I64);
  if (isInRange(index, size)) return index;
  const Value limit = extent(*index.graph, size);
  if (wraps) index = select(less(index, 0), index + limit, index);
  const Value fits = allOf(lessEqual(0, index) & less(index, limit));
  if (flag == nullptr) {
    index.graph->addCheck(fits.id);
  } else {
    *flag = *flag & fits;
  }
  return index;
}

}  // namespace sol::frontend
