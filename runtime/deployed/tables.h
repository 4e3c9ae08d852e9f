// The tables that describe a deployed model to the runtime. They are in its library, and are trusted like its code.
#pragma once

#include <stdint.h>

// The format version of the weights file and of the deployed folder's description.
#define SOL_DEPLOYED_FORMAT 1

// An array that starts `offset` bytes after the SolTables. A string is also null-terminated.
typedef struct SolSpan {
  int64_t offset;
  int64_t count;
} SolSpan;

#define SOL_ITEMS(tables, Type, span) ((const Type*)((const char*)(tables) + (span).offset))

typedef struct SolPortRow {
  SolSpan name;
  SolSpan type;  // For people, as "float32[#0, 3]".
  int64_t dtype;
  SolSpan example;  // For an input, the example's shape.
} SolPortRow;

typedef struct SolWeightRow {
  SolSpan name;
  int64_t offset;  // In the file.
  int64_t bytes;
  uint64_t checksum;  // XXH3.
} SolWeightRow;

// The model as it was compiled for one target.
typedef struct SolTargetRow {
  SolSpan target;
  SolSpan runtime;  // The file of a plugin's runtime half. Empty for the processor.
  int64_t threads;
  SolSpan code;     // Its offset counts from the start of the library's code objects.
  SolSpan symbols;  // An array of SolSpans, each a string.
  SolSpan plan;     // As sol/plan.h lays it out.
} SolTargetRow;

typedef struct SolTables {
  int64_t plan_format;
  SolSpan name;
  SolSpan inputs;
  SolSpan outputs;
  SolSpan weights;
  SolSpan weights_header;  // The file's first bytes.
  int64_t weights_bytes;
  SolSpan targets;
  SolSpan sources;  // Maps each input of any target's plan to a model input or, numbered after those, a weight.
  SolSpan results;  // For each output, the buffer that holds it in any target's plan.
} SolTables;

// The metadata of a weights file, whose values need no escapes.
#define SOL_FORMAT_KEY "sol.format"
#define SOL_MODEL_KEY "sol.model"
#define SOL_CONTENTS_KEY "sol.contents"
