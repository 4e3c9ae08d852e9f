// Attention with its input projection, MultiHeadAttention without it, and RotaryEmbedding.
#include "plugins/frameworks/onnx/contrib/attention.h"

#include <cmath>
#include <limits>

#include "plugins/frameworks/onnx/operators/quantization.h"

namespace sol::onnx {
namespace {

constexpr double kLowest = std::numeric_limits<float>::lowest();
// The base of the wavelengths in Attention's own rotary embedding.
constexpr double kRotaryBase = 10000;

// What hides keys from queries, beside the attribute `unidirectional`.
struct Masks {
  std::optional<Value> padding;
  std::optional<Value> bias;
  Size past = 0;  // How many of the keys come before the first query.
};

std::optional<Value> optionalOperand(Call& c, size_t i) { return c.given(i) ? std::optional(c[i]) : std::nullopt; }

// A vector has each sample's end. One of twice that length then has their starts, for left padding. One of
// 3 * batch + 2 then has offsets for packed sequences, which say nothing new.
Value withinLengths(Call& c, Value lengths, const Size& batch, const Size& keys) {
  const Size count = lengths.shape()[0];
  const bool hasStarts = c.sizes.equal(count, batch * 2);
  if (!hasStarts && !c.sizes.equal(count, batch)) c.sizes.requireEqual(count, batch * 3 + 2);
  const auto part = [&](const Size& first) { return along(cast(slice(lengths, 0, first, batch), DType::I64), 0, 4); };
  const Value key = ramp(c.graph, keys, 3, 4);
  return hasStarts ? less(key, part(0)) & lessEqual(part(batch), key) : less(key, part(0));
}

// Which keys each query may see by the padding mask, to be broadcast to the shape of the scores.
Value unpadded(Call& c, Value mask, const Shape& scores, const Size& past) {
  switch (mask.rank()) {
    case 1: return withinLengths(c, mask, scores[0], scores[3]);
    case 2:
      if (mask.shape()[1] != 1 && c.sizes.equal(mask.shape()[1], scores[3])) return less(0, unsqueezed(mask, {1, 2}));
      c.sizes.requireEqual(mask.shape()[1], 1);  // A single column is a placeholder, which hides nothing.
      return scalarOf(c.graph, DType::Bool, 1);
    case 3: return less(0, withAxis(mask, 1));
    case 4:  // Megatron's, which is as large as the longest sequence.
      require(!c.sizes.less(min(mask.shape()[2], mask.shape()[3]), scores[3]), "its mask is too small");
      return less(0, slice(slice(mask, 2, past, scores[2]), 3, 0, scores[3]));
    default: fail(SOL_UNSUPPORTED, "its mask has {} dimensions, and needs 1 to 4", mask.rank());
  }
}

// The output as [batch, token, features], and the scores before the softmax if `keepsScores`.
//
// ONNX Runtime gives padding a finite score, and later keys the lowest float. So a query that has only padding before
// it still attends to something, and -inf stands in for the lowest float only where that changes nothing.
Results attend(Call& c, const Heads& heads, const Masks& masks, bool keepsScores = false) {
  const auto [query, key, value] = heads;
  heads.requireMatching(c);
  c.sizes.requireEqual(key.shape()[1], query.shape()[1]);
  const Shape scores{query.shape()[0], query.shape()[1], query.shape()[2], key.shape()[2]};
  const double filter = c.real("mask_filter_value", -10000);
  Value bias = number(query, 0);
  if (masks.padding) bias = select(unpadded(c, *masks.padding, scores, masks.past), bias, filter);
  ir::AttentionKind kind = ir::AttentionKind::Plain;
  if (c.flag("unidirectional")) {
    const bool mayTie = keepsScores || masks.bias || (masks.padding && filter < kLowest / 2);
    if (!mayTie && scores[2] == scores[3] && masks.past == 0) {
      kind = ir::AttentionKind::Causal;
    } else {
      const Value last = ramp(c.graph, scores[2], 2, 4) + extent(c.graph, masks.past);
      const Value isAlone = equal(extent(c.graph, scores[2]), 1);  // A single query sees all keys.
      const Value isVisible = lessEqual(ramp(c.graph, scores[3], 3, 4), last) | isAlone;
      bias = c.sizes.elementwise(Op::Select, {isVisible, bias, number(query, mayTie ? kLowest : -HUGE_VAL)});
    }
  }
  if (masks.bias) bias = masks.padding || c.flag("unidirectional") ? c.binary(Op::Add, bias, *masks.bias) : *masks.bias;
  bias = c.sizes.expand(bias, scores);
  const Value scale = scaleOf(c, query);
  Results results = mergedHeads(make(Op::Attention, {query, key, value, scale, bias}, attributesOf(kind)));
  if (keepsScores) results.push_back(matmul(c.sizes, query, transpose(key, 2, 3)) * scale + bias);
  return results;
}

// As in GPT-NeoX. The angles are computed, since this operator has no tables of them.
void rotateFrom(Call& c, Heads& heads, const Size& past) {
  const int64_t given = c.integer("rotary_embedding_dim", 0);
  if (!c.flag("do_rotary")) return;
  require(given >= 0, "its rotary_embedding_dim is negative");
  const Size half = (given == 0 ? heads.query.shape()[3] : given) / 2;
  const DType dtype = heads.query.dtype();
  const Value exponents = cast(ramp(c.graph, half), dtype) / c.count(half, dtype);
  const Value positions = cast(ramp(c.graph, heads.query.shape()[2], 1, 3) + extent(c.graph, past), dtype);
  const Value angles = positions / binary(Op::Pow, kRotaryBase, exponents);
  for (Value* x : {&heads.query, &heads.key}) *x = rotated(c, *x, cosine(angles), sine(angles), false);
}

// `projected` has each token's query, key and value side by side. The past and the present are
// [2, batch, head, token, width], with the keys first.
Results selfAttention(Call& c, Value projected, Masks masks, size_t past) {
  require(!c.flag("past_present_share_buffer"), "past_present_share_buffer is not supported");
  require(projected.rank() == 3, "its input needs three dimensions");
  const Size third = projected.shape()[2] / 3;
  const Shape widths = c.has("qkv_hidden_sizes") ? c.perDimension("qkv_hidden_sizes", 3, 0) : Shape(3, third);
  const std::vector<Value> parts = pieces(c, projected, 2, widths);
  const int64_t count = c.integer("num_heads", 0);
  Heads heads{inHeads(c, parts[0], count), inHeads(c, parts[1], count), inHeads(c, parts[2], count)};
  if (c.given(past)) {
    require(c.raw(past).rank() == 5, "its past needs five dimensions");
    c.sizes.requireEqual(c.raw(past).shape()[0], 2);
    masks.past = c.raw(past).shape()[3];
  }
  rotateFrom(c, heads, masks.past);
  if (widths[1] != widths[2] && !c.given(past)) return attend(c, heads, masks);
  Value present = joined(c, {withAxis(heads.key, 0), withAxis(heads.value, 0)}, 0);
  if (c.given(past)) {  // Attention reads the present, so the cache is copied once.
    present = joined(c, {c[past], present}, 3);
    heads.key = take(present, 0, 0);
    heads.value = take(present, 0, 1);
  }
  Results results = attend(c, heads, masks);
  results.push_back(present);
  return results;
}

Results attention(Call& c) {
  const Value projected = plusOptional(c, matmul(c.sizes, c[0], c[1]), 2);
  return selfAttention(c, projected, {optionalOperand(c, 3), optionalOperand(c, 5)}, 4);
}

// Only the projection is quantized.
Results quantizedAttention(Call& c) {
  const Value sums = integerProduct(c, centred(c, 0, 6, -2), centred(c, 1, 7, -1));
  const Value scale = reshape(c[3], {}) * perPlace(c[4], sums, -1);
  const Value projected = c.binary(Op::Add, c.binary(Op::Mul, cast(sums, DType::F32), scale), c[2]);
  return selfAttention(c, projected, {optionalOperand(c, 5)}, 8);
}

// MultiHeadAttention's query, key and value with their biases, from any of the forms in which it takes them.
Heads headsOf(Call& c) {
  const int64_t count = c.integer("num_heads", 0);
  // From [batch, token, head, 2 or 3, width].
  const auto unpacked = [&](size_t operand, int parts, int part) {
    require(c.raw(operand).rank() == 5, "its packed input needs five dimensions");
    c.sizes.requireEqual(c.raw(operand).shape()[3], parts);
    return transpose(take(c[operand], 3, part), 1, 2);
  };
  const auto separate = [&](size_t operand) { return inHeads(c, c[operand], count); };
  Heads heads = !c.given(1)   ? Heads{unpacked(0, 3, 0), unpacked(0, 3, 1), unpacked(0, 3, 2)}
                : !c.given(2) ? Heads{separate(0), unpacked(1, 2, 0), unpacked(1, 2, 1)}
                              : Heads{separate(0), separate(1), separate(2)};
  c.sizes.requireEqual(heads.query.shape()[1], count);
  if (!c.given(3)) return heads;
  const auto features = [&](Value x) { return x.shape()[3] * count; };
  const std::vector<Value> biases =
      pieces(c, c[3], 0, {features(heads.query), features(heads.key), features(heads.value)});
  const auto biased = [&](Value x, Value bias) {
    return c.binary(Op::Add, x, reshape(bias, {count, 1, x.shape()[3]}));
  };
  heads.query = biased(heads.query, biases[0]);
  // Keys and values that come in heads are a cache for cross attention, and have had their biases.
  if (c.given(1) && c.raw(1).rank() == 4) return heads;
  return {heads.query, biased(heads.key, biases[1]), biased(heads.value, biases[2])};
}

Results multiHeadAttention(Call& c) {
  require(!c.given(8) && !c.given(9), "past_sequence_length and cache_indirection are not supported");
  Heads heads = headsOf(c);
  Masks masks{optionalOperand(c, 4), optionalOperand(c, 5)};
  if (c.given(6) || c.given(7)) {
    require(c.raw(6).rank() == 4 && c.raw(7).rank() == 4, "its past needs four dimensions");
    require(c.results >= 3, "with a past and no present, ONNX Runtime's kernel and its schema disagree");
    masks.past = c.raw(6).shape()[2];
    heads.key = joined(c, {c[6], heads.key}, 2);
    heads.value = joined(c, {c[7], heads.value}, 2);
  }
  Results results = attend(c, heads, masks, c.results > 3);
  results.insert(results.begin() + 1, {heads.key, heads.value});
  return results;
}

// The positions are [batch, token], or else a single number, which is the first token's.
Value rotaryEmbedding(Call& c) {
  c.ignore({"is_packed_batching"});
  require(c.real("scale", 1) == 1, "a scale other than 1 is not supported");
  require(c.raw(0).rank() >= 3 && c.raw(2).rank() == 2, "its input or its tables have the wrong number of dimensions");
  const int64_t width = c.integer("rotary_embedding_dim", 0);
  const Size pairs = c.raw(2).shape()[1];
  require(width == 0 || c.sizes.equal(pairs, width / 2), "its tables must be half as wide as its rotary_embedding_dim");
  int64_t count = c.integer("num_heads", 0);
  if (width == 0 && c.raw(0).rank() == 3) count = c.sizes.fix(c.raw(0).shape()[2] / (pairs * 2));
  const Value x = inHeads(c, c[0], count);
  const Value positions = c.raw(1).rank() == 2 ? c[1] : c.sizes.view(c[1], {}) + ramp(c.graph, x.shape()[2], 1, 2);
  const auto wave = [&](size_t i) { return taken(c, c[i], 0, positions, 0, false); };
  const Value result = rotated(c, x, wave(2), wave(3), c.flag("interleaved"));
  return c.raw(0).rank() == 3 ? mergedHeads(result) : result;
}

}  // namespace

void addContribAttention(Operators& table) {
  defineContrib(table, "Attention", attention);
  defineContrib(table, "QAttention", quantizedAttention);
  defineContrib(table, "MultiHeadAttention", multiHeadAttention);
  defineContrib(table, "RotaryEmbedding", rotaryEmbedding);
}

}  // namespace sol::onnx
