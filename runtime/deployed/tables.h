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

// A tensor that lasts from call to call.
typedef struct SolStateRow {
  int64_t dtype;
  SolSpan example;     // Its shape at the example's batch size.
  int64_t batch_axis;  // -1 if its shape is fixed.
  int64_t weight;      // The weight that holds its initial value, or -1 for zeros.
} SolStateRow;

// An entry point. A call runs the first of its plans that fits the inputs' shapes.
typedef struct SolMethodRow {
  SolSpan name;         // For people.
  SolSpan inputs;       // SolPortRow
  SolSpan outputs;      // SolPortRow
  int64_t batch_input;  // The input whose first dimension is the batch size of the state, or -1.
  int64_t uses_state;
  int64_t first_plan;  // Among each target's plans.
  int64_t plans;
} SolMethodRow;

// A weight, or what is prepacked from weights. All plans that read it share one copy.
typedef struct SolConstantRow {
  int64_t bytes;
  int64_t weight;   // -1 if it is prepacked.
  int64_t maker;    // The plan that prepacks it.
  int64_t lasting;  // Whether calls use it. Otherwise only prepacking does.
} SolConstantRow;

typedef enum SolRoleKind {
  SOL_ROLE_TEMPORARY,
  SOL_ROLE_INPUT,
  SOL_ROLE_UNREAD_INPUT,  // Only its shape matters.
  SOL_ROLE_OUTPUT,
  SOL_ROLE_CONSTANT,
  SOL_ROLE_STATE,
  SOL_ROLE_NEW_STATE
} SolRoleKind;

// What one of a plan's buffers holds.
typedef struct SolRole {
  int32_t kind;
  int32_t number;  // Among the method's inputs or outputs, the target's constants, or the state's tensors.
} SolRole;

typedef struct SolPlanRow {
  SolSpan code;     // Its offset counts from the start of the library's code objects.
  SolSpan symbols;  // An array of SolSpans, each a string.
  SolSpan plan;     // As sol/plan.h lays it out.
  SolSpan roles;    // A SolRole for each buffer.
  SolSpan results;  // For each of the method's outputs, the buffer that holds it.
  SolSpan example;  // The values of all its sizes for its example.
} SolPlanRow;

// The model as it was compiled for one target.
typedef struct SolTargetRow {
  SolSpan target;
  SolSpan runtime;  // The file of a plugin's runtime half. Empty for the processor.
  int64_t threads;
  SolSpan plans;      // SolPlanRow
  SolSpan constants;  // SolConstantRow
} SolTargetRow;

typedef struct SolTables {
  int64_t plan_format;
  SolSpan name;
  SolSpan methods;         // SolMethodRow
  SolSpan state;           // SolStateRow
  SolSpan weights;         // SolWeightRow
  SolSpan weights_header;  // The file's first bytes.
  int64_t weights_bytes;
  SolSpan targets;  // SolTargetRow
} SolTables;

// The metadata of a weights file, whose values need no escapes.
#define SOL_FORMAT_KEY "sol.format"
#define SOL_MODEL_KEY "sol.model"
#define SOL_CONTENTS_KEY "sol.contents"
