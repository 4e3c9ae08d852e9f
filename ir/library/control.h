// Builds loops and branches.
#pragma once

#include "ir/core/value.h"

namespace sol::ir {

using Values = std::vector<Value>;

// A region under construction. Its own inputs come first, and then an argument for each outer value that it captures.
class Region {
 public:
  Region() = default;
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  Graph& graph() { return *graph_; }
  // Only before anything is captured.
  Value addInput(const Type& type) { return {graph_.get(), graph_->addInput(type, axesBetween(0, type.rank()))}; }
  // The value inside the region that stands for one outside. Constants and views are made again inside.
  Value capture(Value outside);
  // As capture(), but always as an argument.
  Value argumentFor(Value outside);
  const Values& arguments() const { return arguments_; }

  std::shared_ptr<const Graph> finish(const Values& outputs);

 private:
  std::shared_ptr<Graph> graph_ = std::make_shared<Graph>();
  Values arguments_;
  std::map<NodeId, Value> captured_;
};

// The type of one row of a sequence.
Type rowOf(const Type& sequence);

// These add a node around regions whose inputs are as op.h describes, and return its results.
Values addScan(Graph& graph, const Size& steps, const Values& states, const Values& sequences, bool reverses,
               Region& body, const Values& outputs);
Values addWhile(Value condition, const Values& states, Region& body, const Values& outputs);
Values addIf(Value condition, Region& then, const Values& thenOutputs, Region& otherwise, const Values& otherOutputs);

// Makes the next states, and then any rows to stack.
using ScanBody = std::function<Values(Region& body, const Values& states, const Values& rows)>;
// The last states, and then the stacked rows. There must be a sequence.
Values scan(const Values& states, const Values& sequences, bool reverses, const ScanBody& step);

}  // namespace sol::ir
