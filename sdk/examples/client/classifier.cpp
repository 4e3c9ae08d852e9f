// Builds softmax(x W + b), and runs it at two batch sizes with one compile.
#include <cstdio>
#include <sol/sol.hpp>

int main() try {
  using namespace sol::api;
  const std::vector<float> weights{1, -1, 0, 2, -1, 0};
  const std::vector<float> biases{0.5F, 0};
  const std::vector<int64_t> weightsShape{3, 2};
  const std::vector<int64_t> biasesShape{2};

  Graph graph("classifier", 21);
  const SolValue x = graph.input("x", kFloat32, {SOL_VARIABLE(0), 3});
  const SolValue scores = graph.node("Gemm", {x, graph.constant(view(weights.data(), kFloat32, weightsShape)),
                                              graph.constant(view(biases.data(), kFloat32, biasesShape))});
  graph.output("chances", graph.node("Softmax", {scores}, R"({"axis": -1})"));

  Network network(graph);
  const std::vector<float> features{1, 2, 3, 0, 0, 0};
  for (const int64_t batch : {1, 2}) {
    const std::vector<int64_t> shape{batch, 3};
    const std::vector<Tensor> results = network.run({view(features.data(), kFloat32, shape)});
    const auto* chances = static_cast<const float*>(results[0]->dl_tensor.data);
    for (int64_t row = 0; row < batch; ++row) std::printf("%.4f %.4f\n", chances[2 * row], chances[2 * row + 1]);
  }
  std::printf("requests: %d\n",
              static_cast<int>(network.counter("networks_compiled") + network.counter("network_hits")));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
