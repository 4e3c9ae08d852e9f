// What attention and its gradient share. Vector lanes run over the queries, so the softmax needs no horizontal
// reduction, and keys and values are read in place. Only the scores of one panel of queries exist at a time.
#pragma once

#include "plugins/devices/cpu/gemm/blocking.h"
#include "plugins/devices/cpu/gemm/microkernel.h"
#include "plugins/devices/cpu/lowering/summation.h"

namespace sol::cpu {

// One head's work on a panel of `width` queries. Offsets are in scratch memory, whose lines each have `width` floats.
struct Head {
  using Operand = ir::AttentionView::Operand;
  using enum ir::AttentionView::Operand;

  // Its only knob that matters is the microkernel's tile.
  static Schedule heuristic(const Site& site) { return channelsFirstBlocking(site.machine.isa); }
  static std::vector<Schedule> candidates(const Site& site, const Schedule& centre, const ir::Search& search) {
    return BlockingSpace{[&](const Schedule&) { return channelsFirstTiles(site.machine.isa); }}.around(centre,
                                                                                                       search.reach);
  }

  Head(Builder& b, const Site& site, const Schedule& schedule);

  Size sizeOf(Operand operand, int fromEnd) const {
    return *(kernel[node.operands[operand]].type.shape.end() - fromEnd);
  }
  Size panels() const { return ceilDiv(queries, width); }
  // The scratch memory for a panel's scores: a line for each key, and room for a last tile that is not full.
  Size scoreFloats() const { return (keys + schedule.rows) * width; }
  Shape at(const Size& row, const Size& column) const;
  Value read(Operand operand, const Size& row, const Size& column, const Lanes& lanes = {}) const;
  // A vector of a row's words, from number `first` on.
  Value readWords(Operand operand, const Size& row, const Size& first, const Words& words) const;
  Value scale() const { return elementOf(b, kernel, node.operands[kScale], {}, {}); }

  // Divides the heads, each in `parts`, among tasks. Calls `body` for each part, with `position` set.
  Size forEach(const Size& parts, const Size& work, const std::function<void(const Size& part)>& body);

  // Sets `first`, `skipped` and `visible`. The last two are multiples of `granule`, unless they are all keys.
  void startPanel(const Size& panel, int granule);
  // Whether some panels see more keys than others.
  bool isMasked() const { return kind == ir::AttentionKind::Causal || ir::AttentionView{node}.hasBounds(); }
  void forEachKey(const std::function<void(const Size& key)>& body) const { b.loop(skipped, visible, 1, body); }
  // sumInBlocks() over the keys that the panel sees.
  std::vector<Value> sumOverKeys(int sums, const PartialSums& partial) const;
  // The body's second argument is the vector's column in the panel.
  void forEachQuery(const ir::loop::VectorBody& body) const;
  // How the features of `operand` are multiplied with those of `other`: as pairs of bfloat16 if both suit that.
  Words wordsOf(Operand operand, Operand other) const;
  // Packs the panel's rows of Q or of the output gradient, transposed: one line for each word of features.
  void pack(Operand operand, const Size& to, const Words& words = {}) const;
  // Rows of K or V in scratch memory. Widening each scalar of a narrow row where it lies would outlast multiplying it.
  struct Copy {
    Size offset;
    Words words;
  };
  // Copies the rows of the keys from `begin` to `end`, a vector at a time.
  void copyRows(Operand operand, const Copy& to, const Size& begin, const Size& end) const;
  Size rowFloats(Operand operand) const { return ceilDiv(sizeOf(operand, 1), lanes) * lanes; }
  // QK^T: multiplies a packed panel with each row of K or V, or of its copy.
  void multiplyQK(Operand operand, const Size& panel, const Size& to, const std::optional<Copy>& copy) const;
  // For every fourth `step` of QK^T's tile that starts at `key`. It fetches later keys, the tile's own values, and the
  // next panel's queries.
  void prefetchAhead(const Size& key, const Size& step) const;
  // The scaled, biased and masked score of a vector of queries, from their product with a key.
  Value score(Value product, const Size& query, const Size& key, const Lanes& lanes) const;
  // Replaces the products of one vector of queries by exp(score - maximum), times any dropout factors. Returns the
  // maximum, and 1 / the softmax's sum.
  std::pair<Value, Value> exponentiate(const Size& scores, const Size& query, const Lanes& lanes) const;
  // PV: multiplies the weights with the rows of V or K, and passes the result to `sink`, a vector of queries at a time.
  using Sink =
      std::function<void(const Size& query, const Size& feature, const Size& column, const Lanes& lanes, Value sum)>;
  void multiplyPV(Operand operand, const Size& weights, const Size& sums, const Sink& sink) const;

  // PV with lanes over the features. It passes the result to `sink`, a vector of one query's features at a time.
  void multiplyPVAlongFeatures(Operand operand, const Size& weights, const Sink& sink) const;
  // Stores an element of the attention's output, after any epilogue.
  void write(const Shape& coordinates, const Lanes& lanes, Value value) const;
  // Whether vectors along an operand's last dimension can be loaded whole.
  bool liesAlongFeatures(Operand operand) const;
  // The same for storing one of the kernel's outputs.
  bool writesAlongFeatures(int output) const {
    return kernel.outputs()[output].order.back() == kernel[node.operands[kQuery]].type.rank() - 1;
  }

  Builder& b;
  const Kernel& kernel;
  const Node& node;
  const Machine& machine;
  const Schedule& schedule;
  const int lanes;
  const int width;
  const ir::AttentionKind kind;
  const Size queries;
  const Size keys;
  bool narrowsLastPanel = false;  // Whether multiplyQK() may leave out the vectors that hold no query.
  bool prefetches = false;        // Whether multiplyQK() calls prefetchAhead().
  Shape position;                 // The head's coordinates along the leading dimensions.
  Size first;                     // The panel's first query.
  Size skipped;                   // No query of the panel sees a key before this one.
  Size visible;                   // No query of the panel sees a key from this one on.
};

}  // namespace sol::cpu
