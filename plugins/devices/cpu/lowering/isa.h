// The instruction sets that the CPU plugin compiles for.
#pragma once

#include <array>
#include <string_view>

namespace sol::cpu {

// An extension with dot products of four bytes. Without one, bytes are widened to 16 bits and multiplied in pairs,
// since x86's older instruction for bytes saturates.
struct ByteExtension {
  std::string_view name;  // As runtime/host/processor.h has it.
  std::string_view base;  // The `needs` of the Isas that it extends.
  std::string_view features;
  bool mixesSigns;  // Whether it multiplies u8 by i8, rather than only i8 by i8.
};

// The better one for a base comes first.
inline constexpr auto kByteExtensions = std::to_array<ByteExtension>({
    {"avx512-vnni", "avx512", "+avx512vnni", true},
    {"avx2-vnni", "avx2", "+avxvnni", true},
    {"i8mm", "neon", "+i8mm,+dotprod", true},
    {"dotprod", "neon", "+dotprod", false},
});

struct Isa {
  std::string_view name;
  std::string_view device;
  std::string_view model;  // Its description in the plugin's list of targets. Empty if it is not listed there.
  std::string_view triple;
  std::string_view processor;
  std::string_view features;
  std::string_view needs;  // The feature that a host must have, as runtime/host/processor.h names it.
  int lanes;               // The float32 lanes of a vector.
  int registers;
  std::string_view withBFloat;  // The features with the extension that multiplies pairs of bfloat16, if there is one.
};

inline constexpr const char* kBFloat = "bf16";

inline constexpr std::string_view kX86 = "x86_64-unknown-linux-gnu";
inline constexpr std::string_view kArm = "aarch64-unknown-linux-gnu";

// Without fast-gather, LLVM turns a masked gather into a branch for each lane. NEON comes before SVE, which has not
// been timed on hardware. SVE code has vectors of a fixed length, and runs wherever the registers are at least that
// long.
inline constexpr auto kIsas = std::to_array<Isa>({
    {"avx512", "x86", "x86-64 with AVX-512", kX86, "x86-64-v4", "+fast-gather", "avx512", 16, 32,
     "+fast-gather,+avx512bf16"},
    {"avx2", "x86", "x86-64 with AVX2", kX86, "x86-64-v3", "+fast-gather", "avx2", 8, 16},
    {"sse4", "x86", "x86-64 with SSE4.2", kX86, "x86-64-v2", "", "sse4", 4, 16},
    {"neon", "arm64", "AArch64", kArm, "generic", "+neon", "neon", 4, 32, "+neon,+bf16"},
    {"sve512", "arm64", "AArch64 with SVE of 512 bits", kArm, "generic", "+sve", "sve512", 16, 32},
    {"sve", "arm64", "AArch64 with SVE of 256 bits", kArm, "generic", "+sve", "sve", 8, 32},
    {"sve128", "arm64", "AArch64 with SVE of 128 bits", kArm, "generic", "+sve", "sve128", 4, 32},
    // It leaves the register x18 alone.
    {"android", "arm64", "AArch64 under Android", "aarch64-unknown-linux-android", "generic", "+neon", "neon", 4, 32},
    // For deployment. A host has these as extensions of its own architecture.
    {"avx512-vnni", "x86", "x86-64 with AVX-512 VNNI", kX86, "x86-64-v4", "+fast-gather", "avx512-vnni", 16, 32},
    {"avx2-vnni", "x86", "x86-64 with AVX-VNNI", kX86, "x86-64-v3", "+fast-gather", "avx2-vnni", 8, 16},
    {"i8mm", "arm64", "AArch64 with int8 matmuls", kArm, "generic", "+neon", "i8mm", 4, 32},
    {"dotprod", "arm64", "AArch64 with dot products", kArm, "generic", "+neon", "dotprod", 4, 32},
    // Never chosen. They run the loops of AVX-512 and NEON on x86 machines that lack those, for tests.
    {"avx512-shaped", "x86", "", kX86, "x86-64-v3", "+fast-gather", "avx2", 16, 32},
    {"neon-shaped", "x86", "", kX86, "x86-64-v2", "", "sse4", 4, 32},
});

}  // namespace sol::cpu
