#include "client/program/model.h"

#include <algorithm>

#include "client/remote/runtime_files.h"
#include "sdk/determinism.h"
#include "support/host/installation.h"
#include "support/text/text.h"

namespace sol::client {
namespace {

namespace fs = std::filesystem;

bool hasPlugin(std::string_view kind, const std::string& name) {
  return name.find('/') == std::string::npos && std::ranges::any_of(pluginFolders(), [&](const fs::path& folder) {
           std::error_code ignored;
           return fs::exists(folder / fmt::format("sol_{}_{}.so", kind, name), ignored);
         });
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
  std::shared_ptr<program::Program> program = program::Program::open(hasReader ? ending : "onnx", path);
  return {program->framework, program->name, program};
}

Model Model::read(const std::string& framework, std::string_view bytes) {
  if (!hasPlugin("reader", framework)) return {framework, framework + " model", nullptr, std::string(bytes)};
  std::shared_ptr<program::Program> program = program::Program::read(framework, bytes);
  return {framework, program->name, program};
}

CompileRequest Model::settings() const {
  return {.framework = framework, .name = printable(name), .determinism = kConvNonDeterministic | kConvTf32};
}

NetworkRequest requestFor(const Model& model, std::span<const program::Array> inputs) {
  NetworkRequest request{model.bytes};
  for (const program::Array& x : inputs)
    request.dimensions.insert(request.dimensions.end(), x.shape.begin(), x.shape.end());
  return request;
}

std::vector<program::Array> runWhole(const Executable& executable, std::span<const program::Array> inputs) {
  const std::vector<SolView> views = viewsOf(inputs);
  const std::optional<PlanSizes> sizes = executable.bind(views);
  if (!sizes) {
    std::vector<std::string> types(inputs.size());
    std::ranges::transform(inputs, types.begin(), &program::Array::text);
    fail(SOL_INVALID, "the model does not take {}", fmt::join(types, ", "));
  }
  const FlatPlan& plan = executable.plan();
  std::vector<program::Array> outputs;
  for (const int32_t buffer : plan.items(plan.stages().front().outputs)) {
    const Layout layout = plan.layoutOf(buffer, *sizes);
    if (!executable.fits(buffer, outputs.emplace_back(program::Array::blank(layout.dtype, layout.shape)).view(),
                         *sizes))
      fail(SOL_UNSUPPORTED, "output {} is not in row-major order", outputs.size() - 1);
  }
  if (!executable.run(0, *sizes, views, viewsOf(std::span<const program::Array>(outputs))))
    fail(SOL_INVALID, "an index is out of range");
  return outputs;
}

}  // namespace sol::client
