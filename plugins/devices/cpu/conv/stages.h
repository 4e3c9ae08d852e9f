// The stages of a chain, each as an ordinary kernel that computes a band of one image's rows.
#pragma once

#include "plugins/devices/cpu/lowering/lowering.h"

namespace sol::cpu {

// The rows from `begin` up to `end`.
struct RowRange {
  Size begin;
  Size end;
};

// The layout of a chain's images. Its axes are the batch, the rows, the columns and the channels.
Axes orderOfImages(const Kernel& chain);
// The sizes of one of them, in that order.
inline Shape sizesOfImage(const Kernel& chain, NodeId id) { return pick(chain[id].type.shape, orderOfImages(chain)); }

// One anchor of a chain, with its epilogue.
class ChainStage {
 public:
  // A buffer of the stage's kernel, as a part of one of the chain's tensors. It starts at the first row of that part.
  struct Argument {
    enum class Part : uint8_t { Whole, RowsRead, RowsWritten };
    NodeId node;
    Part part;
  };

  // The stages in their order.
  static std::vector<ChainStage> of(const Kernel& chain);

  NodeId result() const { return result_; }
  // Its inputs, and then its output.
  const std::vector<Argument>& arguments() const { return arguments_; }
  // The kernel, for a band of any height.
  const Kernel& kernel() const { return kernel_; }
  // The same for a band of a fixed height, from which to choose a schedule.
  Kernel kernelFor(int64_t rows) const { return ChainStage(*chain_, anchor_, result_, rows).kernel_; }

  // The rows of its input that it reads for those of its result. There is at least one, and all are inside the image.
  RowRange rowsRead(Builder& b, const RowRange& written) const;
  // The most that it reads for that many.
  Size mostRowsRead(const Size& written) const { return (written - 1) * stride_ + reach_; }
  // Whether neighbouring bands read some rows in common.
  bool hasHalo() const { return provablyLess(stride_, reach_); }

  // The values of the kernel's symbols: the chain's own, and then those that place the band.
  Shape symbolsFor(const Size& image, const RowRange& read, const RowRange& written) const;

 private:
  class Copier;

  ChainStage(const Kernel& chain, NodeId anchor, NodeId result, std::optional<int64_t> rows = std::nullopt);

  const Kernel* chain_;
  NodeId anchor_;
  NodeId result_;
  // Of the window, down the rows.
  Size stride_ = 1;
  Size reach_ = 1;
  Size padding_ = 0;
  bool keepsRows_ = true;  // Whether each row of the result reads just that row of the input.
  Kernel kernel_;
  std::vector<Argument> arguments_;
};

}  // namespace sol::cpu
