// The flow's own steps on lists of tensors. They only move memory.
#pragma once

#include "client/flow/schedule.h"
#include "client/flow/tape.h"

namespace sol::flow {

using List = std::shared_ptr<const std::vector<Array>>;
// Nothing, for an operand that is left out.
using Value = std::variant<std::monostate, Array, List>;

// These three fail for a value of another kind.
const Array& arrayIn(const Value& value);
const std::vector<Array>& listIn(const Value& value);
int64_t numberIn(const Value& value);

Value runListStep(const Program::OwnStep& step, std::vector<Value> operands, Tape* tape);

}  // namespace sol::flow
