// The operators that become several nodes of a program, or none.
#include "plugins/frameworks/onnx/reader/conversion.h"
#include "sdk/error.h"

namespace sol::onnx {

// As one node, it would run twice: for the number of kept boxes, and then for their indices.
Ids Conversion::addSuppression(Scope& scope, Use use, int64_t version) {
  use.in.resize(5, -1);
  use.results = 2;
  const Ids candidates = addOperator(scope, use, version);
  return emit(scope, "Compress", use.name, candidates, 1, {{"axis", 0}});
}

std::optional<Ids> Conversion::addExpansion(Scope& scope, const Use& use, int64_t version) {
  if (use.op == "NonMaxSuppression") return addSuppression(scope, use, version);
  return std::nullopt;
}

}  // namespace sol::onnx
