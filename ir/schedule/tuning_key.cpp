#include "ir/schedule/kernel_kind.h"

namespace sol::ir {

void writeTuningKey(wire::Schedules::Builder out, const Kernel& kernel, NodeId anchor, const std::string& traits,
                    std::span<const int64_t> sizes) {
  const Node& node = kernel[anchor];
  const OpInfo& info = infoOf(node.op);
  const Shape& first = kernel[node.operands[0]].type.shape;
  const Shape& second = info.family == Family::Reduction ? node.type.shape : kernel[node.operands[1]].type.shape;
  const Type& result = kernel[node.isTuple() ? kernel.outputs().front().node : anchor].type;
  std::string key(info.name);
  std::vector<int64_t> extents;
  for (const Shape* shape : {&first, &second, &node.attributes}) {
    const auto start = std::ssize(extents);
    for (const Size& size : *shape) {
      // Variable sizes count by their next power of two.
      const int64_t value = size.evaluate(sizes);
      extents.push_back(size.isConstant() ? value : static_cast<int64_t>(std::bit_ceil<uint64_t>(value)));
    }
    key += fmt::format(" [{}]", fmt::join(extents.begin() + start, extents.end(), ","));
  }
  out.setProblem(key + traits);
  out.setFamily(fmt::format("{} of rank {}{}", info.name, result.rank(), traits));
  fillList(out.initExtents(extents.size()), extents);

  // In multiply-adds. Reading an element for a reduction counts as four.
  const auto valueOf = [&](const Size& size) { return static_cast<double>(size.evaluate(sizes)); };
  out.setCost(info.cost == nullptr ? valueOf(product(first)) * 4
                                   : valueOf(product(result.shape)) * valueOf(info.cost(kernel, node)) / 2);
}

}  // namespace sol::ir
