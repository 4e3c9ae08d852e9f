#include "plugins/frameworks/onnx/reader/conversion.h"
#include "plugins/frameworks/onnx/reader/formats.h"
#include "sdk/export.h"

namespace sol::onnx {
namespace {

constexpr uint32_t kIrVersion = 1;
constexpr uint32_t kGraph = 7;
constexpr uint32_t kImports = 8;

std::string read(std::string_view bytes, const char* path, const SolStorage& storage) {
  // Every writer starts with the version.
  const bool startsWell = bytes.size() > 1 && bytes[0] == kIrVersion << 3U && bytes[1] > 0;
  const std::string_view other = startsWell ? "" : otherFormat(bytes);
  if (!other.empty()) fail(SOL_INVALID, "not an ONNX model: it is {}", other);
  bool whole = false;
  try {
    const Message model(bytes);
    whole = true;
    if (!model.has(kGraph) || !model.has(kImports)) {
      fail(SOL_INVALID, "{}: it has no {}", startsWell ? "truncated, or not an ONNX model" : "not an ONNX model",
           model.has(kGraph) ? "operator set" : "graph");
    }
    return Conversion(path == nullptr ? "" : path, storage)
        .run(model)
        .dump(-1, ' ', false, Json::error_handler_t::replace);
  } catch (const Message::Malformed& fault) {
    if (startsWell && fault.cutShort && !whole)
      fail(SOL_INVALID, "truncated: it ends after {} bytes, in the middle of the model", bytes.size());
    fail(SOL_INVALID, "{}", startsWell ? "a damaged ONNX model" : "not an ONNX model");
  } catch (const Json::exception& error) {
    fail(SOL_INVALID, "a damaged ONNX model: {}", error.what());
  }
}

}  // namespace
}  // namespace sol::onnx

const SolReaderPlugin* sol_reader_plugin() {
  static const SolReaderPlugin table{
      {sizeof(SolReaderPlugin), SOL_ABI_VERSION, "onnx", SOL_VERSION},
      [](SolBytes model, const char* path, const SolStorage* storage, const SolSink* program) {
        return sol::guarded(program,
                            [&] { sol::writeTo(program, sol::onnx::read({model.data, model.size}, path, *storage)); });
      }};
  return &table;
}
