#include "plugins/frameworks/onnx/table.h"

const char* const sol::frontend::kFramework = "onnx";

const sol::frontend::Operators& sol::frontend::operators() {
  using namespace onnx;
  static const Operators table{addActivations,
                               addArithmetic,
                               addAttention,
                               addConvolutions,
                               addFactories,
                               addGguf,
                               addIndexing,
                               addNormalizations,
                               addPacking,
                               addQuantization,
                               addRecurrent,
                               addReductions,
                               addRegions,
                               addResampling,
                               addShapes,
                               addSignals,
                               addSuppression,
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
