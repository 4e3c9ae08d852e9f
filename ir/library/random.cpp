#include "ir/library/random.h"

namespace sol::ir {

// Each of the two hash rounds takes half of the key, so that no key's sequence is a shifted copy of another's.
Value uniform(Value key, const Shape& shape) {
  const Value position = cast(reshape(ramp(*key.graph, product(shape)), shape), DType::U32);
  const Value whole = broadcast(key, shape);
  const Value once = make(Op::Hash, {position + cast(whole, DType::U32)});
  const Value twice = make(Op::Hash, {binary(Op::Xor, once, cast(binary(Op::ShiftRight, whole, 32), DType::U32))});
  return cast(bitcast(binary(Op::ShiftRight, twice, 8), DType::I32), DType::F32) * 0x1p-24;
}

// The outer select has a scalar condition, so at a rate of 0 a device branches around the random numbers.
Value dropoutFactors(Value key, const Shape& shape, Value rate) {
  return select(equal(rate, 0), 1, select(less(uniform(key, shape), cast(rate, DType::F32)), 0, 1 / (1 - rate)));
}

}  // namespace sol::ir
