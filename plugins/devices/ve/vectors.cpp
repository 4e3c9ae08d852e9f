#include "plugins/devices/ve/vectors.h"

#include <llvm/IR/Module.h>

namespace sol::ve {
namespace {

using ir::Op;

constexpr int kRegisterBytes = 8 * kLanes;

std::string widthOf(DType dtype) { return dtype == DType::F32 ? "s" : "d"; }
bool isReal(DType dtype) { return dtype == DType::F32 || dtype == DType::F64; }
bool extendsSign(DType dtype) { return isSigned(dtype) && !isFloat(dtype); }

}  // namespace

Value* Vectors::newRegister() {
  llvm::Type* type = llvm::ArrayType::get(b_.getInt64Ty(), kLanes);
  return new llvm::GlobalVariable(*b_.GetInsertBlock()->getModule(), type, false, llvm::GlobalValue::PrivateLinkage,
                                  llvm::Constant::getNullValue(type));
}

Value* Vectors::call(const std::string& name, std::vector<Value*> operands) {
  llvm::Module* module = b_.GetInsertBlock()->getModule();
  if (name.ends_with('l')) operands.push_back(b_.getInt32(lanes_));
  const llvm::Intrinsic::ID id = llvm::Intrinsic::lookupIntrinsicID("llvm.ve.vl." + name.substr(0, name.find('_')) +
                                                                    "." + name.substr(name.find('_') + 1));
  if (id == llvm::Intrinsic::not_intrinsic) fail(SOL_INTERNAL, "the Vector Engine has no {}", name);
  if (!emulated_) return b_.CreateCall(llvm::Intrinsic::getOrInsertDeclaration(module, id), operands);
  Value* result = newRegister();
  operands.insert(operands.begin(), result);
  for (Value*& each : operands)
    each = each->getType()->isPointerTy() ? b_.CreatePtrToInt(each, b_.getInt64Ty())
                                          : b_.CreateZExt(each, b_.getInt64Ty());
  const std::vector<llvm::Type*> words(operands.size(), b_.getInt64Ty());
  b_.CreateCall(module->getOrInsertFunction("ve_" + name, llvm::FunctionType::get(b_.getVoidTy(), words, false)),
                operands);
  return llvm::Intrinsic::getType(b_.getContext(), id)->getReturnType()->isIntegerTy()
             ? b_.CreateLoad(b_.getInt64Ty(), result)
             : result;
}

Value* Vectors::newVariable(llvm::Instruction* preamble) {
  return emulated_ ? newRegister()
                   : llvm::IRBuilder<>(preamble).CreateAlloca(llvm::FixedVectorType::get(b_.getDoubleTy(), kLanes));
}

Value* Vectors::read(Value* variable) {
  if (!emulated_) return b_.CreateLoad(llvm::FixedVectorType::get(b_.getDoubleTy(), kLanes), variable);
  Value* copy = newRegister();
  assign(copy, variable);
  return copy;
}

void Vectors::assign(Value* variable, Value* x) {
  if (emulated_) b_.CreateMemMove(variable, {}, x, {}, kRegisterBytes);
  if (!emulated_) b_.CreateStore(x, variable);
}

Value* Vectors::extended(Value* x, DType dtype) {
  const int spare = dtype == DType::Bool ? 63 : 64 - 8 * bytesOf(dtype);
  if (spare == 0) return x;
  return extendsSign(dtype) ? shifted("vsral", shifted("vsll", x, spare), spare)
                            : apply("vand", x, constant(static_cast<int64_t>(UINT64_MAX >> spare)));
}

Value* Vectors::compare(Op op, DType dtype, Value* x, Value* y) {
  const std::string condition = op == Op::Equal ? "eq" : op == Op::Less ? "lt" : "le";
  Value* order = apply(isReal(dtype) ? "vfcmp" + widthOf(dtype) : dtype == DType::U64 ? "vcmpul" : "vcmpsl", x, y);
  Value* mask = call("vfmk" + (isReal(dtype) ? widthOf(dtype) : "l") + condition + "_mvl", {order});
  return call("vmrg_vvvml", {constant(0), constant(1), mask});
}

// From 2^52 on, every float64 is whole. The sign of zero is kept.
Value* Vectors::floorOf(Value* wide) {
  Value* small = compare(Op::Less, DType::F64, unary(Op::Abs, DType::F64, wide), real(0x1p52));
  Value* whole = call("vcvtdl_vvl", {call("vcvtldrz_vvl", {select(small, wide, constant(0))})});
  whole = select(compare(Op::Less, DType::F64, wide, whole), apply("vfsubd", whole, real(1)), whole);
  return select(small, apply("vor", whole, apply("vand", wide, constant(INT64_MIN))), wide);
}

Value* Vectors::unary(Op op, DType dtype, Value* x) {
  switch (op) {
    case Op::Neg: return isReal(dtype) ? apply("vxor", x, constant(INT64_MIN)) : binary(Op::Sub, dtype, constant(0), x);
    case Op::Abs:
      if (isReal(dtype)) return apply("vand", x, constant(INT64_MAX));
      return isSigned(dtype) ? binary(Op::Max, dtype, x, unary(Op::Neg, dtype, x)) : x;
    case Op::Not: return extended(apply("vxor", x, constant(-1)), dtype);
    case Op::Sqrt: return call("vfsqrt" + widthOf(dtype) + "_vvl", {x});
    case Op::Floor: return cast(floorOf(cast(x, dtype, DType::F64)), DType::F64, dtype);
    default: fail(SOL_INTERNAL, "{}: the Vector Engine has no instruction for it", infoOf(op).name);
  }
}

Value* Vectors::binary(Op op, DType dtype, Value* x, Value* y) {
  const auto arithmetic = [&](const std::string& name) {
    return isReal(dtype) ? apply("vf" + name + widthOf(dtype), x, y)
                         : extended(apply("v" + name + (isSigned(dtype) && op == Op::Div ? "sl" : "ul"), x, y), dtype);
  };
  switch (op) {
    case Op::Add: return arithmetic("add");
    case Op::Sub: return arithmetic("sub");
    case Op::Mul: return arithmetic("mul");
    case Op::Div: return arithmetic("div");
    case Op::Rem: return binary(Op::Sub, dtype, x, apply("vmulul", binary(Op::Div, dtype, x, y), y));
    case Op::And: return apply("vand", x, y);
    case Op::Or: return apply("vor", x, y);
    case Op::Xor: return apply("vxor", x, y);
    case Op::ShiftLeft: return extended(apply("vsll", x, y), dtype);
    case Op::ShiftRight: return apply(isSigned(dtype) ? "vsral" : "vsrl", x, y);
    case Op::Equal:
    case Op::Less:
    case Op::LessEqual: return compare(op, dtype, x, y);
    case Op::Max:
    case Op::Min: {
      // A NaN in x survives the comparison.
      Value* picked = select(op == Op::Max ? compare(Op::Less, dtype, x, y) : compare(Op::Less, dtype, y, x), y, x);
      return isReal(dtype) ? select(compare(Op::Equal, dtype, y, y), picked, y) : picked;
    }
    default: fail(SOL_INTERNAL, "{}: the Vector Engine has no instruction for it", infoOf(op).name);
  }
}

Value* Vectors::toFloat(Value* x, DType from, DType to) {
  if (bytesOf(from) == 8 && to == DType::F32) {
    // The bits that float64 would round off become one that is set, so that the number is rounded only once.
    Value* low = apply("vand", x, constant(0x7ff));
    Value* odd = apply("vor", apply("vxor", x, low), select(low, constant(0x800), low));
    Value* magnitude = unary(Op::Abs, from, x);
    x = select(compare(Op::Less, DType::U64, magnitude, constant(int64_t{1} << 53)), x, odd);
  }
  const auto converted = [&](Value* whole) { return call("vcvtdl_vvl", {whole}); };
  Value* wide = from != DType::U64 ? converted(x)
                                   : apply("vfaddd", apply("vfmuld", converted(shifted("vsrl", x, 32)), real(0x1p32)),
                                           converted(extended(x, DType::U32)));
  return cast(wide, DType::F64, to);
}

Value* Vectors::cast(Value* x, DType from, DType to) {
  if (from == to) return x;
  if (to == DType::Bool) return apply("vxor", compare(Op::Equal, from, x, constant(0)), constant(1));
  if (!isReal(from)) return isReal(to) ? toFloat(x, from, to) : extended(x, to);
  if (to == DType::F32) return call("vcvtsd_vvl", {x});
  Value* wide = from == DType::F32 ? call("vcvtds_vvl", {x}) : x;
  if (to == DType::F64) return wide;
  Value* whole = call("vcvtldrz_vvl", {wide});
  if (to != DType::U64) return extended(whole, to);
  Value* upper = apply("vxor", call("vcvtldrz_vvl", {apply("vfsubd", wide, real(0x1p63))}), constant(INT64_MIN));
  return select(compare(Op::Less, DType::F64, wide, real(0x1p63)), whole, upper);
}

Value* Vectors::bitcast(Value* x, DType from, DType to) {
  if (from == to) return x;
  if (to == DType::F32) return shifted("vsll", x, 32);
  return from == DType::F32 ? shifted(isSigned(to) ? "vsral" : "vsrl", x, 32) : extended(x, to);
}

}  // namespace sol::ve
