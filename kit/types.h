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
