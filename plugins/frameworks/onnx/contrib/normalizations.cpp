// Normalizations with the sum before them fused in: a residual, a bias or BERT's embeddings.
#include "ir/library/integers.h"
#include "ir/library/layers.h"
#include "plugins/frameworks/onnx/contrib/contrib.h"

namespace sol::onnx {
namespace {

Value epsilonOf(Call& c, Value like) { return c.scalar("epsilon", 1e-12, like); }

Value layerNorm(Call& c, Value x, Value gamma) {
  return c.binary(Op::Mul, make(Op::Normalize, {x, epsilonOf(c, x)}, {x.rank() - 1}), gamma);
}

// The results are the output, the mean, the inverse deviation and the sum that was normalized.
Results skipLayerNorm(Call& c) {
  c.narrows = false;
  const DType dtype = c.raw(0).dtype();
  const Value sum = c.binary(Op::Add, plusOptional(c, c[0], 4), c[1]);
  const Value result = cast(plusOptional(c, layerNorm(c, sum, c[2]), 3), dtype);
  if (c.results == 1) return result;
  const ir::Moments moments = momentsOf(sum, {sum.rank() - 1});
  return {result, cast(moments.mean, DType::F32), cast(moments.inverseDeviation(epsilonOf(c, sum)), DType::F32),
          cast(sum, dtype)};
}

// As skipLayerNorm, for RMSNorm. Its mean is 0.
Results skipRmsNorm(Call& c) {
  c.narrows = false;
  const DType dtype = c.raw(0).dtype();
  const Value sum = c.binary(Op::Add, plusOptional(c, c[0], 3), c[1]);
  const Value root = sqrt(mean(sum * sum, {sum.rank() - 1}) + epsilonOf(c, sum));
  const Value inverse = cast(1 / root, DType::F32);
  return {cast(c.binary(Op::Mul, sum / root, c[2]), dtype), broadcast(number(inverse, 0), inverse.shape()), inverse,
          cast(sum, dtype)};
}

// The positions of the operands that EmbedLayerNormalization and its quantized form share.
enum Embedding : uint8_t { kIds, kSegmentIds, kWords, kPositions, kSegments, kGamma, kBeta, kMask };

// `decode` gets an operand's position and some of its elements, and makes floats of them. The results are the output,
// the number of ones in each row of the mask, and the sum that was normalized.
Results embed(Call& c, std::optional<Value> positionIds, const std::function<Value(size_t, Value)>& decode) {
  c.ignore({"mask_index_type"});
  require(c.raw(kIds).rank() == 2, "its input_ids need two dimensions");
  const Shape shape = c.raw(kIds).shape();
  const auto rows = [&](size_t table, Value ids) { return decode(table, taken(c, c.raw(table), 0, ids, 0, false)); };
  const Value positions = rows(kPositions, positionIds ? *positionIds : ramp(c.graph, shape[1]));
  Value sum = c.binary(Op::Add, rows(kWords, c.raw(kIds)), positions);
  if (c.given(kSegmentIds)) sum = c.binary(Op::Add, sum, rows(kSegments, c.raw(kSegmentIds)));
  const Value scaled = layerNorm(c, sum, decode(kGamma, c.raw(kGamma)));
  const Value lengths = c.given(kMask) ? take(reduce(Op::ReduceSum, cast(equal(c[kMask], 1), DType::I32), {1}), 1, 0)
                                       : broadcast(scalarOf(c.graph, DType::I32, 0), {shape[0]});
  return {c.binary(Op::Add, scaled, decode(kBeta, c.raw(kBeta))), lengths, sum};
}

Results embedFloats(Call& c) {
  const std::optional<Value> positionIds = c.given(8) ? std::optional(c.raw(8)) : std::nullopt;
  return embed(c, positionIds, [](size_t, Value x) { return cast(x, widened(x.dtype())); });
}

// The scales of the five quantized operands follow the mask, and then their zero points do.
Results embedCodes(Call& c) {
  constexpr size_t kToScale = 6;
  constexpr size_t kToZero = 11;
  return embed(c, std::nullopt, [&](size_t i, Value codes) {
    return ir::dequantize(codes, reshape(c[i + kToScale], {}), reshape(c.raw(i + kToZero), {}));
  });
}

// `x` is channels-last unless the attribute says otherwise.
Value groupNorm(Call& c, Value x) {
  const bool isChannelsLast = c.flag("channels_last", true);
  const int64_t activation = c.integer("activation", 0);
  require(activation == 0 || activation == 1, "its activation must be 0 for none, or 1 for SiLU");
  Value result =
      applied("GroupNormalization", c, {isChannelsLast ? toChannelsFirst(x) : x, c[1], c[2]},
              {{"num_groups", std::vector{c.integer("groups", 0)}}, {"epsilon", c.scalar("epsilon", 1e-5, x)}});
  if (activation == 1) result = make(Op::Silu, {result});
  return isChannelsLast ? toChannelsLast(result) : result;
}

// The skip may be [batch, channel], for all pixels.
Results skipGroupNorm(Call& c) {
  require(c.flag("channels_last", true) && c.raw(0).rank() == 4, "only channels-last images are supported");
  const Value skip = c.raw(3).rank() == 2 ? unsqueezed(c[3], {1, 2}) : c[3];
  const Value sum = c.binary(Op::Add, plusOptional(c, c[0], 4), skip);
  return {groupNorm(c, sum), sum};
}

}  // namespace

void addContribNormalizations(Operators& table) {
  defineContrib(table, "SkipLayerNormalization", skipLayerNorm);
  defineContrib(table, "SkipSimplifiedLayerNormalization", skipRmsNorm);
  defineContrib(table, "EmbedLayerNormalization", embedFloats);
  defineContrib(table, "QEmbedLayerNormalization", embedCodes);
  defineContrib(table, "GroupNorm", [](Call& c) { return groupNorm(c, c[0]); });
  defineContrib(table, "SkipGroupNorm", skipGroupNorm);
}

}  // namespace sol::onnx
