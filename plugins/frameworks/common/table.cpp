#include "plugins/frameworks/common/table.h"

namespace sol::frontend {

void Operators::define(std::string_view names, const Translate& translate, const Demands& demands) {
  while (!names.empty()) {
    const std::string_view name = names.substr(0, names.find(' '));
    if (!emplace(name, Operator{translate, demands}).second) fail(SOL_INTERNAL, "{} is defined twice", name);
    names.remove_prefix(std::min(name.size() + 1, names.size()));
  }
}

void Operators::unary(std::string_view names, Value (*function)(Value)) {
  define(names, [function](Call& c) { return function(c[0]); });
}

void Operators::binary(std::string_view names, Value (*function)(Value, Value)) {
  define(names, [function](Call& c) { return std::apply(function, c.pair()); });
}

}  // namespace sol::frontend
