// What attention and its gradient share. Lanes run over the queries, so the softmax needs no horizontal step, and keys
// and values are read in place. Only the scores of one panel of queries exist at a time.
#pragma once

#include "ir/library/layers.h"
#include "plugins/devices/cpu/tile.h"

namespace sol::cpu {

// One head's work on one panel of queries. Offsets are in scratch memory, whose lines each have a panel's width.
struct Head {
  enum Operand : uint8_t { kQuery, kKey, kValue, kScale, kBias, kFactors, kCotangent };

  Head(Builder& b, const Kernel& kernel, const Node& node, int lanes, const Schedule& schedule);

  Size sizeOf(Operand operand, int fromEnd) const {
    return *(kernel[node.operands[operand]].type.shape.end() - fromEnd);
  }
  Size panels() const { return ceilDiv(queries, width); }
  // Scratch for a line for each key, with room for a last tile that is not full.
  Size scoreFloats() const { return (keys + schedule.rows) * width; }
  Shape at(const Size& row, const Size& column) const;
  Value read(Operand operand, const Size& row, const Size& column, const Lanes& lanes = {}) const;
  Value scale() const { return elementOf(b, kernel, node.operands[kScale], {}, {}); }

  // Divides the heads, each in `parts`, among tasks. Calls `body` for each part, with `position` set.
  Size forEach(const Machine& machine, const Size& parts, const Size& work,
               const std::function<void(const Size& part)>& body);

  // Sets `first` and `visible`. The latter is a multiple of `granule`, unless it is all keys.
  void startPanel(const Size& panel, int granule);
  // The body's second argument is the vector's column in the panel.
  void forEachQuery(const ir::loop::VectorBody& body) const;
  // Copies the panel's part of an operand that has a row for each query, with a line for each feature.
  void pack(Operand operand, const Size& to) const;
  // The product of a packed panel with each row of the keys or the values, or of what widen() has made of them.
  void score(Operand operand, const Size& panel, const Size& to, const std::optional<Size>& widened = {}) const;
  // Copies those rows, each in whole vectors. Widening a number at a time would take longer than multiplying it.
  void widen(Operand operand, const Size& to) const;
  Size rowFloats(Operand operand) const { return ceilDiv(sizeOf(operand, 1), lanes) * lanes; }
  // Turns one vector's scores into weights that lack a common factor, which it returns.
  Value exponentiate(const Size& scores, const Size& query, const Lanes& lanes, bool withFactors) const;
  // Sums the rows of the keys or the values by these weights, and hands on a vector of queries at a time.
  using Sink =
      std::function<void(const Size& query, const Size& feature, const Size& column, const Lanes& lanes, Value sum)>;
  void mix(Operand operand, const Size& weights, const Size& sums, const Sink& sink) const;

  // The same with lanes over the features, for weights of the queries from `first` on, scaled by their `norms`.
  void mixAlongFeatures(Operand operand, const Size& weights, const Size& norms) const;
  // Whether vectors along an operand's last dimension can be loaded whole.
  bool liesAlongFeatures(Operand operand) const;

  Builder& b;
  const Kernel& kernel;
  const Node& node;
  const Schedule& schedule;
  const int lanes;
  const int width;
  const ir::AttentionKind kind;
  const Size queries;
  const Size keys;
  bool narrowsLastPanel = false;  // Whether score() may leave out the vectors that hold no query.
  Shape position;                 // Along the leading dimensions.
  Size first;                     // Of the panel's queries.
  Size visible;                   // None of them sees a key from this one on.
};

}  // namespace sol::cpu
