/* The model net, as SOL 0.1.0 has deployed it for x86:sse4 on x86_64-linux.
 *
 * input 0, x: float32[#0, 8]
 * output 0, output: float32[#0, 4]
 *
 * A size such as #0 is variable, from 1 up, as far as the model's code goes the same way for it as for the example.
 * No output may overlap an input. Any `message` may be null.
 */
#ifndef SOL_DEPLOYED_net_H
#define SOL_DEPLOYED_net_H

/* What all deployed models share, so that one's output can be another's input. */
#ifndef SOL_DEPLOYED_TYPES
#define SOL_DEPLOYED_TYPES

#include <stddef.h>
#include <stdint.h>

#define SOL_MAX_RANK 16

typedef enum SolResult {
  SOL_RESULT_OK = 0,
  SOL_RESULT_INVALID = 1,     /* An argument or the weights file is at fault. */
  SOL_RESULT_UNSUPPORTED = 2, /* The library was not made for this processor, or for such sizes. */
  SOL_RESULT_UNAVAILABLE = 3, /* A file, a driver or memory is missing. */
  SOL_RESULT_INTERNAL = 4
} SolResult;

typedef enum SolElement {
  SOL_BOOL,
  SOL_UINT8,
  SOL_INT32,
  SOL_INT64,
  SOL_FLOAT32,
  SOL_INT8,
  SOL_INT16,
  SOL_UINT16,
  SOL_UINT32,
  SOL_UINT64,
  SOL_FLOAT16,
  SOL_BFLOAT16,
  SOL_FLOAT64
} SolElement;

/* In the caller's memory on the host, in row-major order. */
typedef struct SolTensor {
  void* data;
  size_t bytes;  /* The room at `data`. */
  int32_t dtype; /* A SolElement. */
  int32_t rank;
  int64_t shape[SOL_MAX_RANK];
} SolTensor;

/* Why a call has failed. */
typedef struct SolMessage {
  char text[1024];
} SolMessage;

/* Zero is each field's default. */
typedef struct SolOpenOptions {
  size_t struct_size;
  uint32_t threads;    /* On a processor, at most this many. */
  uint32_t device;     /* Which of the machine's GPUs of that kind. */
  const char* target;  /* One of the library's. By default, the first that can run here. */
  const char* runtime; /* For a GPU, the path of libNAME_runtime.so if it does not lie beside the library. */
} SolOpenOptions;

#endif

#ifdef __cplusplus
extern "C" {
#endif

enum { net_INPUTS = 1, net_OUTPUTS = 1 };

typedef struct net_model net_model;

/* Reads and checks net.safetensors, and reserves for one call like the example. `options` may be null. */
SolResult net_open(const char* weights, const SolOpenOptions* options, net_model** model, SolMessage* message);
/* No call may be running. */
void net_close(net_model* model);

/* The target whose kernels it has chosen. */
const char* net_target(const net_model* model);

/* Describes the inputs that it was deployed with, and leaves their `data` null. */
void net_example(SolTensor* inputs);

/* Sets all but the outputs' `data`, for inputs of these shapes. It reads no `data`. */
SolResult net_shapes(net_model* model, const SolTensor* inputs, SolTensor* outputs, SolMessage* message);

/* Makes room for that many calls at once with inputs of these shapes, which then allocate nothing. It reads no `data`.
 * A call that finds too little room makes more, and keeps it. */
SolResult net_reserve(net_model* model, const SolTensor* inputs, size_t calls, SolMessage* message);

/* The caller gives each output's `data` and `bytes`, and gets the rest. Several threads may call it at once. */
SolResult net_run(net_model* model, const SolTensor* inputs, SolTensor* outputs, SolMessage* message);

#ifdef __cplusplus
}
#endif

#endif
