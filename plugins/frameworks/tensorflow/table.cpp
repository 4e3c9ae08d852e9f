#include "plugins/frameworks/tensorflow/table.h"

const char* const sol::frontend::kFramework = "tensorflow";

const sol::frontend::Operators& sol::frontend::operators() {
  static const Operators table = [] {
    using namespace tensorflow;
    Operators all;
    for (const auto add : {addArithmetic, addIndexing, addLayers, addRandom, addShapes}) add(all);
    return all;
  }();
  return table;
}
