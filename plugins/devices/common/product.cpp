#include "plugins/devices/common/product.h"

#include <algorithm>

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

// What it has been widened from, if anything.
DType sourceOf(const Kernel& kernel, NodeId id) {
  while (kernel[id].family() == ir::Family::View || kernel[id].op == Op::Gather) id = kernel[id].operands.front();
  return kernel[kernel[id].op == Op::Cast ? kernel[id].operands.front() : id].type.dtype;
}

std::optional<DType> fragmentsFor(const Kernel& kernel, const Node& node, const Machine& machine) {
  const Limits& limits = machine.limits;
  if (limits.matrixRows == 0 || node.type.dtype != DType::F32) return std::nullopt;
  const DType source = sourceOf(kernel, node.operands[0]);
  const bool offered = source == DType::F16 || (source == DType::BF16 && limits.matrixBFloat != 0);
  if (offered && source == sourceOf(kernel, node.operands[1])) return source;
  const bool matmul = node.op == Op::Matmul;
  if (limits.matrixSingleDepth != 0 && (limits.matrixRounds == 0 || machine.allows(matmul ? kGemmTf32 : kConvTf32)))
    return DType::F32;
  if (matmul && machine.allows(kGemmFloat16)) return DType::F16;
  if (matmul && machine.allows(kGemmBFloat) && limits.matrixBFloat != 0) return DType::BF16;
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

Product ofMatmul(const Kernel& kernel, const Node& node) {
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
  const Product result{node.type.dtype,
                       product(leading),
                       {kernel[left].type.shape.back()},
                       {product(rows), innermost(kernel, left) == node.type.rank() - 1, readLeft, locateLeft},
                       {shape.back(), innermost(kernel, right) == std::ssize(leading), readRight, locateRight},
                       writer(kernel, [=](const Size& batch, const Size& row, const Size& column) {
                         return joined(rowAt(batch, row), {column});
                       })};
  const int inner = innermost(shape, kernel.outputs().front().order);
  return inner >= std::ssize(leading) && inner < node.type.rank() - 1 ? result.transposed() : result;
}

// An implicit product of pixels and features. The sum runs over the channels last if they lie innermost.
Product ofConvolution(const Kernel& kernel, const Node& node) {
  const Shape& shape = node.type.shape;
  const Shape& weights = kernel[node.operands[1]].type.shape;
  const Size& groups = node.attributes.back();
  const Size features = shape[1] / groups;
  const Shape pixels = joined({shape[0]}, from(shape, 2));
  const bool channelsLast = innermost(kernel, node.operands[0]) == 1;
  const auto channelOf = [=](const Shape& step) { return channelsLast ? step.back() : step.front(); };
  const auto tapOf = [=](const Shape& step) { return channelsLast ? without(step, 1) : from(step, 1); };
  const auto pixelAt = [=](const Size& pixel, const Size& channel) {
    Shape at = unflatten(pixel, pixels);
    at.insert(at.begin() + 1, channel);
    return at;
  };
  const auto readPicture = [=, &kernel, &node](Builder& b, const Size& group, const Size& pixel, const Shape& step,
                                               const Lanes& lanes) {
    return readWindow(b, kernel, node, pixelAt(pixel, group * weights[1] + channelOf(step)), tapOf(step), lanes);
  };
  const auto readWeight = [=, &kernel, &node](Builder& b, const Size& group, const Size& feature, const Shape& step,
                                              const Lanes& lanes) {
    const Shape at = joined({group * features + feature, channelOf(step)}, tapOf(step));
    return elementOf(b, kernel, node.operands[1], at, lanes);
  };
  const Product result{node.type.dtype,
                       groups,
                       channelsLast ? joined(from(weights, 2), {weights[1]}) : from(weights, 1),
                       {product(pixels), channelsLast, readPicture},
                       {features, innermost(kernel, node.operands[1]) != 0, readWeight},
                       writer(kernel, [=](const Size& group, const Size& pixel, const Size& feature) {
                         return pixelAt(pixel, group * features + feature);
                       })};
  const ir::Port& output = kernel.outputs().front();
  return output.image > 0 || innermost(shape, output.order) == 1 ? result : result.transposed();
}

// Filters by channels and taps, summed over pixels.
Product ofWeightGradient(const Kernel& kernel, const Node& node) {
  const Shape& cotangent = kernel[node.operands[1]].type.shape;
  const Shape filter = from(node.type.shape, 1);
  const Size& groups = node.attributes.back();
  const Size& parts = node.attributes.end()[-2];
  const Size features = cotangent[1] / groups;
  // A batch is a group of one part.
  const auto positionOf = [=](const Size& batch, const Size& channel, const Shape& step) {
    return joined({parts == 1 ? step[0] : batch / groups, channel}, from(step, 1));
  };
  const auto readCotangent = [=, &kernel, &node](Builder& b, const Size& batch, const Size& feature, const Shape& step,
                                                 const Lanes& lanes) {
    return elementOf(b, kernel, node.operands[1], positionOf(batch, batch % groups * features + feature, step), lanes);
  };
  const auto readPicture = [=, &kernel, &node](Builder& b, const Size& batch, const Size& column, const Shape& step,
                                               const Lanes& lanes) {
    const Shape at = unflatten(column, filter);
    // Of coordinates that are not plain indices, nothing can be proved.
    Shape tap = from(at, 1);
    for (size_t i = 0; i < tap.size(); ++i) tap[i] = b.name(tap[i], filter[i + 1]);
    return readWindow(b, kernel, node, positionOf(batch, batch % groups * filter[0] + at[0], step), tap, lanes);
  };
  return {node.type.dtype,
          parts * groups,
          joined({parts == 1 ? cotangent[0] : 1}, from(cotangent, 2)),
          {features, innermost(kernel, node.operands[1]) != 1, readCotangent},
          {product(filter), innermost(kernel, node.operands[0]) != 1, readPicture},
          writer(kernel, [=](const Size& batch, const Size& feature, const Size& column) {
            return joined({batch * features + feature}, unflatten(column, filter));
          })};
}

}  // namespace

