#include "client/model.h"

#include <algorithm>

#include "client/kit.h"
#include "sdk/determinism.h"
#include "sdk/installation.h"
#include "sdk/text.h"

namespace sol::client {
namespace {

namespace fs = std::filesystem;

bool hasPlugin(std::string_view kind, const std::string& name) {
  return name.find('/') == std::string::npos && std::ranges::any_of(pluginFolders(), [&](const fs::path& folder) {
           std::error_code ignored;
           return fs::exists(folder / fmt::format("sol_{}_{}.so", kind, name), ignored);
         });
}

std::vector<int64_t> stridesOf(const std::vector<int64_t>& shape) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return strides;
}

}  // namespace

Model Model::open(const fs::path& path) {
  const std::string ending = path.has_extension() ? path.extension().string().substr(1) : "";
  const bool hasReader = hasPlugin("reader", ending);
  if (!hasReader && hasPlugin("framework", ending)) {
    if (std::error_code error; fs::file_size(path, error) > kMaxFrameBytes && !error)
      fail(SOL_INVALID, "{} is past the limit of {} bytes", path.string(), kMaxFrameBytes);
    return {ending, path.filename(), nullptr, contentsOf(path)};
  }
  std::shared_ptr<flow::Flow> flow = flow::Flow::open(hasReader ? ending : "onnx", path);
  return {flow->framework, flow->name, flow};
}

Model Model::read(const std::string& framework, std::string_view bytes) {
  if (!hasPlugin("reader", framework)) return {framework, framework + " model", nullptr, std::string(bytes)};
  std::shared_ptr<flow::Flow> flow = flow::Flow::read(framework, bytes);
  return {framework, flow->name, flow};
}

CompileRequest Model::settings() const {
  return {.framework = framework, .name = printable(name), .determinism = kConvNonDeterministic | kConvTf32};
}

flow::PlanRequest requestFor(const Model& model, std::span<const flow::Array> inputs) {
  flow::PlanRequest request{model.bytes};
  for (const flow::Array& x : inputs)
    request.dimensions.insert(request.dimensions.end(), x.shape.begin(), x.shape.end());
  return request;
}

std::vector<flow::Array> runWhole(const Offload& plan, std::span<const flow::Array> inputs) {
  std::vector<std::vector<int64_t>> strides;
  std::vector<TensorView> views;
  std::vector<std::string> types;
  for (const flow::Array& x : inputs) {
    views.push_back({x.data.get(), x.dtype, x.shape, strides.emplace_back(stridesOf(x.shape))});
    types.push_back(x.text());
  }
  const std::optional<Executable::Sizes> sizes = plan.bind(views);
  if (!sizes) fail(SOL_INVALID, "the model does not take {}", fmt::join(types, ", "));
  std::vector<flow::Array> tensors(inputs.begin(), inputs.end());
  for (size_t i = 0; i < plan.outputCount(); ++i) {
    const Layout layout = plan.outputLayout(i, *sizes);
    if (!plan.fits(tensors.size(), {nullptr, layout.dtype, layout.shape, stridesOf(layout.shape)}, *sizes))
      fail(SOL_UNSUPPORTED, "output {} is not in row-major order", i);
    tensors.push_back(flow::Array::blank(layout.dtype, layout.shape));
  }
  std::vector<void*> addresses;
  std::vector<Operand> operands;
  operands.reserve(tensors.size());
  for (const flow::Array& x : tensors) operands.push_back({addresses.emplace_back(x.data.get())});
  const std::span all(operands);
  if (!(plan.offloads() ? plan.offloadStage(0, *sizes, all.first(inputs.size()), all.subspan(inputs.size()))
                        : plan.run(*sizes, addresses)))
    fail(SOL_INVALID, "an index is out of range");
  return {tensors.begin() + std::ssize(inputs), tensors.end()};
}

}  // namespace sol::client
