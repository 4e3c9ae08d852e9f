#include "plugins/devices/cpu/gemm/pairs.h"

namespace sol::cpu {
namespace {

Value bitsOf(Value x) { return bitcast(x, DType::U32); }
Value evenOf(Value pair) { return bitcast(bitsOf(pair) << 16, DType::F32); }
Value oddOf(Value pair) { return bitcast(bitsOf(pair) >> 16 << 16, DType::F32); }

}  // namespace

bool multipliesPairs(const Contraction& contraction, const Machine& machine) {
  const std::vector<NodeId>& operands = contraction.node().operands;
  return machine.pairsBFloat && contraction.channels() % 2 == 0 && holdsBFloat(contraction.kernel(), operands[0]) &&
         holdsBFloat(contraction.kernel(), operands[1]);
}

Value pairOf(Value even, Value odd) { return bitcast(bitsOf(even) >> 16 | bitsOf(odd), DType::F32); }

ir::loop::Address inPairs(ir::loop::Address even) {
  even.array.dtype = DType::F32;
  even.array.elements = even.array.elements / 2;
  even.offset = even.offset / 2;
  return even;
}

std::optional<ir::loop::Address> pairAddress(const std::optional<ir::loop::Address>& even,
                                             const std::optional<ir::loop::Address>& odd) {
  if (!even || !odd || even->array.dtype != DType::BF16 || odd->offset - even->offset != 1 || even->offset % 2 != 0)
    return std::nullopt;
  return inPairs(*even);
}

MultiplyAdd pairMultiplier(const Isa& isa) {
  if (!isa.withBFloat.empty()) return ir::loop::dot;
  return [](Value a, Value b, Value sum) { return fma(evenOf(a), evenOf(b), fma(oddOf(a), oddOf(b), sum)); };
}

}  // namespace sol::cpu
