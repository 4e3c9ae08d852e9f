// What the programs of attention and of its gradients share. A workgroup owns a block of one head's rows, which are
// queries or keys, and goes through the other kind in blocks:
//
//   a team of threads shares a few of the own rows, and divides a block's others among its members
//   each member turns its dot products into weights, which pass through shared memory
//   the members divide the features, and add up the weighted rows of one operand
#pragma once

#include "plugins/devices/gpu/lowering/lowering.h"

namespace sol::gpu {

struct AttentionGeometry {
  // `shape` is that of the result.
  AttentionGeometry(Shape shape, int down, int across, int rows, int others);

  Shape shape;
  int down;
  int across;
  int rows;  // One thread has `rows` own rows, `others` of each block, and `vectors` x `width` features.
  int others;
  int vectors;
  int width;
  Shape groups;
};

class AttentionBlock {
 public:
  using Operand = ir::AttentionView::Operand;

  // With `ownsKeys`, its own rows are keys and the others are queries.
  AttentionBlock(Workgroup& group, const Lowering& out, const AttentionGeometry& geometry, bool ownsKeys);

  // Calls `weigh` for each block of the others that the mask does not hide, and adds up the rows of `summed`, times the
  // weights that it returns. Those are for each own row in turn, and each of the thread's others.
  using Weigh = std::function<Values(const std::vector<Run>& others)>;
  void sweep(Operand summed, const Weigh& weigh);

  // In the order of the weights: the dot products of a row of `ofQueries` and one of `ofKeys`.
  Values dots(Operand ofQueries, Operand ofKeys, const std::vector<Run>& others) const;
  // The scaled, biased and masked scores, in the same order.
  Values scores(const std::vector<Run>& others) const;
  // The query and the key of one of those.
  std::pair<Size, Size> pairAt(int cell, const std::vector<Run>& others) const;

  Value read(Operand operand, const Size& row, const Size& column) const;
  Value scale() const { return elementOf(b, kernel, node.operands[Operand::kScale], {}, {}); }
  Values variables(int count, double value) const;
  // Multiplies an own row's sums.
  void rescale(int row, Value factor) const;
  // Writes an own row's sums, times `factor`, as the output or as one of the results.
  void write(int result, int row, Value factor) const;
  // Writes a result that has one element for each own row.
  void writeStatistic(int result, int row, Value value) const;

  Workgroup& group;
  Builder& b;
  const Kernel& kernel;
  const Node& node;
  const ir::AttentionView view;
  const AttentionGeometry& g;

 private:
  Shape at(const Size& row, const Size& column) const;
  // It is odd, so that a team's members write to different banks.
  int pitch() const { return g.down * g.rows | 1; }
  // The first and the end of the keys that any of `count` queries from `first` on sees. All threads get the same.
  std::pair<Size, Size> keysSeenBy(const Size& first, int count) const;
  void addBlock(Operand summed, const Weigh& weigh, const Size& first, const Size& end);

  const bool ownsKeys_;
  const Size queryCount_;
  const Size keyCount_;
  const Size otherCount_;
  const Shape block_;
  const Shape thread_;
  const Run rows_;
  const Array weights_;
  const Values sums_;
  std::vector<Run> features_;
};

// Adds a program for one of the kernel's results.
void addAttentionProgram(Lowering& out, int result, bool ownsKeys, const std::function<void(AttentionBlock&)>& emit);
void lowerAttentionGradient(Lowering& out);

}  // namespace sol::gpu
