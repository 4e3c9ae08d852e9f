#pragma once

#include "plugins/frameworks/common/products.h"
#include "plugins/frameworks/pytorch/call.h"

namespace sol::pytorch {

using frontend::leading;
using frontend::withLeading;

inline Value matmul(Call& c, Value a, Value b) { return matmul(c.sizes, a, b); }
// As torch.nn.functional.linear, with the arguments of these names. The bias may be missing.
Value linear(Call& c, Value x, const std::string& weight, const std::string& bias);

}  // namespace sol::pytorch
