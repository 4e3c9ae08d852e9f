// The program's built-in steps on lists of tensors. They only move memory.
#pragma once

#include "client/program/schedule.h"
#include "client/program/tape.h"

namespace sol::program {

using List = std::shared_ptr<const std::vector<Array>>;
// std::monostate stands for an operand that is left out.
using Value = std::variant<std::monostate, Array, List>;

// Both fail for a value of another kind.
const Array& arrayIn(const Value& value);
int64_t numberIn(const Value& value);

Value runListStep(const Block::OwnStep& step, std::vector<Value> operands, Tape* tape);

}  // namespace sol::program
