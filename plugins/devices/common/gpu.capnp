@0xc4a7e1b59d3f6a82;
using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("sol::wire");

# What the compiler half of a GPU plugin hands to its runtime half.
using import "/sdk/schemas/graph.capnp".DType;
using import "/sdk/schemas/graph.capnp".SizeStep;

# A program takes the kernel's buffers and then the scratch memory, and as 32-bit numbers the count of its workgroups,
# the round, and the kernel's sizes.
struct GpuProgram {
  code @0 :Data;
  needs @1 :Text;  # Limits. Its `threads` are those of one workgroup.
  groups @2 :List(UInt32);  # Rows of GpuKernel.sizes: the workgroups of each round. A round may have none.
  product @3 :LibraryProduct;  # If it is there, the vendor's library may do the program's work instead.
}

# Batches of [rows, depth] x [depth, columns], to float32 in row-major order. The library may use the scratch memory
# from `spare` bytes on. Sizes are rows of GpuKernel.sizes.
struct LibraryProduct {
  dtype @0 :DType;
  rounds @1 :Bool;  # To TF32.
  extents @2 :List(UInt32);  # The batches, rows, columns and depth.
  operands @3 :List(Operand);
  spare @4 :UInt32;
  sums @5 :UInt32;  # The buffer that gets them: the output, or the scratch memory.

  struct Operand {
    buffer @0 :UInt32;
    strides @1 :List(UInt32);  # In elements: its start, and then from batch to batch, position to position and step to step.
  }
}

struct GpuKernel {
  symbol @0 :Text;
  sizes @1 :List(SizeStep);
  symbols @2 :UInt32;
  images @3 :List(Bool);  # For each buffer.
  scratchBytes @4 :UInt32;  # A row.
  programs @5 :List(GpuProgram);  # A launch runs them one after another.
}

struct GpuModule {
  kernels @0 :List(Data);
}
