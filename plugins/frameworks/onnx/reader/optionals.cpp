// Optional values inside a model. Each is a list that is empty or has one item, so it can pass through branches and
// loops. Where the reader sees how one was made, it uses the content itself, and the unused list is dropped.
#include "plugins/frameworks/onnx/reader/conversion.h"
#include "sdk/error.h"

namespace sol::onnx {

int Conversion::optionalOf(Scope& scope, const std::string& name, int content) {
  if (optionals_.contains(content)) return content;
  const int list = emit(scope, "sol.list", name, content < 0 ? Ids() : Ids{content}, 1)[0];
  optionals_[list] = content;
  return list;
}

int Conversion::contentOf(Scope& scope, const std::string& name, int id) {
  if (!optionals_.contains(id)) return id;
  // Reading an empty one is an error only if the node runs, and it may be in a branch that does not.
  const int content = optionals_[id].value_or(-1);
  return content >= 0 ? content : emit(scope, "sol.get", name, {id, number(0)}, 1)[0];
}

std::optional<Ids> Conversion::addOptional(Scope& scope, const Use& use) {
  const int id = use.at(0);
  if (use.op == "Optional") return Ids{optionalOf(scope, use.name, id)};
  if (use.op == "OptionalGetElement") {
    if (id < 0) fail(SOL_INVALID, "OptionalGetElement \"{:.200}\" has no input", use.name);
    return Ids{contentOf(scope, use.name, id)};
  }
  if (use.op != "OptionalHasElement") return std::nullopt;
  if (const std::optional<int> content = optionals_.contains(id) ? optionals_[id] : id)
    return Ids{truth(*content >= 0)};
  return emit(scope, "Less", use.name, {number(0), emit(scope, "sol.length", use.name, {id}, 1)[0]}, 1);
}

}  // namespace sol::onnx
