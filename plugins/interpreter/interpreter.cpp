// The IR's interpreter as a library that the client loads when it needs one, so that libsol itself links no IR.
#include "ir/interpreter/interpreter.h"

#include <cstring>

#include "ir/passes/passes.h"
#include "ir/wire/serialize.h"
#include "sdk/export.h"
#include "sdk/schemas/interpreter.capnp.h"
#include "sdk/wire.h"

namespace sol {
namespace {

// The interpreter keeps every node's elements, in 16 bytes each.
constexpr int64_t kMostElements = int64_t{1} << 27;

void requireSmall(const ir::Graph& graph) {
  int64_t elements = 0;
  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    int64_t count = 1;
    for (const ir::Size& size : graph[id].type.shape) count *= size.constant();
    elements += count;
    if (elements > kMostElements) fail(SOL_UNSUPPORTED, "it is too large for the interpreter");
  }
}

ir::Tensor tensorOf(const ir::Type& type, std::string_view bytes) {
  ir::Tensor tensor;
  for (const ir::Size& size : type.shape) tensor.shape.push_back(size.constant());
  for (size_t at = 0; at < bytes.size(); at += bytesOf(type.dtype)) {
    uint64_t bits = 0;
    std::memcpy(&bits, &bytes[at], bytesOf(type.dtype));
    tensor.elements.push_back(ir::Scalar::ofBits(type.dtype, bits));
  }
  return tensor;
}

void write(wire::InterpreterResult::Tensor::Builder out, const ir::Tensor& tensor, DType dtype) {
  out.setDtype(static_cast<wire::DType>(dtype));
  fillList(out.initShape(tensor.shape.size()), tensor.shape);
  auto elements = out.initElements(tensor.elements.size() * bytesOf(dtype));
  for (size_t i = 0; i < tensor.elements.size(); ++i) {
    const uint64_t bits = tensor.elements[i].bits(dtype);
    std::memcpy(&elements[i * bytesOf(dtype)], &bits, bytesOf(dtype));
  }
}

std::string interpret(std::string_view bytes) {
  const Decoded<wire::InterpreterRequest> request(bytes);
  const ir::Graph graph = ir::fromBytes(viewOf(request->getGraph()));
  requireSmall(ir::decompose(graph, {}));
  std::vector<ir::Tensor> inputs;
  for (const auto elements : request->getInputs())
    inputs.push_back(tensorOf(graph[graph.inputs().at(inputs.size()).node].type, viewOf(elements)));
  const std::optional<std::vector<ir::Tensor>> made = ir::interpret(graph, inputs, {});
  if (!made) fail(SOL_INVALID, "an index is out of range");
  return encode<wire::InterpreterResult>([&](auto out) {
    auto outputs = out.initOutputs(made->size());
    for (unsigned i = 0; i < outputs.size(); ++i)
      write(outputs[i], (*made)[i], graph[graph.outputs()[i].node].type.dtype);
  });
}

}  // namespace
}  // namespace sol

// It exports the table of a framework plugin, because that has what it needs: one call from bytes to bytes.
const SolFrameworkPlugin* sol_framework_plugin() {
  static const SolFrameworkPlugin table{{sizeof(SolFrameworkPlugin), SOL_ABI_VERSION, "interpreter", SOL_VERSION},
                                        sol::exported<sol::interpret>};
  return &table;
}
