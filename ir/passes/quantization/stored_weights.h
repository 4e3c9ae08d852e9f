// What a deployment stores in place of the float weights. One plan makes those tensors, and the deployed one takes them
// as further inputs, in the same order.
#pragma once

#include "ir/passes/passes.h"

namespace sol::ir {

class StoredWeights {
 public:
  // `frozen` has the network's frozen inputs, and is kept up to date.
  StoredWeights(Purpose purpose, std::set<int>& frozen) : purpose_(purpose), frozen_(frozen) {}

  // Marks a tensor, and returns what the network should read in its place.
  Value add(Value x);
  // The same for codes from 0 to 15, which are stored two to a byte.
  Value addNibbles(Value codes);
  // For Purpose::Export: the network that makes them.
  Graph maker(const Graph& network);

 private:
  const Purpose purpose_;
  std::set<int>& frozen_;
  std::vector<NodeId> marked_;
};

}  // namespace sol::ir
