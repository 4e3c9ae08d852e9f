// The protocol between SOL and sol-runner, on the runner's standard streams. Both ends are little-endian.
//
// The runner starts with its greeting, and exits when its input ends. An order is a SolOrder and its payload. Those
// from SOL_ORDER_CLOSE on get no answer: the first of them to fail makes the next answer a failure.
#pragma once

#include <stdint.h>

#define SOL_RUNNER_GREETING "SOL runner "  // Followed by the version, a space, the system and a newline.
#define SOL_RUNNER_VERSION "1"

// The comments read "arguments; payload -> the answer's value; the answer's payload".
enum {
  // ; the runtime's name -> the cores; its `devices`, or for the processor its family, architecture and model as lines
  SOL_ORDER_START,
  SOL_ORDER_OPEN,              // device, threads -> queue
  SOL_ORDER_ALLOCATE,          // queue, bytes -> address
  SOL_ORDER_ALLOCATE_TEXTURE,  // queue, width, height, an element's bytes -> address
  SOL_ORDER_DOWNLOAD,          // queue, address, bytes -> ; the bytes
  SOL_ORDER_LOAD,              // device; code object -> module
  SOL_ORDER_FIND,              // module; symbol -> kernel
  SOL_ORDER_FINISH,            // queue -> nanoseconds since the first launch after the last finish
  SOL_ORDER_BUSY,              // -> nanoseconds of processor time that other processes have used
  SOL_ORDER_CLOSE,             // queue
  SOL_ORDER_RELEASE,           // queue, address
  SOL_ORDER_FILL,              // queue, address, bytes; what to repeat
  SOL_ORDER_UNLOAD,            // module
  SOL_ORDER_LAUNCH             // queue, kernel, buffers; their addresses, and then the sizes
};

typedef struct SolOrder {
  uint64_t kind;
  uint64_t arguments[4];
  uint64_t bytes;
} SolOrder;

// A heartbeat status, sent every second while an order runs.
enum { SOL_ANSWER_ALIVE = 100 };

// Unless its status is SOL_OK, the payload is a message.
typedef struct SolAnswer {
  uint64_t status;
  uint64_t value;
  uint64_t bytes;
} SolAnswer;
