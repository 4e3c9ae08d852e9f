// Code for single elements of a kernel's nodes. A device supplies the loops around them.
#pragma once

#include "ir/loop/access.h"
#include "ir/plan/plan.h"

namespace sol::ir::loop {

// The kernel's anchor, if it has one.
std::optional<NodeId> anchorOf(const Kernel& kernel);

// Where the taps of a window read: the coordinates, and the lanes that lie inside the input.
std::pair<Shape, Lanes> windowSource(Builder& b, const Kernel& kernel, const Node& node, Shape position,
                                     const Shape& tap, Lanes lanes);

// The elements of the nodes that a device computes itself, such as anchors. For any other node it returns nothing.
using Given = std::function<std::optional<Value>(NodeId node, const Shape& coordinates)>;
// For a kernel with one anchor, whose element the device may have computed.
Given givenAnchor(const Kernel& kernel, std::optional<Value> anchor);

// The element of `node` at `coordinates`. Pools and convolutions are computed directly; other anchors must be given.
Value elementOf(Builder& b, const Kernel& kernel, NodeId node, const Shape& coordinates, const Lanes& lanes,
                const Given& given = {});

struct Address {
  Array array;
  Size offset;
};
Address outputAddress(const Kernel& kernel, const Shape& coordinates, int output = 0);

// The positions of all outputs, or of those that have this shape.
std::vector<int> outputsOf(const Kernel& kernel, const std::optional<Shape>& shape = std::nullopt);

// The elements of some outputs at `coordinates`. All must be computed before any is stored, since an output may
// overwrite an input.
std::vector<Value> outputElements(Builder& b, const Kernel& kernel, const std::vector<int>& outputs,
                                  const Shape& coordinates, const Lanes& lanes, const Given& given);
// Computes and stores them.
void writeOutputs(Builder& b, const Kernel& kernel, const std::vector<int>& outputs, const Shape& coordinates,
                  const Lanes& lanes, const Given& given);
// The same for all outputs, given the anchor's element if the device has computed that.
void writeOutput(Builder& b, const Kernel& kernel, const Shape& coordinates, const Lanes& lanes,
                 std::optional<Value> anchor = std::nullopt);
// Stores an element of one of the results of a kernel's tuple.
void writeResult(Builder& b, const Kernel& kernel, int number, const Shape& coordinates, const Lanes& lanes,
                 Value value);

// The dtype in which a kernel's anchor computes, or float32 without one.
DType workingType(const Kernel& kernel);
// Whether a scatter's output holds its base already.
bool scattersInPlace(const Kernel& kernel, const Node& scatter);

// The part of a tensor that lies between two positions along one dimension.
struct Band {
  int axis;
  Size begin;
  Size end;
};

// Applies one of a scatter's updates to the output, unless it lies outside `band`. No two lanes may aim at one element.
void applyUpdate(Builder& b, const Kernel& kernel, const Node& node, const Shape& coordinates, const Lanes& lanes,
                 const std::optional<Band>& band);

// Whether `node` is an iota along `axis`, directly or through views.
bool countsAlong(const Kernel& kernel, NodeId node, int axis);

// An element's address, if `node` is an input seen through views and the widening of 16-bit floats or of codes. With
// `converted`, any casts and scales may lie between. A texture is addressed as if it were a buffer in its port's
// layout.
std::optional<Address> addressOf(const Kernel& kernel, NodeId node, Shape coordinates, bool converted = false);

}  // namespace sol::ir::loop
