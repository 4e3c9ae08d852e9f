#include "plugins/devices/cpu/dot_products.h"

#include <llvm/IR/IntrinsicsAArch64.h>
#include <llvm/IR/IntrinsicsX86.h>

namespace sol::cpu {
namespace {

using ir::loop::Factors;
using llvm::Value;
namespace Intrinsic = llvm::Intrinsic;

// x86's instructions for vectors of 128, 256 and 512 bits.
using Widths = std::array<Intrinsic::ID, 3>;
constexpr Widths kOfBytes{Intrinsic::x86_avx512_vpdpbusd_128, Intrinsic::x86_avx512_vpdpbusd_256,
                          Intrinsic::x86_avx512_vpdpbusd_512};
constexpr Widths kOfShorts{Intrinsic::x86_sse2_pmadd_wd, Intrinsic::x86_avx2_pmadd_wd,
                           Intrinsic::x86_avx512_pmaddw_d_512};
constexpr Widths kOfNibbles{Intrinsic::x86_ssse3_pmadd_ub_sw_128, Intrinsic::x86_avx2_pmadd_ub_sw,
                            Intrinsic::x86_avx512_pmaddubs_w_512};

unsigned lanesOf(const Value* x) { return llvm::cast<llvm::FixedVectorType>(x->getType())->getNumElements(); }

Value* call(llvm::IRBuilder<>& b, Intrinsic::ID id, llvm::ArrayRef<llvm::Type*> overloads,
            std::vector<Value*> operands) {
  llvm::Function* function = Intrinsic::getOrInsertDeclaration(b.GetInsertBlock()->getModule(), id, overloads);
  for (unsigned i = 0; i < operands.size(); ++i)
    operands[i] = b.CreateBitCast(operands[i], function->getArg(i)->getType());
  return b.CreateCall(function, operands);
}

// Multiplies elements of `bits`, and adds each two neighbours' products at twice that width.
Value* pairwise(llvm::IRBuilder<>& b, Value* x, Value* y, unsigned bits) {
  const unsigned count = lanesOf(x) * 32 / bits;
  const auto widened = [&](Value* vector) {
    Value* const narrow = b.CreateBitCast(vector, llvm::FixedVectorType::get(b.getIntNTy(bits), count));
    return b.CreateSExt(narrow, llvm::FixedVectorType::get(b.getIntNTy(2 * bits), count));
  };
  Value* const left = widened(x);
  Value* const products = b.CreateMul(left, widened(y));
  const auto everyOther = [&](unsigned first) {
    llvm::SmallVector<int> picks;
    for (unsigned i = first; i < count; i += 2) picks.push_back(static_cast<int>(i));
    return b.CreateShuffleVector(products, picks);
  };
  Value* const even = everyOther(0);
  return b.CreateAdd(even, everyOther(1));
}

}  // namespace

Value* dotProduct(llvm::IRBuilder<>& b, const Isa& isa, Factors factors, Value* x, Value* y, Value* sum) {
  const bool onX86 = isa.device == "x86";
  const unsigned lanes = lanesOf(sum);
  const unsigned width = lanes / 8;
  if (factors == Factors::BFloats) {
    if (onX86) return call(b, Intrinsic::x86_avx512bf16_dpbf16ps_512, {}, {sum, x, y});
    return call(b, Intrinsic::aarch64_neon_bfdot,
                {sum->getType(), llvm::FixedVectorType::get(b.getBFloatTy(), 2 * lanes)}, {sum, x, y});
  }
  if (factors == Factors::MixedBytes || factors == Factors::SignedBytes) {
    if (onX86) return call(b, kOfBytes.at(width), {}, {sum, x, y});
    return call(b, factors == Factors::MixedBytes ? Intrinsic::aarch64_neon_usdot : Intrinsic::aarch64_neon_sdot,
                {sum->getType(), llvm::FixedVectorType::get(b.getInt8Ty(), 4 * lanes)}, {sum, x, y});
  }
  const bool ofShorts = factors == Factors::Shorts;
  Value* const products = onX86 && isa.name == isa.needs
                              ? call(b, (ofShorts ? kOfShorts : kOfNibbles).at(width), {}, {x, y})
                              : pairwise(b, x, y, ofShorts ? 16 : 8);
  return b.CreateBitCast(b.CreateAdd(b.CreateBitCast(sum, products->getType()), products), sum->getType());
}

}  // namespace sol::cpu
