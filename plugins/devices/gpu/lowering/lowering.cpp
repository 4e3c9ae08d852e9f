#include "plugins/devices/gpu/lowering/lowering.h"
#include <utility>

namespace sol::gpu {
namespace {

Limits needsOf(const Function& program, int threads, const Limits& device) {
  Limits needs{.threads = threads};
  int64_t bytes = 0;
  // Only fragments' operands are narrower than a register there.
  for (const auto& [dtype, length] : program.shared)
    bytes += (length * (isHalf(dtype) ? 2 : std::max(bytesOf(dtype), 4)) + 63) / 64 * 64;
  needs.sharedBytes = static_cast<int>(std::min<int64_t>(bytes, INT32_MAX));
  for (const Instruction& in : program.instructions) {
    if (in.dtype == DType::F64) needs.float64 = 1;
    if (in.code == Code::Shuffle || in.code == Code::Mma) needs.subgroup = device.subgroup;
    if (in.code == Code::Mma) {
      needs.mmaM = device.mmaM;
      needs.mmaN = device.mmaN;
      needs.mmaK = device.mmaK;
    }
  }
  return needs;
}

}  // namespace

void Lowering::add(int threads, const Size& groups, const Body& body, const Shape& rounds) {
  if (groups == 0) return;
  if (threads > limits.threads) fail(SOL_INVALID, "the device lacks workgroups of {} threads", threads);
  const ir::loop::Conventions conventions = machine.conventions();
  Builder b(static_cast<int>(kernel.inputs().size()), ir::loop::workingType(kernel), conventions);
  Workgroup group(b, limits, threads, groups);
  body(group);
  Part part{prune(b.finish())};
  if (limits.float64 == 0 && needsOf(part.program, threads, limits).float64 != 0)
    part.program = prune(withoutFloat64(part.program, conventions));
  part.program.outputs = static_cast<int>(kernel.outputs().size());
  part.needs = needsOf(part.program, threads, limits);
  if (part.needs.sharedBytes > limits.sharedBytes && part.needs.sharedBytes <= machine.features.mostSharedBytes)
    part.needs.dynamicBytes = std::exchange(part.needs.sharedBytes, 0);
  if (const std::string lack = shortfall(limits, part.needs); !lack.empty())
    fail(SOL_INVALID, "the device lacks {}", lack);
  for (const Size& runs : rounds) part.groups.push_back(groups * min(runs, chosen_));
  parts.push_back(std::move(part));
}

void Lowering::addThreads(const Size& count, const std::function<void(Builder&, const Size&)>& body,
                          const Shape& rounds) {
  const int threads = std::min(limits.threads, count.isConstant() && count.constant() <= 1024 ? 64 : 256);
  const auto each = [&](Workgroup& group) {
    when(group.b, below(group.b, group.global(), count), [&] { body(group.b, group.b.name(group.global(), count)); });
  };
  add(threads, ceilDiv(count, threads), each, rounds);
}

void Lowering::either(const Size& count, int64_t limit, const std::function<void()>& below,
                      const std::function<void()>& above) {
  const Size outer = chosen_;
  const Size isAbove = min(count / limit, 1);
  for (const auto& [chosen, way] : {std::pair(1 - isAbove, &below), std::pair(isAbove, &above)}) {
    chosen_ = min(outer, chosen);
    if (chosen != 0) (*way)();
  }
  chosen_ = outer;
}

Array Lowering::scratch(DType dtype, const Size& elements) {
  scratchBytes = max(scratchBytes, elements * chosen_ * bytesOf(dtype));
  return {ir::loop::kScratch, dtype, elements};
}

}  // namespace sol::gpu
