#include "plugins/frameworks/onnx/table.h"

const char* const sol::frontend::kFramework = "onnx";

const sol::frontend::Operators& sol::frontend::operators() {
  using namespace onnx;
  static const Operators table{addActivations, addArithmetic, addAttention,          addConvolutions,
                               addFactories,   addIndexing,   addNormalizations,     addQuantization,
                               addRecurrent,   addReductions, addResampling,         addShapes,
                               addSignals,     addTypes,      addRuntimeQuantization};
  return table;
}
