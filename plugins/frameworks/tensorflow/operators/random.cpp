// Stateless random numbers are exactly those that TensorFlow draws, so Keras's dropout matches too. They come from
// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
#include <numbers>

#include "ir/library/random.h"
#include "plugins/frameworks/tensorflow/table.h"

namespace sol::tensorflow {
namespace {

using Words = std::array<Value, 4>;

Value lowHalf(Value x) { return cast(x, DType::U32); }
Value highHalf(Value x) { return cast(binary(Op::ShiftRight, x, 32), DType::U32); }
Value wide(Value x) { return cast(x, DType::U64); }
Value paired(Value low, Value high) { return wide(low) | binary(Op::ShiftLeft, wide(high), 32); }

// The key and the two halves of the counter are u64.
Words philox(Value key, Value low, Value high) {
  Words x{lowHalf(low), highHalf(low), lowHalf(high), highHalf(high)};
  const auto mixed = [](Value a, Value b, Value c) { return binary(Op::Xor, binary(Op::Xor, a, b), c); };
  for (uint32_t round = 0; round < 10; ++round) {
    const Value first = wide(x[0]) * 0xD2511F53U;
    const Value second = wide(x[2]) * 0xCD9E8D57U;
    x = {mixed(highHalf(second), x[1], lowHalf(key) + round * 0x9E3779B9U), lowHalf(second),
         mixed(highHalf(first), x[3], highHalf(key) + round * 0xBB67AE85U), lowHalf(first)};
  }
  return x;
}

Results keyAndCounter(Call& c) {
  const Value seed = wide(cast(c[0], DType::I64));
  const Words x =
      philox(constant(c.graph, {DType::U64, {}}, {0x02461e293ec8f720}), slice(seed, 0, 0, 1), slice(seed, 0, 1, 1));
  return {paired(x[0], x[1]), padAxis(paired(x[2], x[3]), 0, 1, 2, number(seed, 0))};
}

// From 0 up to but not including 1, by as many of the lowest bits as the dtype's mantissa has.
Value fraction(Value word, DType dtype) {
  const int bits = dtype == DType::F32 ? 23 : dtype == DType::F16 ? 10 : 7;
  return cast(cast(binary(Op::And, word, (1 << bits) - 1), DType::I32), DType::F32) * (1.0 / (1 << bits));
}

// The Box-Muller transform.
std::pair<Value, Value> normals(Value first, Value second) {
  const Value radius = sqrt(log(larger(first, 1e-7)) * -2);
  const Value angle = second * (2 * std::numbers::pi);
  return {sine(angle) * radius, cosine(angle) * radius};
}

Value stateless(Call& c, bool normal) {
  const DType dtype = c.dtype("dtype", DType::F32);
  const int64_t algorithm = c.integerIn(3);
  require(widened(dtype) == DType::F32 && (algorithm == 1 || algorithm == 3),
          "it is supported only with Philox, up to float32");
  const Shape shape = usable(c, c.sizesIn(0));
  const Value start = take(c[2], 0, 0);
  const Value low = wide(ramp(c.graph, ceilDiv(product(shape), 4))) + start;
  Words x = philox(take(c[1], 0, 0), low, wide(less(low, start)) + take(c[2], 0, 1));
  for (Value& word : x) word = fraction(word, normal ? DType::F32 : dtype);
  for (size_t i = 0; i < x.size() && normal; i += 2) std::tie(x.at(i), x.at(i + 1)) = normals(x.at(i), x.at(i + 1));
  return cast(reshape(slice(ir::interleave({x.begin(), x.end()}, 0), 0, 0, product(shape)), shape), dtype);
}

// These numbers are SOL's own. The adapter draws their key from TensorFlow, and gives it as the second input.
Value stateful(Call& c, bool normal) {
  const Shape shape = usable(c, c.sizesIn(0));
  const DType dtype = c.dtype("dtype", DType::F32);
  const Value x = uniform(c[1], shape);
  const double steps = dtype == DType::F16 ? 0x1p10 : 0x1p7;
  return cast(normal ? normals(x, uniform(~c[1], shape)).first : isHalf(dtype) ? floor(x * steps) / steps : x, dtype);
}

}  // namespace

void addRandom(Operators& table) {
  table.define("StatelessRandomGetKeyCounter", keyAndCounter);
  table.define("StatelessRandomUniformV2", [](Call& c) { return stateless(c, false); }, {.needs = {0, 3}});
  table.define("StatelessRandomNormalV2", [](Call& c) { return stateless(c, true); }, {.needs = {0, 3}});
  table.define("RandomUniform", [](Call& c) { return stateful(c, false); }, {.needs = {0}});
  table.define("RandomStandardNormal", [](Call& c) { return stateful(c, true); }, {.needs = {0}});
}

}  // namespace sol::tensorflow
