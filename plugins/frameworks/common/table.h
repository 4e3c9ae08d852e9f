// The table of the operators that a plugin translates, for the frameworks whose models are programs.
#pragma once

#include "plugins/frameworks/common/call.h"

namespace sol::frontend {

using Translate = std::function<Results(Call&)>;

// What the client has to know of an operator to cut a program into segments. Operands go by their positions.
struct Demands {
  std::vector<int> needs;  // Their contents decide the results' shapes. -1 is the last one.
  std::vector<int> wants;  // Their contents select an algorithm, if they are constants.
  std::vector<int> looks;  // Only their dtypes and shapes are read.
  bool draws = false;      // It gets a random i64 scalar as one more operand.
  // For a result with a data-dependent size: computes that size. The operator then gets it as one more operand.
  Translate count;
};

using Operators = OperatorTable<Call, Demands>;

// Each plugin defines kFramework and operators().
extern const char* const kFramework;
const Operators& operators();

}  // namespace sol::frontend
