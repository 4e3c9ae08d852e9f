#include "plugins/devices/gpu/gemm/contraction.h"

namespace sol::gpu {
namespace {

Shape joined(Shape first, const Shape& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Shape from(const Shape& shape, size_t first) { return {shape.begin() + static_cast<int>(first), shape.end()}; }
Shape without(const Shape& shape, int last) { return {shape.begin(), shape.end() - last}; }

// -1 for a single element.
int innermost(const Shape& shape, const Axes& order) {
  const auto found = std::find_if(order.rbegin(), order.rend(), [&](int axis) { return shape[axis] != 1; });
  return found == order.rend() ? -1 : *found;
}

int innermost(const Kernel& kernel, NodeId node) {
  return innermost(kernel[node].type.shape, memoryOrder(kernel, node));
}

// An operand's dtype before it was cast, looking through views and gathers.
DType sourceOf(const Kernel& kernel, NodeId id) {
  while (kernel[id].family() == ir::Family::View || kernel[id].op == Op::Gather) id = kernel[id].operands.front();
  return kernel[kernel[id].op == Op::Cast ? kernel[id].operands.front() : id].type.dtype;
}

std::optional<DType> mmaTypeFor(const Kernel& kernel, const Node& node, const Machine& machine) {
  const Limits& limits = machine.limits;
  if (limits.mmaM == 0 || node.type.dtype != DType::F32) return std::nullopt;
  const DType source = sourceOf(kernel, node.operands[0]);
  const bool offered = source == DType::F16 || (source == DType::BF16 && limits.mmaBFloat != 0);
  if (offered && source == sourceOf(kernel, node.operands[1])) return source;
  const bool matmul = node.op == Op::Matmul;
  if (limits.mmaSingleK != 0 && (limits.mmaRounds == 0 || machine.allows(matmul ? kGemmTf32 : kConvTf32)))
    return DType::F32;
  if (matmul && machine.allows(kGemmFloat16)) return DType::F16;
  if (matmul && machine.allows(kGemmBFloat) && limits.mmaBFloat != 0) return DType::BF16;
  return std::nullopt;
}

// `locate` gives the output's coordinates for a batch, a row and a column.
auto writer(const Kernel& kernel, std::function<Shape(const Size&, const Size&, const Size&)> locate) {
  return [&kernel, locate = std::move(locate)](Builder& b, std::vector<Cell> cells) {
    for (Cell& cell : cells) cell.at = locate(cell.at[0], cell.at[1], cell.at[2]);
    writeCells(b, kernel, cells);
  };
}

Value readWindow(Builder& b, const Kernel& kernel, const Node& node, const Shape& position, const Shape& tap,
                 const Lanes& lanes) {
  const auto [source, live] = windowSource(b, kernel, node, position, tap, lanes);
  return live.fill(elementOf(b, kernel, node.operands[0], source, live), b.real(0));
}

Contraction ofMatmul(const ir::ContractionShape& whole) {
  const Kernel& kernel = whole.kernel();
  const Node& node = whole.node();
  const NodeId left = node.operands[0];
  const NodeId right = node.operands[1];
  const Shape& shape = node.type.shape;
  const Shape leading = without(kernel[right].type.shape, 2);
  const Shape rows = from(without(shape, 1), leading.size());
  const auto rowAt = [=](const Size& batch, const Size& row) {
    return joined(unflatten(batch, leading), unflatten(row, rows));
  };
  const auto readLeft = [=, &kernel](Builder& b, const Size& batch, const Size& row, const Shape& step,
                                     const Lanes& lanes) {
    return elementOf(b, kernel, left, joined(rowAt(batch, row), step), lanes);
  };
  const auto readRight = [=, &kernel](Builder& b, const Size& batch, const Size& column, const Shape& step,
                                      const Lanes& lanes) {
    return elementOf(b, kernel, right, joined(unflatten(batch, leading), {step[0], column}), lanes);
  };
  const auto locateLeft = [=, &kernel](const Size& batch, const Size& row, const Size& step) {
    return ir::loop::addressOf(kernel, left, joined(rowAt(batch, row), {step}));
  };
  const auto locateRight = [=, &kernel](const Size& batch, const Size& column, const Size& step) {
    return ir::loop::addressOf(kernel, right, joined(unflatten(batch, leading), {step, column}));
  };
  const Contraction result{node.type.dtype,
                           whole.batches(),
                           {kernel[left].type.shape.back()},
                           {whole.m(), innermost(kernel, left) == node.type.rank() - 1, readLeft, locateLeft},
                           {whole.n(), innermost(kernel, right) == std::ssize(leading), readRight, locateRight},
                           writer(kernel, [=](const Size& batch, const Size& row, const Size& column) {
                             return joined(rowAt(batch, row), {column});
                           })};
  const int inner = innermost(shape, kernel.outputs().front().order);
  return inner >= std::ssize(leading) && inner < node.type.rank() - 1 ? result.transposed() : result;
}

// An implicit GEMM of pixels by output channels. K runs over the input channels last if the input is channels-last.
Contraction ofConvolution(const ir::ContractionShape& whole) {
  const Kernel& kernel = whole.kernel();
  const Node& node = whole.node();
  const Shape& shape = node.type.shape;
  const Shape& weights = kernel[node.operands[1]].type.shape;
  const Size groups = whole.batches();
  const Size features = whole.n();
  const Shape pixels = joined({shape[0]}, from(shape, 2));
  const bool channelsLast = innermost(kernel, node.operands[0]) == 1;
  const auto channelOf = [=](const Shape& step) { return channelsLast ? step.back() : step.front(); };
  const auto tapOf = [=](const Shape& step) { return channelsLast ? without(step, 1) : from(step, 1); };
  const auto pixelAt = [=](const Size& pixel, const Size& channel) {
    Shape at = unflatten(pixel, pixels);
    at.insert(at.begin() + 1, channel);
    return at;
  };
  const auto readImage = [=, &kernel, &node](Builder& b, const Size& group, const Size& pixel, const Shape& step,
                                             const Lanes& lanes) {
    return readWindow(b, kernel, node, pixelAt(pixel, group * weights[1] + channelOf(step)), tapOf(step), lanes);
  };
  const auto readWeight = [=, &kernel, &node](Builder& b, const Size& group, const Size& feature, const Shape& step,
                                              const Lanes& lanes) {
    const Shape at = joined({group * features + feature, channelOf(step)}, tapOf(step));
    return elementOf(b, kernel, node.operands[1], at, lanes);
  };
  const Contraction result{node.type.dtype,
                           groups,
                           channelsLast ? joined(from(weights, 2), {weights[1]}) : from(weights, 1),
                           {whole.m(), channelsLast, readImage},
                           {features, innermost(kernel, node.operands[1]) != 0, readWeight},
                           writer(kernel, [=](const Size& group, const Size& pixel, const Size& feature) {
                             return pixelAt(pixel, group * features + feature);
                           })};
  const ir::Port& output = kernel.outputs().front();
  return output.texture > 0 || innermost(shape, output.order) == 1 ? result : result.transposed();
}

// The weights' gradient: the output channels by the elements of one filter, summed over the pixels.
Contraction ofWeightGradient(const ir::ContractionShape& whole) {
  const Kernel& kernel = whole.kernel();
  const Node& node = whole.node();
  const Shape& cotangent = kernel[node.operands[1]].type.shape;
  const Shape filter = from(node.type.shape, 1);
  const Size& groups = ir::ConvView{node}.groups();
  const Size& parts = ir::ConvView{node}.parts();
  const Size features = whole.n();
  // `batch` is part * groups + group.
  const auto positionOf = [=](const Size& batch, const Size& channel, const Shape& step) {
    return joined({parts == 1 ? step[0] : batch / groups, channel}, from(step, 1));
  };
  const auto readCotangent = [=, &kernel, &node](Builder& b, const Size& batch, const Size& feature, const Shape& step,
                                                 const Lanes& lanes) {
    return elementOf(b, kernel, node.operands[1], positionOf(batch, batch % groups * features + feature, step), lanes);
  };
  const auto readImage = [=, &kernel, &node](Builder& b, const Size& batch, const Size& column, const Shape& step,
                                             const Lanes& lanes) {
    const Shape at = unflatten(column, filter);
    // Of coordinates that are not plain indices, nothing can be proved.
    Shape tap = from(at, 1);
    for (size_t i = 0; i < tap.size(); ++i) tap[i] = b.name(tap[i], filter[i + 1]);
    return readWindow(b, kernel, node, positionOf(batch, batch % groups * filter[0] + at[0], step), tap, lanes);
  };
  return {node.type.dtype,
          whole.batches(),
          joined({parts == 1 ? cotangent[0] : 1}, from(cotangent, 2)),
          {features, innermost(kernel, node.operands[1]) != 1, readCotangent},
          {whole.m(), innermost(kernel, node.operands[0]) != 1, readImage},
          writer(kernel, [=](const Size& batch, const Size& feature, const Size& column) {
            return joined({batch * features + feature}, unflatten(column, filter));
          })};
}

// A workgroup's batch, and its tile's numbers along M and N. Neighbouring workgroups go down a band of rows before they
// go across, so that those which run together share their blocks of both operands in the L2 cache.
Shape tileAt(Workgroup& group, const Shape& tiles) {
  constexpr int64_t kBand = 8;
  Builder& b = group.b;
  if (group.limits.processor != 0 || provablyLess(tiles[2], kBand)) return place(b, group.number, tiles);
  const Shape own = place(b, group.number, {tiles[0], tiles[1] * tiles[2]});
  const Size band = b.name(own[1] / (tiles[2] * kBand));
  const Shape within =
      place(b, b.name(own[1] - band * kBand * tiles[2]), {tiles[2], b.name(min(tiles[1] - band * kBand, kBand))});
  return {own[0], b.name(band * kBand + within[1], tiles[1]), within[0]};
}

}  // namespace

Contraction Contraction::transposed() const {
  Contraction other = *this;
  std::swap(other.a, other.b);
  other.write = [write = write](Builder& b, std::vector<Cell> cells) {
    for (Cell& cell : cells) std::swap(cell.at[1], cell.at[2]);
    write(b, std::move(cells));
  };
  return other;
}

bool Contraction::hasColumnVectors(int width) const {
  Builder trial(INT16_MAX, dtype, {DType::I32, width});
  const auto any = [&](const Size& extent) { return trial.name(trial.variable(trial.lower(0)), extent); };
  Shape step;
  for (const Size& extent : axesOfK) step.push_back(any(extent));
  const Size batch = any(batches);
  for (const Size& column : runOf(trial, any(b.extent), width, b.extent).positions)
    b.read(trial, batch, column, step, {});
  const auto instructions = trial.finish().instructions;
  return std::ranges::count(instructions, Code::Load, &Instruction::code) == 1;
}

Contraction contractionOf(const Site& site) {
  const ir::ContractionShape whole(site.kernel, site.anchor);
  const Op op = site.node().op;
  Contraction contraction = op == Op::Matmul ? ofMatmul(whole)
                            : op == Op::Conv ? ofConvolution(whole)
                                             : ofWeightGradient(whole);
  contraction.mmaType = mmaTypeFor(site.kernel, site.node(), site.machine);
  contraction.writesTexture = site.kernel.outputs().front().texture > 0;
  return contraction;
}

Size Tile::count(const Contraction& contraction, int rows, int columns) {
  return contraction.splits * contraction.batches * ceilDiv(contraction.a.extent, rows) *
         ceilDiv(contraction.b.extent, columns);
}

Tile::Tile(Workgroup& group, const Contraction& contraction, int rows, int columns)
    : Tile(group.b, contraction, rows, columns,
           tileAt(group, {contraction.splits * contraction.batches, ceilDiv(contraction.a.extent, rows),
                          ceilDiv(contraction.b.extent, columns)})) {}

}  // namespace sol::gpu