Product Product::transposed() const {
  Product other = *this;
  std::swap(other.rows, other.columns);
  other.write = [write = write](Builder& b, std::vector<Cell> cells) {
    for (Cell& cell : cells) std::swap(cell.at[1], cell.at[2]);
    write(b, std::move(cells));
  };
  return other;
}

bool Product::hasColumnVectors(int width) const {
  Builder trial(INT16_MAX, dtype, {DType::I32, width});
  const auto any = [&](const Size& extent) { return trial.name(trial.variable(trial.lower(0)), extent); };
  Shape step;
  for (const Size& extent : depths) step.push_back(any(extent));
  const Size batch = any(batches);
  for (const Size& column : runOf(trial, any(columns.extent), width, columns.extent).positions)
    columns.read(trial, batch, column, step, {});
  const auto instructions = trial.finish().instructions;
  return std::ranges::count(instructions, Code::Load, &ir::loop::Instruction::code) == 1;
}

Product productOf(const Kernel& kernel, const Machine& machine) {
  const Node& node = kernel[ir::loop::anchorOf(kernel).value_or(0)];
  Product product = (node.op == Op::Matmul ? ofMatmul
                     : node.op == Op::Conv ? ofConvolution
                                           : ofWeightGradient)(kernel, node);
  product.fragments = fragmentsFor(kernel, node, machine);
  product.writesImage = kernel.outputs().front().image > 0;
  return product;
}

void lowerProduct(Lowering& out, const Product& product) {
  const Schedule& s = out.schedule;
  if (s.library != 0) return lowerForLibrary(out, product);
  const auto tiled = [&] {
    const auto lower = s.matrix != 0 ? lowerFragments : s.pack != 0 ? lowerPacked : lowerTiles;
    if (product.writesImage) return lower(out, product);
    const int rows = s.down * s.rows * (s.matrix != 0 ? std::max(out.limits.matrixRows, 1) : 1);
    const int columns = s.across * s.vectors * (s.matrix != 0 ? std::max(out.limits.matrixColumns, 1) : s.width);
    inPieces(out, product, Tile::count(product, rows, columns),
             s.buffers == 0 ? 1 : 2 + (rows + columns) / (s.down * s.across), lower);
  };
  const auto streamed = [&](const Product& thin) {
    inPieces(out, thin, ceilDiv(thin.batches * thin.columns.extent * s.team, 128), 1, lowerFewRows);
  };
  if (product.writesImage) return tiled();
  out.either(
      product.rows.extent, kFewRows, [&] { streamed(product); },
      [&] { out.either(product.columns.extent, kFewRows, [&] { streamed(product.transposed()); }, tiled); });
}

Size Tile::count(const Product& product, int rows, int columns) {
  return product.pieces * product.batches * ceilDiv(product.rows.extent, rows) *
         ceilDiv(product.columns.extent, columns);
}

Tile::Tile(Workgroup& group, const Product& product, int rows, int columns)
    : Tile(group.b, product, rows, columns,
           place(group.b, group.number,
                 {product.pieces * product.batches, ceilDiv(product.rows.extent, rows),
                  ceilDiv(product.columns.extent, columns)})) {}

}  // namespace sol::gpu
