// An ONNX file's whole way into the plugin's parser, or that parser alone if the input is JSON.
#include <algorithm>

#include "client/flow/request.h"
#include "plugins/frameworks/common/table.h"
#include "sdk/reader.h"
#include "tests/sanitizers/parsers.h"

namespace {

using sol::flow::Array;
using sol::flow::Flow;

constexpr size_t kMostBytes = 1 << 20;

std::shared_ptr<Flow> flowOf(std::string_view bytes) {
  using Memory = std::vector<std::shared_ptr<char>>;
  Memory memory;
  const SolStorage storage{sizeof(SolStorage), &memory, [](void* all, size_t count) -> void* {
                             if (count > kMostBytes) return nullptr;
                             return static_cast<Memory*>(all)->emplace_back(sol::flow::allocate(count)).get();
                           }};
  const std::string json = sol::callPlugin(sol_reader_plugin()->read, sol::borrow(bytes), nullptr, &storage);
  return Flow::parse("onnx", json, memory);
}

// What an earlier segment would have made is a matrix of zeros.
void parseSegments(const Flow& flow) {
  std::vector<Array> values(flow.values, Array::zeros(sol::DType::F32, {2, 3}));
  for (const sol::flow::Stored& stored : flow.stored) values[stored.id] = stored.array;
  for (const sol::flow::Port& port : flow.inputs) {
    std::vector<int64_t> shape;
    for (const auto& [size, name] : port.shape.value_or(std::vector<sol::flow::Port::Dimension>(1)))
      shape.push_back(size < 0 ? 2 : std::min<int64_t>(size, 8));
    shape.resize(std::min<size_t>(shape.size(), 6));
    values[port.id] = Array::zeros(port.dtype, shape);
  }
  const sol::flow::Schedule schedule(flow, {});
  for (const sol::flow::Segment& segment : schedule.segments) {
    std::vector<Array> inputs;
    inputs.reserve(segment.inputs.size());
    for (const sol::flow::Segment::Input& input : segment.inputs) inputs.push_back(values[input.id]);
    sol::fuzzing::parse(sol::flow::Signature(segment, inputs, nullptr).request(segment).model);
  }
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t most, unsigned seed) {
  static const std::vector<std::string> names = sol::fuzzing::namesIn(sol::frontend::operators());
  return sol::fuzzing::mutateJson(data, size, most, seed, names);
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const std::string_view bytes(data, size);
  try {
    bytes.starts_with('{') ? sol::fuzzing::parse(bytes) : parseSegments(*flowOf(bytes));
  } catch (const sol::Error& error) {
    if (std::strlen(error.what()) == 0) throw;
  }
  return 0;
}
