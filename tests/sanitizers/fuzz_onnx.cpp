// An ONNX file's whole way into the plugin's parser, or that parser alone if the input is JSON.
#include <algorithm>

#include "client/program/request.h"
#include "plugins/frameworks/common/table.h"
#include "support/host/reader.h"
#include "tests/sanitizers/parsers.h"

namespace {

using sol::program::Array;
using sol::program::Program;

constexpr size_t kMostBytes = 1 << 20;

std::shared_ptr<Program> programOf(std::string_view bytes) {
  using Memory = std::vector<std::shared_ptr<char>>;
  Memory memory;
  const SolStorage storage{sizeof(SolStorage), &memory, [](void* all, size_t count) -> void* {
                             if (count > kMostBytes) return nullptr;
                             return static_cast<Memory*>(all)->emplace_back(sol::program::allocate(count)).get();
                           }};
  const std::string json = sol::callPlugin(sol_reader_plugin()->read, sol::borrow(bytes), nullptr, &storage);
  return Program::parse("onnx", json, memory);
}

// What an earlier segment would have made is a matrix of zeros.
void parseSegments(const Program& program) {
  std::vector<Array> values(program.values, Array::zeros(sol::DType::F32, {2, 3}));
  for (const sol::program::Stored& stored : program.stored) values[stored.id] = stored.array;
  for (const sol::program::Port& port : program.inputs) {
    std::vector<int64_t> shape;
    for (const auto& [size, name] : port.shape.value_or(std::vector<sol::program::Port::Dimension>(1)))
      shape.push_back(size < 0 ? 2 : std::min<int64_t>(size, 8));
    shape.resize(std::min<size_t>(shape.size(), 6));
    values[port.id] = Array::zeros(port.dtype, shape);
  }
  const sol::program::Schedule schedule(program, {}, sol::program::Lowering::Usual);
  for (const sol::program::Segment& segment : schedule.segments) {
    std::vector<Array> inputs;
    inputs.reserve(segment.inputs.size());
    for (const sol::program::Segment::Input& input : segment.inputs) inputs.push_back(values[input.id]);
    sol::fuzzing::parse(sol::program::Signature(segment, inputs, nullptr).request(segment).model);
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
    bytes.starts_with('{') ? sol::fuzzing::parse(bytes) : parseSegments(*programOf(bytes));
  } catch (const sol::Error& error) {
    if (std::strlen(error.what()) == 0) throw;
  }
  return 0;
}
