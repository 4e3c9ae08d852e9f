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

// The element of `node` at `coordinates`. Pools and convolutions are computed directly; other anchors are not handled.
Value elementOf(Builder& b, const Kernel& kernel, NodeId node, const Shape& coordinates, const Lanes& lanes);

// Computes and stores the output's element at `coordinates`, given the anchor's if the device has computed that.
void writeOutput(Builder& b, const Kernel& kernel, const Shape& coordinates, const Lanes& lanes,
                 std::optional<Value> anchor = std::nullopt);

// writeOutput() in two steps, the value and its address, for a device that stores several elements at once.
Value outputElement(Builder& b, const Kernel& kernel, const Shape& coordinates, std::optional<Value> anchor);
struct Address {
  Array array;
  Size offset;
};
Address outputAddress(const Kernel& kernel, const Shape& coordinates);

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

// An element's address, if `node` is an input seen through views and the widening of 16-bit floats. With `converted`,
// any casts may lie between. A texture is addressed as if it were a buffer in its port's layout.
std::optional<Address> addressOf(const Kernel& kernel, NodeId node, Shape coordinates, bool converted = false);

}  // namespace sol::ir::loop
