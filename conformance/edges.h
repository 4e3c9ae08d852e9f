// Graphs and values that take the primitives to the edges of their dtypes.
#pragma once

#include "ir/core/value.h"
#include "ir/interpreter/interpreter.h"

namespace sol::ir {

// The tolerance for the graph's least precise arithmetic.
double toleranceOf(const Graph& graph);

std::vector<DType> allDTypes();

// These two add a row-major port.
Value addInput(Graph& graph, DType dtype, const Shape& shape);
void addOutput(Value value);

// The ends of the dtype's range, and the values where shifts and roundings change their behaviour.
std::vector<Scalar> edgeValues(DType dtype);
Tensor vectorTensor(std::vector<Scalar> elements);
// Two vectors that hold every pair of the values between them.
std::vector<Tensor> allPairs(const std::vector<Scalar>& values);

Tensor edgeMatrix(DType dtype, int64_t rows, int64_t columns);

// Every elementwise primitive that is not expanded, on two vectors of #0.
Graph arithmetic(DType dtype);
bool computes(DType dtype);

// Input i is converted to dtype i.
Graph casts(DType from);
// A float that is out of an integer's range has no defined result.
bool converts(Scalar value, DType from, DType to);

// The next three work on matrices of this shape, along each axis.
Shape matrix();
Graph scans(DType dtype);
Graph sorts(DType dtype);
// Its random coordinates often collide, and are often out of range.
Graph scatters(DType dtype);

}  // namespace sol::ir
