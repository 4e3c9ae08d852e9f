// GroupQueryAttention: a decoder's attention with its rotary embedding and the update of its KV cache.
//
// Each sample has a length of its own, and its new tokens end at that length. Only a first prompt may be shorter than
// the input, and is then padded on the right. The present is as long as the past or as total_sequence_length, whichever
// is more. So one rule covers a cache that grows, and a buffer of fixed size that past and present share.
#include <cmath>

#include "ir/library/layers.h"
#include "plugins/frameworks/onnx/contrib/attention.h"

namespace sol::onnx {
namespace {

enum Input : uint8_t {
  kQuery,
  kKey,
  kValue,
  kPastKey,
  kPastValue,
  kLastPositions,  // seqlens_k: each sample's length, less 1.
  kTotalLength,
  kCosines,
  kSines,
  kPositionIds,
  kBias,
  kSinks,
  kKeyScale,
  kValueScale,
  kQueryNorm,
  kKeyNorm,
  kQueryLengths,
};

// Where a call's tokens lie in the present. The tensors are i64[batch, 1, 1, 1].
struct Span {
  Value first;  // The position of the first query.
  Value end;    // The sample's length.
  Size total;
  Size capacity;
};

void requireSupported(Call& c) {
  require(!c.given(kKeyScale) && !c.given(kValueScale), "a quantized KV cache is not supported");
  for (const char* name : {"k_quant_type", "v_quant_type"}) c.choice(name, "NONE");
  c.ignore({"kv_cache_bit_width", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"});
  require(!c.given(kQueryLengths), "query_seqlens is not supported");
  require(!c.flag("sliding_window_cache"), "sliding_window_cache is not supported");
  require(c.integer("qk_output", 0) == 0, "qk_output is not supported");
  require(c.raw(kQuery).rank() == 3, "its query needs three dimensions");
  require(!c.given(kPastKey) || (c.raw(kPastKey).rank() == 4 && c.raw(kPastValue).rank() == 4),
          "its past needs four dimensions");
}

Heads headsOf(Call& c) {
  const int64_t queries = c.integer("num_heads", 0);
  const int64_t keys = c.integer("kv_num_heads", 0);
  require(queries > 0 && keys > 0 && queries % keys == 0, "its num_heads must be a multiple of its kv_num_heads");
  if (c.given(kKey)) return {inHeads(c, c[kQuery], queries), inHeads(c, c[kKey], keys), inHeads(c, c[kValue], keys)};
  const std::vector<Value> parts = pieces(c, inHeads(c, c[kQuery], queries + 2 * keys), 1, {queries, keys, keys});
  return {parts[0], parts[1], parts[2]};
}

// RMSNorm of each head, if the operand with its weights is given.
Value normalizedHeads(Call& c, Value x, Input weights, const char* epsilon) {
  if (!c.given(weights)) return x;
  const double value = c.real(epsilon, c.real("qk_norm_epsilon", 1e-6));
  return applied("RMSNormalization", c, {x, c[weights]}, {{"epsilon", std::vector{value}}});
}

Span spanOf(Call& c, const Heads& heads) {
  const Shape& shape = heads.query.shape();
  const Size total = c.sizeIn(kTotalLength);
  const Size past = c.given(kPastKey) ? c.raw(kPastKey).shape()[2] : 0;
  require(!c.sizes.less(total, shape[2]), "its total_sequence_length is less than the length of its input");
  const Size capacity = c.sizes.less(past, total) ? total : past;
  const Value end = c.sizes.view(cast(c[kLastPositions], DType::I64), {shape[0], 1, 1, 1}) + 1;
  const Value first = larger(end - extent(c.graph, shape[2]), 0);
  c.check(lessEqual(0, end) & lessEqual(end, extent(c.graph, capacity)) & lessEqual(first, extent(c.graph, past)));
  return {first, end, total, capacity};
}

void rotate(Call& c, Heads& heads, const Span& span) {
  const bool interleaved = c.flag("rotary_interleaved");
  if (!c.flag("do_rotary")) return;
  require(c.raw(kCosines).rank() == 2, "its cos_cache needs two dimensions");
  const Shape shape = heads.query.shape();
  const Value steps = ramp(c.graph, shape[2], 1, 2);
  Value positions = reshape(span.first, {shape[0], 1}) + steps;
  if (c.given(kPositionIds)) {
    // A first prompt counts on from the very first position that is given.
    const Value given = c.sizes.expand(c[kPositionIds], positions.shape());
    const Value isPrompt = equal(extent(c.graph, shape[2]), extent(c.graph, span.total));
    positions = select(isPrompt, sliceAt(given, {0, 0}, {1, 1}) + steps, given);
  }
  const auto wave = [&](Input table) { return taken(c, c[table], 0, positions, 0, false); };
  heads.query = rotated(c, heads.query, wave(kCosines), wave(kSines), interleaved);
  if (heads.key.shape()[2] != 0) heads.key = rotated(c, heads.key, wave(kCosines), wave(kSines), interleaved);
}

// The past up to each sample's first new token, then the new tokens, and then zeros. A layer without new tokens reads
// the cache of another layer, which already has them.
Value present(Call& c, Input past, Value added, const Span& span) {
  const Value zero = number(added, 0);
  if (!c.given(past) || c.raw(past).shape()[2] == 0) return padAxis(added, 2, 0, span.capacity, zero);
  for (const int axis : {0, 1, 3}) c.sizes.requireEqual(c.raw(past).shape()[axis], added.shape()[axis]);
  const bool addsNone = added.shape()[2] == 0;
  const Value isKept = less(ramp(c.graph, span.capacity, 2, 4), addsNone ? span.end : span.first);
  const Value kept = select(isKept, padAxis(c[past], 2, 0, span.capacity, zero), zero);
  if (addsNone) return kept;
  return scatter(Op::ScatterSet, kept, added, coordinatesAlong(iota(c.graph, added.shape(), 2) + span.first, 2));
}

// As [batch, head or 1, query, key].
Value biasOf(Call& c, Value query, const Span& span) {
  const bool isCausal = c.flag("causal", true);
  const Value next = span.first + ramp(c.graph, query.shape()[2], 2, 4) + 1;
  const Value key = ramp(c.graph, span.capacity, 3, 4);
  Value isVisible = less(key, isCausal ? smaller(next, span.end) : span.end);
  if (const int64_t window = c.integer("local_window_size", -1); window >= 0) {
    require(isCausal && window > 0, "its local window must be causal, and not empty");
    isVisible = isVisible & lessEqual(next - extent(c.graph, window), key);
  }
  Value bias = number(query, 0);
  if (c.given(kBias)) {
    require(c.raw(kBias).rank() == 4, "its attention_bias needs four dimensions");
    const Size length = c.raw(kBias).shape()[3];
    require(!c.sizes.less(length, span.total), "its attention_bias is shorter than its total_sequence_length");
    bias = c.sizes.less(length, span.capacity) ? padAxis(c[kBias], 3, 0, span.capacity, bias)
                                               : slice(c[kBias], 3, 0, span.capacity);
  }
  return c.sizes.elementwise(Op::Select, {isVisible, bias, number(query, -HUGE_VAL)});
}

// An attention sink adds a term to the softmax's sum. That is one more key and value of zeros, with the sink as its
// bias. A smooth softmax has a sink of 0.
void addSink(Call& c, Heads& heads, Value& bias) {
  if (c.integer("smooth_softmax", 0) != 1 && !c.given(kSinks)) return;
  const Size keys = heads.key.shape()[2];
  const Value zero = number(bias, 0);
  for (Value* x : {&heads.key, &heads.value}) *x = padAxis(*x, 2, 0, keys + 1, zero);
  bias = padAxis(bias, 3, 0, keys + 1, zero);
  if (!c.given(kSinks)) return;
  const Value isSink = equal(ramp(c.graph, keys + 1, 3, 4), extent(c.graph, keys));
  bias = c.sizes.elementwise(Op::Select, {isSink, along(c[kSinks], 1, 4), bias});
}

// The query heads that share a head of keys get a dimension of their own, so that the cache is not copied for each.
Value attendInGroups(Call& c, const Heads& heads, Value bias) {
  const Shape shape = heads.query.shape();
  const Size groups = heads.key.shape()[1];
  const auto grouped = [&](Value x, const Size& rows, const Size& columns) {
    const Size own = x.shape()[1] == 1 ? 1 : groups;
    const Value split = c.sizes.view(x, {x.shape()[0], own, x.shape()[1] / own, x.shape()[2], x.shape()[3]});
    return c.sizes.expand(split, {shape[0], groups, shape[1] / groups, rows, columns});
  };
  const Size keys = heads.key.shape()[2];
  const Size width = heads.value.shape()[3];
  const Value query = grouped(heads.query, shape[2], shape[3]);
  const Value key = grouped(heads.key, keys, shape[3]);
  const Value value = grouped(heads.value, keys, width);
  const Value scale = scaleOf(c, query);
  bias = grouped(bias, shape[2], keys);
  const Shape result{shape[0], shape[1], shape[2], width};
  const double cap = c.real("softcap", 0);
  if (cap <= 0) return reshape(make(Op::Attention, {query, key, value, scale, bias}), result);
  const Value scores = tanh(matmul(c.sizes, query, swapLastAxes(key)) * scale / cap) * cap + bias;
  const Value seesNone = equal(reduce(Op::ReduceMax, scores, {4}), -HUGE_VAL);
  return reshape(matmul(c.sizes, select(seesNone, 0, softmax(scores, 4)), value), result);
}

Results groupQueryAttention(Call& c) {
  requireSupported(c);
  Heads heads = headsOf(c);
  heads.requireMatching(c);
  if (heads.key.shape()[2] != 0) c.sizes.requireEqual(heads.key.shape()[2], heads.query.shape()[2]);
  heads.query = normalizedHeads(c, heads.query, kQueryNorm, "q_norm_epsilon");
  heads.key = normalizedHeads(c, heads.key, kKeyNorm, "k_norm_epsilon");
  const Span span = spanOf(c, heads);
  rotate(c, heads, span);
  const Value keys = heads.key = present(c, kPastKey, heads.key, span);
  const Value values = heads.value = present(c, kPastValue, heads.value, span);
  Value bias = biasOf(c, heads.query, span);
  addSink(c, heads, bias);
  return {mergedHeads(attendInGroups(c, heads, bias)), keys, values};
}

}  // namespace

void addContribGroupQueryAttention(Operators& table) {
  defineContrib(table, "GroupQueryAttention", groupQueryAttention, {.needs = {kTotalLength}});
}

}  // namespace sol::onnx
