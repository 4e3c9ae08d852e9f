// ONNX's operators. Each file in operators/ adds one kind.
#pragma once

#include "plugins/frameworks/common/arithmetic.h"
#include "plugins/frameworks/common/arrays.h"
#include "plugins/frameworks/common/products.h"
#include "plugins/frameworks/common/table.h"
#include "plugins/frameworks/common/windows.h"

namespace sol::onnx {

using namespace frontend;

// A list that was an attribute until it became an input.
inline std::vector<int64_t> listed(Call& c, const char* attribute, size_t operand) {
  return c.has(attribute) ? c.integers(attribute) : c.integersIn(operand);
}

Sweep sweepOf(Call& c, Shape extents);

// The types of 8 bits and fewer that the IR lacks lie one to a byte, as u8. The reader names them in attributes.
Value decoded(Value x, const std::string& type);
Value encoded(Value x, const std::string& type, bool saturates);
// Of an integer type.
std::optional<std::pair<double, double>> boundsOf(const std::string& type);

void addActivations(Operators& table);
void addArithmetic(Operators& table);
void addAttention(Operators& table);
void addConvolutions(Operators& table);
void addFactories(Operators& table);
void addIndexing(Operators& table);
void addNormalizations(Operators& table);
void addQuantization(Operators& table);
void addRecurrent(Operators& table);
void addReductions(Operators& table);
void addResampling(Operators& table);
void addShapes(Operators& table);
void addSignals(Operators& table);
void addTypes(Operators& table);

}  // namespace sol::onnx
