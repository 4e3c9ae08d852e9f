/* A plan: the steps that run one network on one device, as flat tables. The compiler writes it, the daemon stores it, a
 * deployed library embeds it, and runtime/executor runs it in place. Plugins never see it.
 *
 * A "size" is an index into the plan's table of size expressions, which each call evaluates from its inputs' shapes.
 */
#ifndef SOL_PLAN_H
#define SOL_PLAN_H

#include <stdint.h>

/* When this changes, also raise `revision` and `oldestClient` in protocol.capnp. */
#define SOL_PLAN_FORMAT 2

/* An array that starts `offset` bytes after the SolPlan. Its items are int32_t unless a comment names their type. */
typedef struct SolList {
  int32_t offset;
  int32_t count;
} SolList;

#define SOL_PLAN_ITEMS(plan, Type, list) ((const Type*)((const char*)(plan) + (list).offset))

/* Numbered as SizeStep.Kind in graph.capnp. */
enum { SOL_SIZE_CONSTANT, SOL_SIZE_SYMBOL, SOL_SIZE_ADD, SOL_SIZE_MUL, SOL_SIZE_FLOOR_DIV, SOL_SIZE_MIN, SOL_SIZE_MAX };

/* `a` is a constant's value or a symbol's number, and its dimension is max(`b`, 1) times it. Else both are rows. */
typedef struct SolSize {
  int64_t kind;
  int64_t a;
  int64_t b;
} SolSize;

/* A variable size, and the first dimension of an input that has its value. */
typedef struct SolSymbol {
  int32_t size;
  int32_t input;
  int32_t axis;
} SolSymbol;

/* A dense tensor. Unless the caller or a step supplies its address, it is in a texture or in the arena. */
typedef struct SolBuffer {
  int32_t dtype;
  int32_t parameter; /* Whether it is a weight, or is prepacked from weights. */
  int32_t texture;   /* -1 for none. */
  int32_t offset;    /* In the arena, as a size. */
  SolList shape;     /* Sizes. */
  SolList order;     /* The dimensions in memory order, outermost first. */
  /* For an output of the forward pass: -1, or an input whose address the caller may give it. The plan then updates that
   * input in place, and only after all its checks have passed. For an output of a backward stage, it is a saved tensor
   * that no other stage reads. */
  int32_t alias;
} SolBuffer;

/* A 2D texture with four elements per texel. Temporaries reuse it one after another, and may fill only a part. */
typedef struct SolTexture {
  int32_t dtype;
  int32_t width; /* The width and the height are sizes. */
  int32_t height;
} SolTexture;

typedef enum SolStepKind {
  /* Runs a kernel. The buffers are its inputs and then its outputs. */
  SOL_STEP_LAUNCH,
  /* The launch of a kernel that copies its first buffer to its second. It is skipped if they have the same address. */
  SOL_STEP_COPY,
  /* Ends the run unless its one buffer holds true. */
  SOL_STEP_CHECK,
  /* Gives its second buffer the address of its first, plus as many bytes as its one size says. */
  SOL_STEP_VIEW,
  /* Runs its body as many times as its one size says. */
  SOL_STEP_REPEAT,
  /* Runs its body for as long as its one buffer holds true. */
  SOL_STEP_WHILE,
  /* Runs its body if its one buffer holds true. */
  SOL_STEP_IF,
  /* Follows the body of a SOL_STEP_IF, and runs its own body if that one did not run. */
  SOL_STEP_ELSE,
  /* Calls a function that the client supplies. The buffers are its operands, and then the results that are needed. Its
   * sizes are, in this order:
   *   the SolFunction, the count of its attributes, and those;
   *   for each operand, which is a view of its buffer: its offset, rank, shape and strides, all in elements;
   *   for each result, which of the function's it is;
   *   the temporaries that earlier calls have allocated, and that no step reads any more.
   * Only a matmul writes into the arena. The other functions allocate their results, and so give them addresses. */
  SOL_STEP_CALL
} SolStepKind;

