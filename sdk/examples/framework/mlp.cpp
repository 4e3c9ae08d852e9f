// An example framework plugin. Its models are text, with a layer on each line: see digits.mlp.
//
// A plugin only translates. Fusion, layouts, gradients, tuning and every device come with the graph.
#include <charconv>
#include <map>
#include <sstream>

#include "ir/core/value.h"
#include "ir/wire/serialize.h"
#include "sdk/export.h"

namespace {

using namespace sol;
using ir::Op;
using ir::Size;
using ir::Value;

constexpr int64_t kMostFeatures = 1 << 20;

class Parser {
 public:
  // Its input comes from any user of the machine, so whatever is wrong with it is an error and never a crash.
  std::string parse(std::string_view text) {
    std::istringstream lines{std::string(text)};
    int number = 0;
    for (std::string line; std::getline(lines, line);) {
      ++number;
      std::istringstream words(line.substr(0, line.find('#')));
      std::string layer;
      std::string argument;
      std::string extra;
      words >> layer >> argument >> extra;
      try {
        if (!extra.empty()) fail(SOL_INVALID, "\"{:.40}\" is one word too many", extra);
        if (!layer.empty()) add(layer, argument);
      } catch (const Error& error) {
        fail(error.status(), "line {}: {}", number, error.what());
      }
    }
    if (x_.graph == nullptr) fail(SOL_INVALID, "the model is empty");
    if (!skipped_.empty()) fail(SOL_INVALID, "a residual block has no end");
    graph_.addOutput(x_.id, {0, 1});
    return ir::toBytes(graph_);
  }

 private:
  void add(const std::string& layer, const std::string& argument) {
    static const std::map<std::string, Op> kActivations{
        {"gelu", Op::Gelu}, {"relu", Op::Relu}, {"sigmoid", Op::Sigmoid}, {"tanh", Op::Tanh}};
    if ((layer == "input") != (x_.graph == nullptr)) fail(SOL_INVALID, "a model starts with its one input");
    if (layer == "input") {
      // A symbol makes the batch variable, so one plan serves every size.
      x_ = input({Size::symbol(0), features(argument)}, false);
    } else if (layer == "dense") {
      dense(features(argument));
    } else if (!argument.empty()) {
      fail(SOL_INVALID, "\"{:.40}\" takes no number", layer);
    } else if (kActivations.contains(layer)) {
      x_ = ir::make(kActivations.at(layer), {x_});
    } else if (layer == "softmax") {
      // Composites stay whole on devices that have a kernel for them, and are decomposed for the others.
      x_ = ir::make(Op::Softmax, {x_}, {1});
    } else if (layer == "normalize") {
      x_ = ir::make(Op::Normalize, {x_, ir::number(x_, 1e-5)}, {1});
    } else if (layer == "residual") {
      skipped_.push_back(x_);
    } else if (layer == "end") {
      endResidual();
    } else {
      fail(SOL_UNSUPPORTED, "there is no layer \"{:.40}\"", layer);
    }
  }

  static Size features(const std::string& word) {
    int64_t count = 0;
    const char* const end = word.data() + word.size();
    if (std::from_chars(word.data(), end, count).ptr != end || count < 1 || count > kMostFeatures)
      fail(SOL_INVALID, "\"{:.40}\" is not a number of features from 1 to {}", word, kMostFeatures);
    return count;
  }

  // Weights are inputs too. Their values stay in the client, and models that differ only in those share a plan.
  Value input(const ir::Shape& shape, bool parameter) {
    return {&graph_,
            graph_.addInput({DType::F32, shape}, ir::axesBetween(0, static_cast<int>(shape.size())), parameter)};
  }

  void dense(const Size& outputs) {
    const Value weights = input({outputs, x_.shape()[1]}, true);
    const Value biases = input({outputs}, true);
    x_ = ir::make(Op::Matmul, {x_, ir::transpose(weights, 0, 1)}) + biases;
  }

  void endResidual() {
    if (skipped_.empty()) fail(SOL_INVALID, "there is no residual block to end");
    const Value before = skipped_.back();
    skipped_.pop_back();
    if (before.shape() != x_.shape())
      fail(SOL_INVALID, "the block takes {} features, and makes {}", before.shape()[1].text(), x_.shape()[1].text());
    x_ = before + x_;
  }

  ir::Graph graph_;
  Value x_{};
  std::vector<Value> skipped_;
};

std::string parse(std::string_view text) { return Parser().parse(text); }

}  // namespace

// `exported` turns exceptions into statuses, since none may cross the ABI.
const SolFrameworkPlugin* sol_framework_plugin() {
  static const SolFrameworkPlugin table{{sizeof(SolFrameworkPlugin), SOL_ABI_VERSION, "mlp", "1.0"},
                                        sol::exported<parse>};
  return &table;
}
