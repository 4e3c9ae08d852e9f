// The tables that describe a deployed model to the kit. They are part of its library, and as sound as its code.
// Plans are as in sdk/schemas/plan.capnp, and a size is a row of the plan's table.
#pragma once

#include <stdint.h>

// Of these tables, of the weights file and of the folder's description.
#define SOL_DEPLOYED_FORMAT 1

// Its items start that many bytes after the SolProgram. A text also ends in a zero.
typedef struct SolSpan {
  int64_t offset;
  int64_t count;
} SolSpan;

#define SOL_ITEMS(program, Type, span) ((const Type*)((const char*)(program) + (span).offset))

typedef struct SolProgramPort {
  SolSpan name;
  SolSpan type;  // For people, as "float32[#0, 3]".
  int64_t dtype;
  SolSpan example;  // Of an input, its shape.
} SolProgramPort;

typedef struct SolProgramWeight {
  SolSpan name;
  int64_t offset;  // In the file.
  int64_t bytes;
  uint64_t checksum;  // XXH3.
} SolProgramWeight;

enum {
  SOL_SIZE_CONSTANT,
  SOL_SIZE_DIMENSION,
  SOL_SIZE_ADD,
  SOL_SIZE_MUL,
  SOL_SIZE_FLOOR_DIV,
  SOL_SIZE_MIN,
  SOL_SIZE_MAX
};

// A dimension is that of input `a` along axis `b`.
typedef struct SolProgramSize {
  int64_t kind;
  int64_t a;
  int64_t b;
} SolProgramSize;

enum {
  SOL_BUFFER_INPUT,
  SOL_BUFFER_OUTPUT,
  SOL_BUFFER_WEIGHT,
  SOL_BUFFER_PREPARED,
  SOL_BUFFER_IMAGE,
  SOL_BUFFER_TEMPORARY
};

typedef struct SolProgramBuffer {
  int64_t role;
  int64_t source;   // The number of the input, output, weight or image, or a temporary's offset.
  int64_t lasting;  // Whether anything reads it after the preparation.
  int64_t dtype;
  int64_t element_bytes;
  SolSpan shape;
} SolProgramBuffer;

typedef struct SolProgramImage {
  int64_t element_bytes;
  int64_t width;
  int64_t height;
} SolProgramImage;

enum { SOL_STEP_LAUNCH, SOL_STEP_CHECK, SOL_STEP_REPEAT };
// A repeat's buffers.
enum { SOL_INITIAL, SOL_SEQUENCE, SOL_RESULT, SOL_STATE, SOL_ITEM, SOL_NEXT };

typedef struct SolProgramStep {
  int64_t kind;
  int64_t number;  // Of the kernel, or of the steps to repeat.
  SolSpan buffers;
  SolSpan sizes;
} SolProgramStep;

// The model as it was compiled for one target.
typedef struct SolProgramPlan {
  SolSpan target;
  SolSpan runtime;  // The file of a plugin's runtime half. Empty for the processor.
  int64_t threads;
  SolSpan image;    // Its offset counts from the start of the images.
  SolSpan symbols;  // Of texts.
  SolSpan sizes;
  SolSpan assumptions;
  SolSpan buffers;
  SolSpan results;  // For each output, the buffer with its value.
  SolSpan images;
  SolSpan steps;
  int64_t preparation;
  int64_t arena_bytes;
  int64_t most_arguments;  // Of any launch, buffers or sizes.
} SolProgramPlan;

typedef struct SolProgram {
  int64_t format;
  SolSpan name;
  SolSpan inputs;
  SolSpan outputs;
  SolSpan weights;
  SolSpan weights_header;  // The file's first bytes.
  int64_t weights_bytes;
  SolSpan plans;
} SolProgram;

// The metadata of a weights file, whose values need no escapes.
#define SOL_FORMAT_KEY "sol.format"
#define SOL_MODEL_KEY "sol.model"
#define SOL_CONTENTS_KEY "sol.contents"
