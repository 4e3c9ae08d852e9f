#include "client/flow/interpretation.h"

#include <algorithm>
#include <cstring>

#include "client/flow/request.h"
#include "ir/interpreter.h"
#include "ir/passes/passes.h"
#include "ir/serialize.h"
#include "sdk/reader.h"

namespace sol::flow {
namespace {

// The interpreter keeps every node's elements, in 16 bytes each.
constexpr int64_t kMostElements = int64_t{1} << 27;

ir::Tensor tensorOf(const Array& x) {
  ir::Tensor tensor{x.shape, {}};
  const int width = bytesOf(x.dtype);
  for (int64_t i = 0; i < x.count(); ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, x.data.get() + i * width, width);
    tensor.elements.push_back(ir::Scalar::ofBits(x.dtype, bits));
  }
  return tensor;
}

Array arrayOf(const ir::Tensor& tensor, DType dtype) {
  Array x = Array::blank(dtype, tensor.shape);
  const int width = bytesOf(dtype);
  for (int64_t i = 0; i < x.count(); ++i) {
    const uint64_t bits = tensor.elements[i].bits(dtype);
    std::memcpy(x.data.get() + i * width, &bits, width);
  }
  return x;
}

void requireSmall(const ir::Graph& graph) {
  int64_t elements = 0;
  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    int64_t count = 1;
    for (const ir::Size& size : graph[id].type.shape) count *= size.constant();
    elements += count;
    if (elements > kMostElements) fail(SOL_UNSUPPORTED, "it is too large for the interpreter");
  }
}

}  // namespace

std::vector<Array> interpret(const std::string& framework, const Segment& segment, std::span<const Array> inputs) {
  Signature signature(segment, inputs, nullptr);
  for (Array& x : signature.examples) x.labels = nullptr;  // All sizes are fixed.
  for (Signature::Contents& contents : signature.contents) std::ranges::fill(contents.labels, kSteady);
  const SolFrameworkPlugin& plugin = loadFramework(pluginPath(fmt::format("sol_framework_{}.so", framework)));
  const ir::Graph graph = ir::fromBytes(callPlugin(plugin.parse, borrow(signature.request(segment).model)));
  requireSmall(ir::decompose(graph, {}));
  std::vector<ir::Tensor> tensors;
  tensors.reserve(inputs.size());
  for (const Array& x : inputs) tensors.push_back(tensorOf(x));
  const std::optional<std::vector<ir::Tensor>> made = ir::interpret(graph, tensors, {});
  if (!made) fail(SOL_INVALID, "an index is out of range");
  std::vector<Array> outputs;
  outputs.reserve(made->size());
  for (size_t i = 0; i < made->size(); ++i)
    outputs.push_back(arrayOf((*made)[i], graph[graph.outputs()[i].node].type.dtype));
  return outputs;
}

}  // namespace sol::flow
