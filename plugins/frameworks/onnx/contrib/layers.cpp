// Operators of the standard with a transposition, a scale or an activation fused in, or under an older name.
#include "ir/library/layers.h"
#include "plugins/frameworks/onnx/contrib/contrib.h"

namespace sol::onnx {
namespace {

Value fusedMatmul(Call& c) {
  const auto operand = [&](size_t i, const char* transposes, const char* transposesBatch) {
    Value x = c[i];
    if (c.flag(transposesBatch)) {
      require(x.rank() >= 3, "it transposes the batch of a tensor that has none");
      x = permute(x, ir::withAxisAt(x.rank(), 0, x.rank() - 2));
    }
    return c.flag(transposes) && x.rank() > 1 ? swapLastAxes(x) : x;
  };
  const Value result = matmul(c.sizes, operand(0, "transA", "transBatchA"), operand(1, "transB", "transBatchB"));
  const double alpha = c.real("alpha", 1);
  return alpha == 1 ? result : result * alpha;
}

// The activation's attributes are the standard's, after a prefix.
Value fusedGemm(Call& c) {
  const Value x = translateAs("Gemm", c).front();
  if (!c.has("activation")) return x;
  const std::string activation =
      c.choice("activation", "Relu Elu HardSigmoid LeakyRelu Selu Sigmoid Softplus Softsign Tanh ThresholdedRelu");
  std::map<std::string, Attribute> attributes;
  for (const std::string name : {"alpha", "beta", "gamma"}) {
    if (c.has("activation_" + name)) attributes[name] = c.reals("activation_" + name);
  }
  return applied(activation, c, {x}, std::move(attributes));
}

// The fourth operand is a residual, which is added before the activation.
Value fusedConv(Call& c) {
  const Value x = plusOptional(c, translateAs("Conv", c).front(), 3);
  if (!c.has("activation")) return x;
  const std::string activation = c.choice("activation", "Relu Clip HardSigmoid HardSwish LeakyRelu Sigmoid Tanh");
  const std::map<std::string, std::vector<std::string>> parameters{
      {"Clip", {"min", "max"}}, {"HardSigmoid", {"alpha", "beta"}}, {"LeakyRelu", {"alpha"}}};
  const std::vector<double> values = c.reals("activation_params");
  std::map<std::string, Attribute> attributes;
  if (const auto names = parameters.find(activation); names != parameters.end()) {
    require(values.size() == names->second.size(), "its activation_params do not fit its activation");
    for (size_t i = 0; i < values.size(); ++i) attributes[names->second[i]] = std::vector{values[i]};
  }
  return applied(activation, c, {x}, std::move(attributes));
}

// An operator of the standard whose first `count` operands, and its result, are channels-last.
Translate channelsLast(const char* name, size_t count) {
  return [name, count](Call& c) {
    for (size_t i = 0; i < count; ++i) c.operands.at(i) = toChannelsFirst(c.raw(i));
    return toChannelsLast(translateAs(name, c).front());
  };
}

}  // namespace

void addContribLayers(Operators& table) {
  for (const char* name : {"FusedMatMul", "TransposeMatMul"}) defineContrib(table, name, fusedMatmul);
  defineContrib(table, "FusedGemm", fusedGemm);
  defineContrib(table, "GemmFastGelu",
                [](Call& c) { return make(Op::GeluTanh, {plusOptional(c, matmul(c.sizes, c[0], c[1]), 2)}); });
  defineContrib(table, "FusedConv", fusedConv);
  defineContrib(table, "NhwcConv", channelsLast("Conv", 2));
  defineContrib(table, "NhwcMaxPool", channelsLast("MaxPool", 1));
  for (const char* name : {"GatherND", "GridSample", "Trilu"})
    defineContrib(table, name, [name](Call& c) { return translateAs(name, c); });
  defineContrib(table, "LinearAttention", [](Call& c) { return translateAs("LinearAttention", c); });
  defineContrib(table, "CausalConvWithState", [](Call& c) {
    require(c.integer("ndim", 1) == 1, "only one spatial dimension is supported");
    return translateAs("CausalConvWithState", c);
  });
}

}  // namespace sol::onnx
