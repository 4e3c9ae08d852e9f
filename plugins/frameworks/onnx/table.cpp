#include "plugins/frameworks/onnx/table.h"

#include "plugins/frameworks/onnx/contrib/contrib.h"

const char* const sol::frontend::kFramework = "onnx";

const sol::frontend::Operators& sol::frontend::operators() {
  using namespace onnx;
  static const Operators table{addActivations,
                               addArithmetic,
                               addAttention,
                               addConvolutions,
                               addFactories,
                               addIndexing,
                               addNormalizations,
                               addQuantization,
                               addRecurrent,
                               addReductions,
                               addResampling,
                               addShapes,
                               addSignals,
                               addTypes,
                               addContribActivations,
                               addContribAttention,
                               addContribExperts,
                               addContribGroupQueryAttention,
                               addContribLayers,
                               addContribNormalizations,
                               addContribQuantization};
  return table;
}
