// Builds the program again, with a u64 for each float64.
#include <algorithm>

#include "plugins/devices/gpu/lowering/lowering.h"
#include "plugins/devices/gpu/lowering/soft_float.h"

namespace sol::gpu {
namespace {

DType standIn(DType dtype) { return dtype == DType::F64 ? DType::U64 : dtype; }

class Copy {
 public:
  Copy(const Function& source, Builder& b) : source_(source), b_(b), values_(source.instructions.size()) {}

  void block(const std::vector<int>& ids) {
    for (const int id : ids) {
      const Instruction& in = source_.instructions[id];
      Values operands;
      for (const int operand : in.operands) operands.push_back(values_[operand]);
      if (in.code == Code::If) {
        b_.branch(operands[0], [&] { block(in.body); }, [&] { block(in.otherwise); });
      } else if (in.code == Code::Loop) {
        // A first position may be negative, which an index is not taken to be. So only the count is named.
        const Size span =
            b_.name(compute(Op::Max, {operands[1] - operands[0], number(operands[0], 0)}), Size::symbol(-1));
        b_.loop(0, span, in.immediate, [&](const Size& done) {
          values_[id] = operands[0] + b_.lower(done);
          block(in.body);
        });
      } else {
        values_[id] = instruction(in, operands);
      }
    }
  }

 private:
  Value instruction(Instruction in, const Values& operands) {
    const bool takesDouble = !operands.empty() && source_.instructions[in.operands.back()].dtype == DType::F64;
    if (in.code == Code::Compute && in.op == Op::Cast && (takesDouble || in.dtype == DType::F64))
      return takesDouble ? soft::narrowed(operands[0], in.dtype) : soft::widened(operands[0]);
    if (in.code == Code::Compute && takesDouble) return soft::apply(in.op, operands);
    if (in.code == Code::Fma && takesDouble)
      return soft::apply(Op::Add, {soft::apply(Op::Mul, {operands[0], operands[1]}), operands[2]});
    if (in.code == Code::Constant && in.dtype == DType::F64)
      in.value = ir::Scalar::ofBits(DType::U64, in.value.bits(in.dtype));
    in.dtype = standIn(in.dtype);
    std::ranges::transform(operands, in.operands.begin(), &Value::id);
    return in.code <= Code::Join ? b_.pure(std::move(in)) : b_.effect(std::move(in));
  }

  const Function& source_;
  Builder& b_;
  Values values_;
};

}  // namespace

Function withoutFloat64(const Function& program, const ir::loop::Conventions& conventions) {
  Builder b(program.inputs, DType::F32, conventions);
  for (const auto& [dtype, length] : program.shared) b.addShared(standIn(dtype), length);
  Copy(program, b).block(program.body);
  return b.finish();
}

}  // namespace sol::gpu
