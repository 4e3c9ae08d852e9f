// Matmuls, convolutions and attention as calls of PyTorch's own kernels.
#pragma once

#include "plugins/frameworks/common/operators/matmuls.h"
#include "plugins/frameworks/pytorch/call.h"

namespace sol::pytorch {

// Whether the call goes to the library, given that these are its tensors.
bool usesLibrary(const Call& c, const std::vector<Value>& tensors);

// How the call multiplies matrices: in the library, in its result's dtype, or else by SOL's own kernels.
Product productOf(const Call& c);
// a @ b + bias. The library adds a bias for each column itself.
Value biasedProduct(Call& c, Value a, Value b, Value bias);

// scaled_dot_product_attention in the kernel that its argument "kernel" names.
Value attentionInLibrary(Call& c);

}  // namespace sol::pytorch
