#include <algorithm>

#include "client/program/request.h"
#include "sdk/schemas/interpreter.capnp.h"
#include "sdk/wire.h"
#include "support/host/reader.h"

namespace sol::program {
namespace {

// A Cap'n Proto list cannot be longer, and the interpreter would refuse such a tensor too.
constexpr int64_t kMostBytes = int64_t{1} << 28;

std::string callLibrary(const std::string& file, std::string_view request) {
  return callPlugin(loadFramework(pluginPath(file)).parse, borrow(request));
}

}  // namespace

std::string translate(const std::string& framework, const Segment& segment, std::span<const Array> inputs) {
  Signature signature(segment, inputs, nullptr);
  for (Array& x : signature.examples) x.labels = nullptr;  // All sizes are fixed.
  for (Signature::Contents& contents : signature.contents) std::ranges::fill(contents.labels, kSteady);
  return callLibrary(fmt::format("sol_framework_{}.so", framework), signature.request(segment).model);
}

std::vector<Array> interpret(const std::string& framework, const Segment& segment, std::span<const Array> inputs) {
  if (std::ranges::any_of(inputs, [](const Array& x) { return x.bytes() > kMostBytes; }))
    fail(SOL_UNSUPPORTED, "it is too large for the interpreter");
  const std::string graph = translate(framework, segment, inputs);
  const std::string request = encode<wire::InterpreterRequest>([&](auto out) {
    out.setGraph(dataOf(graph));
    auto list = out.initInputs(inputs.size());
    for (unsigned i = 0; i < list.size(); ++i)
      list.set(i, dataOf({inputs[i].data.get(), static_cast<size_t>(inputs[i].bytes())}));
  });
  const Decoded<wire::InterpreterResult> result(callLibrary("sol_interpreter.so", request));
  std::vector<Array> outputs;
  for (const auto tensor : result->getOutputs()) {
    outputs.push_back(Array::blank(static_cast<DType>(tensor.getDtype()), vectorOf<int64_t>(tensor.getShape())));
    std::ranges::copy(viewOf(tensor.getElements()), outputs.back().data.get());
  }
  return outputs;
}

}  // namespace sol::program
