// The operators that a plugin for flows translates.
#pragma once

#include "plugins/frameworks/common/call.h"

namespace sol::frontend {

// One tensor or several. There may be more than the node has outputs.
struct Results : std::vector<Value> {
  using vector::vector;
  Results(Value one) : vector{one} {}                          // NOLINT(google-explicit-constructor)
  Results(std::vector<Value> all) : vector(std::move(all)) {}  // NOLINT(google-explicit-constructor)
};
using Translate = std::function<Results(Call&)>;

// What the client has to know of an operator to cut a flow into networks. Operands go by their positions.
struct Demands {
  std::vector<int> needs;  // Their contents decide the results' shapes. -1 is the last one.
  std::vector<int> wants;  // Their contents select an algorithm, if they are constants.
  std::vector<int> looks;  // Only their dtypes and shapes are read.
  bool draws = false;      // It gets a random i64 scalar as one more operand.
  // For results with a size that follows from the data: that size. The operator then gets it as one more operand.
  Translate count;
};

struct Operator {
  Translate translate;
  Demands demands;
};

struct Operators : std::map<std::string, Operator> {
  // Enters one translation under several names, which are separated by spaces.
  void define(std::string_view names, const Translate& translate, const Demands& demands = {});
  void unary(std::string_view names, Value (*function)(Value));
  // The operands are broadcast against each other.
  void binary(std::string_view names, Value (*function)(Value, Value));
};

// Each plugin defines these two.
extern const char* const kFramework;
const Operators& operators();

}  // namespace sol::frontend
