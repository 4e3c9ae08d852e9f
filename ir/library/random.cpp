#include "ir/library/random.h"

namespace sol::ir {

// With half of the key in each round, two keys never give one sequence at an offset.
Value uniform(Value key, const Shape& shape) {
  const Value position = cast(reshape(ramp(*key.graph, product(shape)), shape), DType::U32);
  const Value whole = broadcast(key, shape);
  const Value once = make(Op::Scramble, {position + cast(whole, DType::U32)});
  const Value twice = make(Op::Scramble, {binary(Op::Xor, once, cast(binary(Op::ShiftRight, whole, 32), DType::U32))});
  return cast(bitcast(binary(Op::ShiftRight, twice, 8), DType::I32), DType::F32) * 0x1p-24;
}

// A device passes over the draws when the scalar condition says that there is nothing to drop.
Value dropoutFactors(Value key, const Shape& shape, Value rate) {
  return select(equal(rate, 0), 1, select(less(uniform(key, shape), cast(rate, DType::F32)), 0, 1 / (1 - rate)));
}

}  // namespace sol::ir