/* The comments give the (operands), the [attributes] and the results. */
typedef enum SolFunction {
  /* (a, b, optionally a bias for each column) [1 for a result in float32, or else 0]: of matrices, or stacks of them.
   */
  SOL_FUNCTION_MATMUL,
  /* (x, weights) [strides..., dilations..., padding..., output padding..., 1 if it is transposed, groups] */
  SOL_FUNCTION_CONVOLUTION,
  /* (x, weights, the output gradient) [as the convolution's]: the gradients of x and the weights. */
  SOL_FUNCTION_CONVOLUTION_GRADIENT,
  /* (query, key, value, optionally a bias) [SolAttentionAttribute]: the output, and each query's log-sum-exp. */
  SOL_FUNCTION_ATTENTION,
  /* (attention's operands, its two results, the output gradient) [as attention's]: the gradient of each operand. */
  SOL_FUNCTION_ATTENTION_GRADIENT
} SolFunction;

typedef enum SolAttentionAttribute {
  SOL_ATTENTION_KERNEL,  /* Which of the framework's kernels, by its own number. */
  SOL_ATTENTION_CAUSAL,  /* 1 or 0. */
  SOL_ATTENTION_SCALE,   /* The bits of a double. */
  SOL_ATTENTION_DROPOUT, /* The bits of a double. */
  SOL_ATTENTION_DRAW,    /* With dropout, a number that only this call and its gradient have. Otherwise 0. */
  SOL_ATTENTION_QUERIES, /* The length of the log-sum-exp, which a kernel may round up. */
  SOL_ATTENTION_ATTRIBUTES
} SolAttentionAttribute;

typedef struct SolStep {
  int32_t kind;
  int32_t body;   /* How many of the next steps belong to this one. */
  int32_t kernel; /* -1 for none. */
  SolList buffers;
  SolList sizes; /* For a launch, the values of the kernel's own symbols. */
  /* The rest describes a launch for the roofline. */
  int32_t outputs;    /* How many of its buffers it writes. */
  int32_t elements;   /* Of its first output, as a size. */
  int32_t operations; /* As a size: a contraction's arithmetic operations for each of those elements. */
  SolList sampled;    /* The buffers of which it reads or writes only that many elements. */
} SolStep;

/* The gradient of an output, which the caller supplies. */
typedef struct SolOutputGradient {
  int32_t output; /* Counting from the first output. */
  int32_t buffer;
  /* A boolean scalar, which is false if there is no such gradient. The buffer may then hold anything. It is -1 in a
   * plan with one output gradient. */
  int32_t presence;
} SolOutputGradient;

typedef struct SolGradient {
  /* An input's buffer, or that of an output which the network also reads. For an output, this is its total gradient. */
  int32_t of;
  int32_t buffer;
  SolList sources; /* Outputs. If none of them has a gradient, this one does not exist. */
} SolGradient;

/* Steps that run together, on inputs and outputs that the caller owns. A backward pass may skip a stage that no output
 * gradient reaches, through its buffers or a gradient's sources. A skipped stage's outputs are undefined. */
typedef struct SolStage {
  SolList steps; /* SolStep */
  SolList inputs;
  SolList outputs;
  SolList touched;          /* The buffers that its steps use, in ascending order. */
  int32_t arena_bytes;      /* A size. */
  SolList output_gradients; /* SolOutputGradient */
  SolList gradients; /* SolGradient: outputs of this or an earlier stage. No later stage reads their `of` buffers. */
} SolStage;

typedef struct SolPlan {
  int32_t format;
  int32_t most_arguments; /* The most buffers or sizes that any one step takes. */
  SolList sizes;          /* SolSize */
  SolList symbols;        /* SolSymbol */
  SolList assumptions;    /* Sizes that must not be negative. */
  SolList buffers;        /* SolBuffer: the inputs, the outputs, the backward stages' own, and temporaries. */
  SolList textures;       /* SolTexture */
  /* Launches that read only frozen inputs and each other's results, and so run once. Their outputs have fixed sizes. */
  SolStage prepacking;
  /* SolStage: the forward pass, and then the stages of the backward pass. The first takes the network's inputs. Its
   * outputs are the network's, followed by the tensors saved for the backward pass. */
  SolList stages;
} SolPlan;

#endif
