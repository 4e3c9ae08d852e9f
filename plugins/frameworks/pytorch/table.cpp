#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {

const Operators& operators() {
  static const Operators table{addViews,          addAssembly,     addFactories,   addIndexing,   addScatters,
                               addArithmetic,     addFunctions,    addActivations, addReductions, addSequences,
                               addNormalizations, addLosses,       addMatmuls,     addAttention,  addConvolutions,
                               addPools,          addResampling,   addRecurrent,   addPacking,    addSelections,
                               addDraws,          addQuantization, addCaches};
  return table;
}

}  // namespace sol::pytorch
