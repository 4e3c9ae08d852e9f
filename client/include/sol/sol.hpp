// A C++17 wrapper for sol.h, with owning handles, and exceptions for failures.
#pragma once

#include <sol/sol.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace sol::api {

class Error : public std::runtime_error {
 public:
  explicit Error(SolStatus status) : std::runtime_error(sol_last_error()), status_(status) {}
  SolStatus status() const { return status_; }

 private:
  SolStatus status_;
};

inline void check(SolStatus status) {
  if (status != SOL_OK) throw Error(status);
}

inline constexpr DLDataType kFloat32{kDLFloat, 32, 1};
inline constexpr DLDataType kInt64{kDLInt, 64, 1};

// A row-major view of the caller's memory. It borrows the shape too.
inline DLTensor view(const void* data, DLDataType dtype, const std::vector<int64_t>& shape) {
  return {const_cast<void*>(data),
          {kDLCPU, 0},
          static_cast<int>(shape.size()),
          dtype,
          const_cast<int64_t*>(shape.data()),
          nullptr,
          0};
}
DLTensor view(const void* data, DLDataType dtype, std::vector<int64_t>&& shape) = delete;

struct Release {
  void operator()(SolGraph* graph) const { sol_graph_free(graph); }
  void operator()(SolNetwork* network) const { sol_network_free(network); }
  void operator()(DLManagedTensor* tensor) const { tensor->deleter(tensor); }
};

using Tensor = std::unique_ptr<DLManagedTensor, Release>;

class Graph {
 public:
  Graph(const std::string& name, int opset) : Graph(made(sol_graph_create, name.c_str(), opset)) {}
  static Graph load(const std::string& path) { return Graph(made(sol_graph_load, path.c_str())); }
  static Graph parse(const std::string& framework, const std::string& bytes) {
    return Graph(made(sol_graph_parse, framework.c_str(), bytes.data(), bytes.size()));
  }

  SolValue input(const std::string& name, DLDataType dtype, const std::vector<int64_t>& shape) {
    SolValue value = SOL_NO_VALUE;
    check(sol_graph_add_input(get(), name.c_str(), dtype, shape.data(), shape.size(), &value));
    return value;
  }

  SolValue constant(const DLTensor& tensor) {
    SolValue value = SOL_NO_VALUE;
    check(sol_graph_add_constant(get(), &tensor, &value));
    return value;
  }

  std::vector<SolValue> node(const std::string& op, const std::vector<SolValue>& inputs, const std::string& attributes,
                             size_t results) {
    std::vector<SolValue> outputs(results);
    check(sol_graph_add_node(get(), op.c_str(), inputs.data(), inputs.size(), attributes.c_str(), outputs.data(),
                             results));
    return outputs;
  }

  SolValue node(const std::string& op, const std::vector<SolValue>& inputs, const std::string& attributes = "{}") {
    return node(op, inputs, attributes, 1).front();
  }

  void output(const std::string& name, SolValue value) { check(sol_graph_add_output(get(), name.c_str(), value)); }

  SolGraph* get() const { return graph_.get(); }

 private:
  explicit Graph(SolGraph* graph) : graph_(graph) {}

  template <class Function, class... Arguments>
  static SolGraph* made(Function function, Arguments... arguments) {
    SolGraph* graph = nullptr;
    check(function(arguments..., &graph));
    return graph;
  }

  std::unique_ptr<SolGraph, Release> graph_;
};

class Network {
 public:
  explicit Network(const Graph& graph, SolNetworkOptions options = {}) {
    options.struct_size = sizeof options;
    SolNetwork* network = nullptr;
    check(sol_network_create(graph.get(), &options, &network));
    network_.reset(network);
  }

  void compile(const std::vector<DLTensor>& inputs) { check(sol_network_compile(get(), inputs.data(), inputs.size())); }

  std::vector<Tensor> run(const std::vector<DLTensor>& inputs) {
    if (sol_network_output_name(get(), 0) == nullptr) compile(inputs);
    std::vector<DLManagedTensor*> outputs;
    while (sol_network_output_name(get(), outputs.size()) != nullptr) outputs.push_back(nullptr);
    check(sol_network_run(get(), inputs.data(), inputs.size(), outputs.data(), outputs.size()));
    return {outputs.begin(), outputs.end()};
  }

  int64_t counter(const std::string& name) const { return sol_network_counter(get(), name.c_str()); }

  SolNetwork* get() const { return network_.get(); }

 private:
  std::unique_ptr<SolNetwork, Release> network_;
};

}  // namespace sol::api
