// The bits of CompileOptions.determinism that passes and devices heed. sol.Determinism explains them all.
#pragma once

#include <cstdint>

namespace sol {

inline constexpr uint32_t kGemmTf32 = 1;
inline constexpr uint32_t kGemmBFloat = 2;
inline constexpr uint32_t kGemmFloat16 = 4;
inline constexpr uint32_t kConvTf32 = 8;
inline constexpr uint32_t kConvNonDeterministic = 16;
inline constexpr uint32_t kConvNoTextureMemory = 32;

}  // namespace sol
