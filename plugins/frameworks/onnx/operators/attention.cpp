#include "plugins/frameworks/onnx/operators/attention.h"

#include <cmath>

#include "ir/library/control.h"

namespace sol::onnx {
namespace {

// Repeats each head for several consecutive query heads, as in grouped-query attention.
Value repeatedHeads(Call& c, Value x, const Size& heads) {
  if (c.sizes.equal(x.shape()[1], heads)) return x;
  Shape shape = x.shape();
  shape.insert(shape.begin() + 2, heads / shape[1]);
  const Value repeated = broadcast(withAxis(x, 2), shape);
  *shape.erase(shape.begin() + 1) = heads;
  return c.sizes.view(repeated, shape);
}

Value biasOf(Call& c, Value like, const Size& queries, const Size& keys) {
  Value bias = number(like, 0);
  if (c.given(3)) {
    bias = c[3].dtype() == DType::Bool ? select(c[3], bias, -HUGE_VAL) : cast(c[3], like.dtype());
    if (c.sizes.less(bias.shape().back(), keys))
      bias = padAxis(bias, bias.rank() - 1, 0, keys, number(like, -HUGE_VAL));
  }
  const auto allow = [&](Value allowed) {
    bias = c.sizes.elementwise(Op::Select, {allowed, bias, number(like, -HUGE_VAL)});
  };
  const Value key = ramp(c.graph, keys, 3, 4);
  Value first = extent(c.graph, c.given(4) ? c[4].shape()[2] : 0);
  if (c.given(6)) {
    allow(less(key, along(c[6], 0, 4)));
    first = along(c[6], 0, 4) - extent(c.graph, queries);
  }
  const Value back = ramp(c.graph, queries, 2, 4) + first - key;
  if (c.flag("is_causal")) allow(lessEqual(0, back));
  if (const int64_t most = c.integer("left_window_size", -1); most >= 0) allow(lessEqual(back, extent(c.graph, most)));
  if (const int64_t most = c.integer("right_window_size", -1); most >= 0)
    allow(lessEqual(-back, extent(c.graph, most)));
  return bias;
}

Results attention(Call& c) {
  c.ignore({"softmax_precision"});
  const Value query = inHeads(c, c[0], c.integer("q_num_heads", 0));
  const auto present = [&](size_t own, size_t past) {
    const Value x = inHeads(c, c[own], c.integer("kv_num_heads", 0));
    return c.given(past) ? joined(c, {c[past], x}, 2) : x;
  };
  const Shape& shape = query.shape();
  std::vector operands{query, repeatedHeads(c, present(1, 4), shape[1]), repeatedHeads(c, present(2, 5), shape[1])};
  const Size keys = operands[1].shape()[2];
  for (const size_t i : {1, 2}) c.sizes.requireEqual(operands[i].shape()[0], shape[0]);
  c.sizes.requireEqual(operands[1].shape()[3], shape[3]);
  c.sizes.requireEqual(operands[2].shape()[2], keys);
  const Value scale = c.has("scale") ? c.scalar("scale", 1, query) : 1 / sqrt(c.count(shape[3], query.dtype()));
  const Value bias = c.sizes.expand(biasOf(c, query, shape[2], keys), {shape[0], shape[1], shape[2], keys});

  const double cap = c.real("softcap", 0);
  const Value scores = matmul(c.sizes, query, transpose(operands[1], 2, 3)) * scale;
  const Value capped = cap > 0 ? tanh(scores / cap) * cap : scores;
  const Value hidden = equal(reduce(Op::ReduceMax, capped + bias, {3}), -HUGE_VAL);
  const std::array stages{scores, capped, capped + bias, select(hidden, 0, make(Op::Softmax, {capped + bias}, {3}))};
  operands.insert(operands.end(), {scale, bias});
  const Value mixed = cap > 0 ? matmul(c.sizes, stages[3], operands[2]) : make(Op::Attention, operands);
  return {c[0].rank() == 3 ? mergedHeads(mixed) : mixed, present(1, 4), present(2, 5),
          stages.at(c.integer("qk_matmul_output_mode", 0))};
}

Value rotary(Call& c) {
  const Value x = inHeads(c, c[0], c.integer("num_heads", 0));
  const int64_t given = c.integer("rotary_embedding_dim", 0);
  const Size width = given == 0 ? x.shape()[3] : given;
  const auto wave = [&](size_t i) {
    return slice(c.given(3) ? taken(c, c[i], 0, c[3], 0, false) : c[i], 2, 0, width / 2);
  };
  const Value result = rotated(c, x, wave(1), wave(2), c.flag("interleaved"));
  return c[0].rank() == 3 ? mergedHeads(result) : result;
}

// The state is [batch, head, key width, value width]. A row holds a token's key, decay, value and beta.
Results linearAttention(Call& c) {
  c.narrows = false;
  c.ignore({"chunk_size"});
  const int64_t keyHeads = c.integer("kv_num_heads", 0);
  const int64_t heads = c.integer("v_num_heads", 0) > 0 ? c.integer("v_num_heads", 0) : keyHeads;
  const bool corrects = c.choice("update_rule", "gated_delta delta gated linear").ends_with("delta");
  const auto read = [&](size_t i, int64_t own) { return inHeads(c, cast(c[i], DType::F32), own); };
  const Value key = repeatedHeads(c, read(1, keyHeads), heads);
  const Value value = read(2, heads);
  const Size depth = key.shape()[3];
  const Size width = value.shape()[3];
  const Value decay = c.given(4) ? exp(read(4, heads)) : number(key, 1);
  const Value beta = corrects ? read(5, c.sizes.fix(c[5].shape().back())) : number(key, 1);
  Shape thin = key.shape();
  thin[3] = 1;
  const Value rows = joined(c, {key, c.sizes.expand(decay, key.shape()), value, c.sizes.expand(beta, thin)}, 3);
  const Shape shape{thin[0], heads, depth, width};
  const Value first = c.sizes.expand(c.given(3) ? cast(c[3], DType::F32) : number(key, 0), shape);
  const auto step = [&](ir::Region&, const ir::Values& states, const ir::Values& own) {
    const Value row = own[0];
    const Value k = withAxis(slice(row, 2, 0, depth), 3);
    Value v = withAxis(slice(row, 2, depth * 2, width), 2);
    const Value state = states[0] * withAxis(slice(row, 2, depth, depth), 3);
    if (corrects) v = withAxis(slice(row, 2, depth * 2 + width, 1), 2) * (v - reduce(Op::ReduceSum, state * k, {2}));
    return ir::Values(2, state + k * v);
  };
  const ir::Values results = ir::scan({first}, {permute(rows, {2, 0, 1, 3})}, false, step);
  const Value states = results[1];
  const Value given = read(0, c.integer("q_num_heads", 0));
  const Value query = repeatedHeads(c, given, max(given.shape()[1], heads));
  const Value seen = repeatedHeads(c, permute(states, {1, 2, 0, 3, 4}), query.shape()[1]);
  const Value mixed = take(reduce(Op::ReduceSum, c.binary(Op::Mul, withAxis(query, 4), seen), {3}), 3, 0);
  const double scale = c.real("scale", 0);
  const DType kept = c.raw(c.given(3) ? 3 : 0).dtype();
  return {cast(mergedHeads(scale == 0 ? mixed / sqrt(c.count(depth, DType::F32)) : mixed * scale), c.raw(0).dtype()),
          cast(results[0], kept), cast(transpose(states, 0, 1), kept)};
}

}  // namespace

Value inHeads(Call& c, Value x, int64_t heads) {
  if (x.rank() == 4) return x;
  require(x.rank() == 3 && heads > 0, "it needs four dimensions, or three and the number of heads");
  return transpose(c.sizes.view(x, {x.shape()[0], x.shape()[1], heads, x.shape()[2] / heads}), 1, 2);
}

Value mergedHeads(Value x) {
  return reshape(transpose(x, 1, 2), {x.shape()[0], x.shape()[2], x.shape()[1] * x.shape()[3]});
}

Value rotated(Call& c, Value x, Value cosines, Value sines, bool interleaved) {
  const Size half = cosines.shape().back();
  require(!c.sizes.less(x.shape()[3], half * 2), "it rotates more features than a head has");
  const Value a = slice(x, 3, 0, half, interleaved ? 2 : 1);
  const Value b = interleaved ? slice(x, 3, 1, half, 2) : slice(x, 3, half, half);
  const auto times = [&](Value part, Value wave) { return c.binary(Op::Mul, part, withAxis(wave, 1)); };
  const std::vector turned{times(a, cosines) - times(b, sines), times(a, sines) + times(b, cosines)};
  const Value rest = slice(x, 3, half * 2, x.shape()[3] - half * 2);
  return joined(c, {interleaved ? interleave(turned, 3) : concat(turned, 3), rest}, 3);
}

void addAttention(Operators& table) {
  table.define("Attention", attention);
  table.define("RotaryEmbedding", rotary);
  table.define("LinearAttention", linearAttention);
}

}  // namespace sol::onnx
