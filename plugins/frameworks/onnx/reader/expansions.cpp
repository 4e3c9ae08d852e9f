// The operators that do not become one node of the same name.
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

// Only a dropout that may train needs a random key, which a plan cannot draw for itself.
Ids Conversion::addDropout(Scope& scope, Use use, int64_t version) {
  const bool mayTrain = use.at(2) >= 0 && !zeros_.contains(use.at(2));
  use.in.resize(mayTrain ? 3 : 1, -1);
  if (mayTrain) use.op = "TrainingDropout";
  return addOperator(scope, use, version);
}

// For QuantizeLinear and DequantizeLinear with a scale of a coded type.
Ids Conversion::addWithDecodedScale(Scope& scope, Use use, int64_t version) {
  use.in[1] = emit(scope, "Cast", use.name, {use.in[1]}, 1, {{"from", codings_[use.in[1]]}, {"to", "f32"}})[0];
  return addOperator(scope, use, version);
}

// The graphs that modify the scores and the probabilities are inlined around a softmax.
Ids Conversion::addFlexAttention(Scope& scope, const Use& use) {
  const auto modified = [&](const char* attribute, int id) {
    if (!use.attributes.contains(attribute)) return id;
    Scope own = inside(scope, *scope.nodes);
    const Ids out = convert(own, use.graph(attribute), {id});
    if (out.size() != 1) fail(SOL_INVALID, "FlexAttention \"{:.200}\": its {} needs one output", use.name, attribute);
    return out[0];
  };
  Use scores{"FlexAttentionScores", use.name, {use.at(0), use.at(1)}, 1, use.attributes};
  for (const char* const name : {"score_mod", "prob_mod"}) scores.attributes.erase(name);
  if (auto precision = scores.attributes.extract("softmax_precision"))
    scores.attributes.emplace("precision", std::move(precision.mapped()));
  const int logits = modified("score_mod", addOperator(scope, scores, kNewestOpset)[0]);
  const int weights = modified("prob_mod", addOperator(scope, {"Softmax", use.name, {logits}, 1}, kNewestOpset)[0]);
  return addOperator(scope, {"FlexAttentionValues", use.name, {weights, use.at(2)}, 1}, kNewestOpset);
}

std::optional<Ids> Conversion::addExpansion(Scope& scope, const Use& use, int64_t version) {
  if (use.op == "NonMaxSuppression") return addSuppression(scope, use, version);
  if (use.op == "Dropout") return addDropout(scope, use, version);
  if ((use.op == "QuantizeLinear" || use.op == "DequantizeLinear") && codings_.contains(use.at(1)))
    return addWithDecodedScale(scope, use, version);
  return std::nullopt;
}

}  // namespace sol::onnx
