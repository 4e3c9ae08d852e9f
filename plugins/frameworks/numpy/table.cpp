#include "plugins/frameworks/numpy/table.h"

const char* const sol::frontend::kFramework = "numpy";

const sol::frontend::Operators& sol::frontend::operators() {
  static const Operators table{numpy::addArrays, numpy::addUfuncs};
  return table;
}
