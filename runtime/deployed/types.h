/* The types that all deployed models share, so that one model's output can be another's input. */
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

/* A tensor in the caller's host memory, in row-major order. */
typedef struct SolTensor {
  void* data;
  size_t bytes;  /* The capacity of `data`. */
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
