#pragma once

#include "plugins/frameworks/pytorch/call.h"

namespace sol::pytorch {

// All but the last two sizes.
inline Shape leading(Value x) { return {x.shape().begin(), x.shape().end() - std::min(x.rank(), 2)}; }
Value withLeading(Value x, Shape shape);

// As torch.matmul.
Value matmul(Call& c, Value a, Value b);
// As torch.nn.functional.linear, with the arguments of these names. The bias may be missing.
Value linear(Call& c, Value x, const std::string& weight, const std::string& bias);

}  // namespace sol::pytorch
