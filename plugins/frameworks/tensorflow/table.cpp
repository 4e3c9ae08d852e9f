#include "plugins/frameworks/tensorflow/table.h"

const char* const sol::frontend::kFramework = "tensorflow";

const sol::frontend::Operators& sol::frontend::operators() {
  using namespace tensorflow;
  static const Operators table{addArithmetic, addIndexing, addLayers, addRandom, addShapes};
  return table;
}
