// ONNX's operators. Each file in operators/ adds one kind, and each in contrib/ one of com.microsoft.
#pragma once

#include "plugins/frameworks/common/operators/arithmetic.h"
#include "plugins/frameworks/common/operators/arrays.h"
#include "plugins/frameworks/common/operators/matmuls.h"
#include "plugins/frameworks/common/operators/windows.h"
#include "plugins/frameworks/common/table.h"

namespace sol::onnx {

using namespace frontend;

// A list that is an attribute in older opsets, and an input in newer ones.
inline std::vector<int64_t> listed(Call& c, const char* attribute, size_t operand) {
  return c.has(attribute) ? c.integers(attribute) : c.integersIn(operand);
}

Sweep sweepOf(Call& c, Shape extents);
// With strides longer than the window, SAME padding can come out negative. ONNX Runtime then crops the input, and
// rounds differently for convolutions and for pools.
Value croppedToSame(Value x, const Sweep& sweep, bool convolves);

// The types of 8 bits and fewer that the IR lacks are stored one per byte, as u8. The reader names them in attributes.
Value decoded(Value x, const std::string& type);
Value encoded(Value x, const std::string& type, bool saturates);
// Of an integer type.
std::optional<std::pair<double, double>> boundsOf(const std::string& type);

void addActivations(Operators& table);
void addArithmetic(Operators& table);
void addAttention(Operators& table);
void addConvolutions(Operators& table);
void addFactories(Operators& table);
void addGguf(Operators& table);
void addIndexing(Operators& table);
void addNormalizations(Operators& table);
void addPacking(Operators& table);
void addQuantization(Operators& table);
void addRecurrent(Operators& table);
void addReductions(Operators& table);
void addRegions(Operators& table);
void addResampling(Operators& table);
void addShapes(Operators& table);
void addSignals(Operators& table);
void addSuppression(Operators& table);
void addTypes(Operators& table);

void addContribActivations(Operators& table);
void addContribAttention(Operators& table);
void addContribExperts(Operators& table);
void addContribGroupQueryAttention(Operators& table);
void addContribLayers(Operators& table);
void addContribNormalizations(Operators& table);
void addContribQuantization(Operators& table);

}  // namespace sol::onnx
