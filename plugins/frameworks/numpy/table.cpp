#include "plugins/frameworks/numpy/table.h"

const char* const sol::frontend::kFramework = "numpy";

const sol::frontend::Operators& sol::frontend::operators() {
  static const Operators table = [] {
    Operators all;
    numpy::addArrays(all);
    numpy::addUfuncs(all);
    return all;
  }();
  return table;
}
