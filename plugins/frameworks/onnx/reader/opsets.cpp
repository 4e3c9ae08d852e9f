// The opsets that SOL reads. The plugin knows each operator from opset 7 on, and most meant the same before that.
#include "plugins/frameworks/onnx/reader/conversion.h"
#include "sdk/error.h"

namespace sol::onnx {
namespace {

constexpr int64_t kOldestOfPlugin = 7;

// The oldest opset in which the operator has the inputs, the defaults and the meaning that it has in opset 7.
int64_t oldestOpsetOf(const std::string& op, bool isInTestMode) {
  if (op == "BatchNormalization" || op == "Dropout") return isInTestMode ? 1 : kOldestOfPlugin;
  const std::map<std::string_view, int64_t> changes{
      {"GlobalLpPool", 2}, {"LpPool", 2}, {"Pad", 2}, {"Split", 2}, {"Concat", 4}, {"Reshape", 5}, {"Cast", 6},
      {"Selu", 6},         {"Tile", 6},   {"GRU", 7}, {"LSTM", 7},  {"PRelu", 7},  {"RNN", 7},     {"Upsample", 7}};
  return changes.contains(op) ? changes.at(op) : 1;
}

}  // namespace

Conversion::Use Conversion::upgraded(Use use, int64_t version) {
  if (version < 1 || version > kNewestOpset) {
    fail(SOL_UNSUPPORTED, "it has opset {}, and SOL reads 1 to {}; onnx.version_converter may help", version,
         kNewestOpset);
  }
  if (version >= kOldestOfPlugin) return use;
  if (const int64_t oldest = oldestOpsetOf(use.op, use.integer("is_test", 0) != 0); version < oldest) {
    fail(SOL_UNSUPPORTED,
         "it has opset {}, and SOL reads {:.80} \"{:.200}\" from {} on; onnx.version_converter may help", version,
         use.op, use.name, oldest);
  }
  if (use.attributes.contains("broadcast") && use.integer("broadcast", 0) == 0) use.attributes.erase("axis");
  for (const char* const retired : {"broadcast", "consumed_inputs", "is_test"}) use.attributes.erase(retired);
  return use;
}

}  // namespace sol::onnx
