// A model that a program without Python has read.
#pragma once

#include "client/flow/network.h"
#include "client/plan_source.h"

namespace sol::client {

struct Model {
  // A file's ending names its framework. With any other, it is ONNX.
  static Model open(const std::filesystem::path& path);
  static Model read(const std::string& framework, std::string_view bytes);

  // With the liberties that PyTorch takes by default.
  CompileRequest settings() const;

  std::string framework;
  std::string name;
  std::shared_ptr<flow::Flow> flow;
  // In place of a flow, if the framework has no reader: what its plugin parses. The inputs are then the graph's own.
  std::string bytes;
};

// For such a model, which is one plan.
flow::PlanRequest requestFor(const Model& model, std::span<const flow::Array> inputs);
std::vector<flow::Array> runWhole(const Offload& plan, std::span<const flow::Array> inputs);

}  // namespace sol::client
