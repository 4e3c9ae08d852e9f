/* The C API on the model that its argument names, which takes float32[batch, 3]. Prints results, and then failures. */
#include <sol/sol.h>
#include <stdio.h>

static void show(SolStatus status) { printf("%d %s\n", (int)status, status == SOL_OK ? "" : sol_last_error()); }

int main(int argc, char** argv) {
  SolGraph* graph = NULL;
  SolNetwork* network = NULL;
  if (argc != 2 || sol_graph_load(argv[1], &graph) || sol_network_create(graph, NULL, &network)) {
    fprintf(stderr, "%s\n", sol_last_error());
    return 1;
  }
  SolValue value = SOL_NO_VALUE;
  const SolStatus added = sol_graph_add_output(graph, "more", 0);
  sol_graph_free(graph);
  show(added);

  /* Two rows, which lie in column-major order after one more number. */
  float numbers[] = {99, 1, 4, 2, 5, 3, 6};
  int64_t shape[] = {2, 3};
  int64_t strides[] = {1, 2};
  DLTensor x = {numbers, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, strides, sizeof(float)};
  DLManagedTensor* y = NULL;
  show(sol_network_compile(network, &x, 1));
  show(sol_network_run(network, &x, 1, &y, 1));
  printf("%s %s %d", sol_network_input_name(network, 0), sol_network_output_name(network, 0),
         (int)sol_network_counter(network, "networks_compiled"));
  for (int i = 0; i < y->dl_tensor.shape[0] * y->dl_tensor.shape[1]; ++i) printf(" %g", ((float*)y->dl_tensor.data)[i]);
  printf(" strides %d %d\n", (int)y->dl_tensor.strides[0], (int)y->dl_tensor.strides[1]);
  y->deleter(y);

  show(sol_network_run(network, &x, 1, &y, 2));
  show(sol_network_run(network, NULL, 1, &y, 1));
  shape[1] = 2;
  show(sol_network_run(network, &x, 1, &y, 1));
  x.device.device_type = kDLCUDA;
  show(sol_network_run(network, &x, 1, &y, 1));
  sol_network_free(network);

  sol_graph_create("built", 21, &graph);
  sol_graph_add_input(graph, "x", x.dtype, shape, 2, &value);
  show(sol_graph_add_node(graph, "Relu", &(SolValue){7}, 1, NULL, &value, 1));
  show(sol_graph_add_node(graph, "Relu", &value, 1, "{", &value, 1));
  show(sol_network_create(graph, NULL, &network));
  sol_graph_add_node(graph, "Frobnicate", &value, 1, NULL, &value, 1);
  sol_graph_add_output(graph, "y", value);
  show(sol_network_create(graph, NULL, &network));
  sol_graph_free(graph);
  return 0;
}
