#pragma once

#include <concepts>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "sdk/error.h"

namespace sol::frontend {

template <class T, class = void>
struct Conversion : nlohmann::adl_serializer<T> {};

// A checked conversion to integers. The library's own would cast a float, or truncate a large number.
template <std::integral T>
  requires(!std::same_as<T, bool> && !std::same_as<T, char>)
struct Conversion<T> : nlohmann::adl_serializer<T> {
  template <class Json>
  static void from_json(const Json& json, T& value) {
    const auto* natural = json.template get_ptr<const uint64_t*>();
    const auto* integer = json.template get_ptr<const int64_t*>();
    if (natural != nullptr ? !std::in_range<T>(*natural) : integer == nullptr || !std::in_range<T>(*integer)) {
      fail(SOL_INVALID, "the trace has {:.40} in place of an integer that fits", json.dump());
    }
    value = natural != nullptr ? static_cast<T>(*natural) : static_cast<T>(*integer);
  }
};

using Json = nlohmann::basic_json<std::map, std::vector, std::string, bool, int64_t, uint64_t, double, std::allocator,
                                  Conversion>;

// Fails for JSON that is nested past the limit, since its readers recurse that deep.
Json parseJson(std::string_view text);

}  // namespace sol::frontend
