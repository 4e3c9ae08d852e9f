#include "plugins/frameworks/onnx/table.h"

const char* const sol::frontend::kFramework = "onnx";

const sol::frontend::Operators& sol::frontend::operators() {
  static const Operators table = [] {
    using namespace onnx;
    Operators all;
    for (const auto add :
         {addActivations, addArithmetic, addAttention, addConvolutions, addFactories, addIndexing, addNormalizations,
          addQuantization, addRecurrent, addReductions, addResampling, addShapes, addSignals, addTypes})
      add(all);
    return all;
  }();
  return table;
}
