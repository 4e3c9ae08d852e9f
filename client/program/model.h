// A model that the C API or solctl has read, without Python.
#pragma once

#include "client/plans/plan_source.h"
#include "client/program/runner.h"

namespace sol::client {

struct Model {
  // The file's extension selects the framework. An unknown extension means ONNX.
  static Model open(const std::filesystem::path& path);
  static Model read(const std::string& framework, std::string_view bytes);

  // The default compile settings, with PyTorch's default fast-math flags.
  CompileRequest settings() const;

  std::string framework;
  std::string name;
  std::shared_ptr<program::Program> program;
  // Set in place of `program` if the framework has no reader: the bytes that its plugin parses into one network.
  std::string bytes;
};

// requestFor and runWhole are for a model without a program, which is one plan.
NetworkRequest requestFor(const Model& model, std::span<const program::Array> inputs);
std::vector<program::Array> runWhole(const Executable& executable, std::span<const program::Array> inputs);

}  // namespace sol::client
