// ONNX Runtime's own operators, which it calls contrib operators. Its optimizers and quantizers write them, in the
// domain com.microsoft. Where a schema leaves something open, they follow its CPU kernels.
#pragma once

#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {

// Enters one operator of com.microsoft.
inline void defineContrib(Operators& table, std::string_view name, const Translate& translate,
                          const Demands& demands = {}) {
  table.define(fmt::format("com.microsoft::{}", name), translate, demands);
}

// The operator of that name in the table, with the call's own operands and attributes.
inline Results translateAs(const std::string& name, Call& c) { return operators().at(name).first(c); }

// The same with other operands and attributes.
inline Value applied(const std::string& name, Call& c, std::vector<Value> operands,
                     std::map<std::string, Attribute> attributes = {}) {
  Call inner(c.graph, c.sizes, c.folding);
  inner.operands = std::move(operands);
  inner.attributes = std::move(attributes);
  inner.version = c.version;
  inner.results = 1;
  const Value result = translateAs(name, inner).front();
  inner.requireAllRead();
  return result;
}

// x plus the operand at that position, which is optional.
inline Value plusOptional(Call& c, Value x, size_t operand) {
  return c.given(operand) ? c.binary(Op::Add, x, c[operand]) : x;
}

// These move the channels from the last dimension to the second, and back.
inline Value toChannelsFirst(Value x) {
  require(x.rank() >= 2, "an input has too few dimensions");
  return permute(x, ir::withAxisAt(x.rank(), x.rank() - 1, 1));
}
inline Value toChannelsLast(Value x) { return permute(x, ir::withAxisAt(x.rank(), 1, x.rank() - 1)); }

}  // namespace sol::onnx
