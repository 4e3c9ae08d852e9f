#include "plugins/devices/cpu/conv/stages.h"

#include "ir/core/value.h"

namespace sol::cpu {
namespace {

// The symbols that follow the chain's own. A symbol is at least 1, so those that are positions count from there.
enum BandSymbol : uint8_t { kImage, kFirstRead, kRowsRead, kFirstWritten, kRowsWritten };

}  // namespace

Axes orderOfImages(const Kernel& chain) { return chain.outputs().front().order; }

// Copies a stage's nodes into its kernel.
class ChainStage::Copier {
 public:
  using Part = Argument::Part;

  Copier(ChainStage& stage, std::optional<int64_t> rows) : stage_(stage), chain_(*stage.chain_), out_(stage.kernel_) {
    const auto symbol = [first = symbolCount(chain_)](BandSymbol which) { return Size::symbol(first + which); };
    image_ = symbol(kImage) - 1;
    written_ = {symbol(kFirstWritten) - 1, rows ? Size(*rows) : symbol(kRowsWritten)};
    read_ = stage.keepsRows_ ? written_ : Band{symbol(kFirstRead) - 1, symbol(kRowsRead)};
  }

  // The band of a node of the epilogue.
  NodeId epilogue(NodeId id) {
    if (const auto found = bands_.find(id); found != bands_.end()) return found->second;
    Node node = chain_[id];
    node.type.shape = shapeOf(id, written_);
    if (id == stage_.anchor_) {
      node.operands[0] = bandOf(node.operands[0], Part::RowsRead);
      for (NodeId& operand : std::span(node.operands).subspan(1)) operand = whole(operand);
      if (!stage_.keepsRows_) {
        constexpr int kPaddingAbove = 4;
        node.attributes[kPaddingAbove] = stage_.padding_ + read_.first - written_.first * stage_.stride_;
      }
    } else if (node.family() == ir::Family::Elementwise || node.op == Op::Constant) {
      for (NodeId& operand : node.operands) operand = epilogue(operand);
    } else {
      return bands_[id] = bandOf(id, Part::RowsWritten);
    }
    return bands_[id] = out_.add(std::move(node));
  }

 private:
  struct Band {
    Size first;
    Size rows;
  };

  Shape shapeOf(NodeId id, const Band& band) const {
    Shape shape = chain_[id].type.shape;
    shape[0] = 1;
    shape[order_[1]] = band.rows;
    return shape;
  }

  // A band of a channels-last tensor is dense, and so is an input of its own. Any other is a slice.
  NodeId bandOf(NodeId id, Part part) {
    const Node& node = chain_[id];
    const Band& band = part == Part::RowsRead ? read_ : written_;
    const bool isEarlierResult = part == Part::RowsRead && ir::loop::anchorOf(chain_) != stage_.anchor_;
    if (!isEarlierResult && (node.op != Op::Input || chain_.portOf(node).order != order_)) {
      Shape starts{image_, 0, 0, 0};
      starts[order_[1]] = band.first;
      return sliceAt({&out_, whole(id)}, starts, shapeOf(id, band)).id;
    }
    stage_.arguments_.push_back({id, part});
    return out_.addInput({node.type.dtype, shapeOf(id, band)}, order_);
  }

  NodeId whole(NodeId id) {
    if (const auto found = wholes_.find(id); found != wholes_.end()) return found->second;
    Node node = chain_[id];
    if (node.op == Op::Input) {
      stage_.arguments_.push_back({id, Part::Whole});
      return wholes_[id] = out_.addInput(node.type, chain_.portOf(node));
    }
    for (NodeId& operand : node.operands) operand = whole(operand);
    return wholes_[id] = out_.add(std::move(node));
  }

  ChainStage& stage_;
  const Kernel& chain_;
  Kernel& out_;
  const Axes order_ = orderOfImages(chain_);
  Size image_;
  Band read_;
  Band written_;
  std::map<NodeId, NodeId> bands_;
  std::map<NodeId, NodeId> wholes_;
};

std::vector<ChainStage> ChainStage::of(const Kernel& chain) {
  std::vector<NodeId> anchors = ir::axesBetween(0, chain.size());
  std::erase_if(anchors, [&](NodeId id) { return !isAnchor(chain[id]); });
  const NodeId last = std::ranges::max(ir::mapped(chain.outputs(), &ir::Port::node));
  std::vector<ChainStage> stages;
  stages.reserve(anchors.size());
  for (size_t i = 0; i < anchors.size(); ++i)
    stages.push_back({chain, anchors[i], i + 1 < anchors.size() ? chain[anchors[i + 1]].operands[0] : last});
  return stages;
}

ChainStage::ChainStage(const Kernel& chain, NodeId anchor, NodeId result, std::optional<int64_t> rows)
    : chain_(&chain), anchor_(anchor), result_(result) {
  if (const Node& node = chain[anchor]; node.op != Op::ReduceSum && node.op != Op::Matmul) {
    const ir::Window window = windowOf(chain, node);
    stride_ = window.strides[0];
    reach_ = (window.extents[0] - 1) * window.dilations[0] + 1;
    padding_ = window.padding[0];
    keepsRows_ =
        stride_ == 1 && reach_ == 1 && padding_ == 0 && chain[node.operands[0]].type.shape[2] == node.type.shape[2];
  }
  kernel_.addOutput(Copier(*this, rows).epilogue(result), orderOfImages(chain));
  arguments_.push_back({result, Argument::Part::RowsWritten});
}

RowRange ChainStage::rowsRead(Builder& b, const RowRange& written) const {
  if (keepsRows_) return written;
  const Size& height = (*chain_)[(*chain_)[anchor_].operands[0]].type.shape[2];
  const Size begin = b.name(min(max(written.begin * stride_ - padding_, 0), height - 1));
  return {begin, b.name(max(min((written.end - 1) * stride_ - padding_ + reach_, height), begin + 1))};
}

Shape ChainStage::symbolsFor(const Size& image, const RowRange& read, const RowRange& written) const {
  Shape symbols = ir::mapped(ir::axesBetween(0, symbolCount(*chain_)), Size::symbol);
  symbols.insert(symbols.end(),
                 {image + 1, read.begin + 1, read.end - read.begin, written.begin + 1, written.end - written.begin});
  return symbols;
}

}  // namespace sol::cpu
