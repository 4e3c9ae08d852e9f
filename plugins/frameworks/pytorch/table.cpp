#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {

const Operators& operators() {
  static const Operators table = [] {
    Operators all;
    for (const auto add : {addViews, addAssembly, addFactories, addIndexing, addScatters, addArithmetic, addFunctions,
                           addActivations, addReductions, addSequences, addNormalizations, addLosses, addProducts,
                           addAttention, addConvolutions, addPools, addResampling, addRecurrent, addDraws})
      add(all);
    return all;
  }();
  return table;
}

void define(Operators& table, std::string_view names, const std::function<Results(Call&)>& translate, Sharing sharing) {
  while (!names.empty()) {
    const std::string name(names.substr(0, names.find(' ')));
    if (!table.emplace(name, Operator{translate, sharing}).second) fail(SOL_INTERNAL, "{} is defined twice", name);
    names.remove_prefix(std::min(name.size() + 1, names.size()));
  }
}

void defineUnary(Operators& table, std::string_view names, Value (*function)(Value)) {
  define(table, names, [=](Call& c) { return function(c.promoted()); });
}

void defineBinary(Operators& table, std::string_view names, Value (*function)(Value, Value)) {
  define(table, names, [=](Call& c) {
    const auto [a, b] = c.pair();
    return function(a, b);
  });
}

}  // namespace sol::pytorch
