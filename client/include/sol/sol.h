/* SOL's client API: build or load a graph, have the daemon compile it, and run it on DLPack tensors.
 *
 * A function that fails leaves its results unchanged, and its message in sol_last_error(). A graph is for one thread at
 * a time, and a network for any number at once. Tensors are in host memory, whichever device does the work.
 */
#ifndef SOL_SOL_H
#define SOL_SOL_H

#include <dlpack/dlpack.h>
#include <sol/plugin.h>

#ifdef __cplusplus
extern "C" {
#endif

SOL_EXPORT const char* sol_version(void);
/* The message of this thread's last failure. It is valid until the thread's next failure. */
SOL_EXPORT const char* sol_last_error(void);

/* DLPack's code for booleans, which its header names only from 0.8 on. */
#define SOL_DL_BOOL 6

typedef struct SolGraph SolGraph;

/* The file's extension selects the framework plugin. A file with an unknown extension is read as ONNX. */
SOL_EXPORT SolStatus sol_graph_load(const char* path, SolGraph** graph);
/* Like sol_graph_load, from a file's contents in memory. */
SOL_EXPORT SolStatus sol_graph_parse(const char* framework, const void* bytes, size_t size, SolGraph** graph);
/* Creates an empty graph, to be built from ONNX operators as `opset` defines them. */
SOL_EXPORT SolStatus sol_graph_create(const char* name, int opset, SolGraph** graph);
SOL_EXPORT void sol_graph_free(SolGraph* graph);

/* A tensor of a graph that is being built. */
typedef int32_t SolValue;
#define SOL_NO_VALUE (-1) /* For an optional input that is left out. */
/* A size that may differ from call to call. Sizes with the same number are equal. */
#define SOL_VARIABLE(number) (-1 - (int64_t)(number))

SOL_EXPORT SolStatus sol_graph_add_input(SolGraph* graph, const char* name, DLDataType dtype, const int64_t* shape,
                                         size_t rank, SolValue* value);
/* It copies the tensor. */
SOL_EXPORT SolStatus sol_graph_add_constant(SolGraph* graph, const DLTensor* tensor, SolValue* value);
/* `attributes` is a JSON object such as {"axis": -1}, or null. A dtype goes by a name such as "f32" or "i64". */
SOL_EXPORT SolStatus sol_graph_add_node(SolGraph* graph, const char* op, const SolValue* inputs, size_t input_count,
                                        const char* attributes, SolValue* outputs, size_t output_count);
SOL_EXPORT SolStatus sol_graph_add_output(SolGraph* graph, const char* name, SolValue value);

/* Zero is each field's default. */
typedef struct SolNetworkOptions {
  size_t struct_size;
  const char* device; /* As for sol.device.set. By default, "cpu". */
  const char* via;    /* A command that leads to another machine's device. */
  uint32_t index;
  uint32_t threads;      /* By default, one for each core. */
  double budget_seconds; /* Of tuning, for a first compile. By default 10, and none if it is negative. */
  int no_autotuning;     /* Takes the heuristic schedules, whatever records exist. */
  int no_compiling;      /* Takes only what the cache has. */
} SolNetworkOptions;

typedef struct SolNetwork SolNetwork;

/* The graph may be changed or freed afterwards. `options` may be null. */
SOL_EXPORT SolStatus sol_network_create(const SolGraph* graph, const SolNetworkOptions* options, SolNetwork** network);
SOL_EXPORT void sol_network_free(SolNetwork* network);

/* Null past the last. If the framework has no reader, inputs have no names, and outputs only after compiling. */
SOL_EXPORT const char* sol_network_input_name(const SolNetwork* network, size_t number);
SOL_EXPORT const char* sol_network_output_name(const SolNetwork* network, size_t number);

/* Compiles ahead of time, for inputs of these dtypes and shapes. It does not read their `data`. */
SOL_EXPORT SolStatus sol_network_compile(SolNetwork* network, const DLTensor* inputs, size_t input_count);
/* Compiles first if needed. Inputs may have any strides. The caller frees each output with its `deleter`. */
SOL_EXPORT SolStatus sol_network_run(SolNetwork* network, const DLTensor* inputs, size_t input_count,
                                     DLManagedTensor** outputs, size_t output_count);

/* "networks_compiled", "network_hits", "kernels_compiled", "kernel_hits" or "tuning_trials". -1 for any other. */
SOL_EXPORT int64_t sol_network_counter(const SolNetwork* network, const char* name);

#ifdef __cplusplus
}
#endif

#endif
