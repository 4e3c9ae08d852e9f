#include "ir/passes/quantization/affine.h"

#include <cmath>

#include "ir/library/integers.h"

namespace sol::ir {

Affine Affine::plus(const Affine& other) const {
  Affine sum = *this;
  sum.terms.insert(sum.terms.end(), other.terms.begin(), other.terms.end());
  if (other.offset) sum.offset = offset ? *offset + *other.offset : *other.offset;
  return sum;
}

Affine Affine::times(Value factor) const {
  Affine scaled = *this;
  for (Term& term : scaled.terms) term.factor = term.factor * factor;
  if (offset) scaled.offset = *offset * factor;
  return scaled;
}

Value Affine::value() const {
  std::optional<Value> sum = offset;
  for (const auto& [tensor, factor] : terms) sum = sum ? multiplyAdd(tensor, factor, *sum) : tensor * factor;
  Value result = sum.value_or(terms.front().tensor);
  if (low) result = larger(result, *low);
  return high ? smaller(result, *high) : result;
}

// The bounds become codes too, and then do the saturating.
Value Affine::quantized(Value scale, Value zero) const {
  const Value origin = cast(zero, DType::F32);
  const Value codes = Affine{terms, offset}.times(1 / scale).plus({{}, origin}).value();
  Value least = number(scale, 0);
  Value most = number(scale, UINT8_MAX);
  if (isClamped()) {
    const Value top = high.value_or(number(scale, HUGE_VAL));
    const Value bottom = smaller(low.value_or(number(scale, -HUGE_VAL)), top);
    const auto codeOf = [&](Value bound) { return smaller(larger(bound / scale + origin, 0), UINT8_MAX); };
    least = smaller(codeOf(bottom), codeOf(top));
    most = larger(codeOf(bottom), codeOf(top));
  }
  // Op::Max and Op::Min would test each bound for NaN.
  const Value raised = select(less(codes, least), least, codes);
  return cast(bitcast(select(less(most, raised), most, raised) + kRounder, DType::I32), DType::U8);
}

}  // namespace sol::ir
