@0x9b92e3521ca54030;
using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("sol::wire");

using import "graph.capnp".DType;
using import "graph.capnp".SizeStep;

struct Buffer {
  dtype @0 :DType;
  shape @1 :List(UInt32);  # Rows of Plan.sizes, like every size in this file.
  order @2 :List(UInt32);
  offset @3 :UInt32;  # Where a temporary lies in the arena.
  parameter @4 :Bool;  # It belongs to the model, or is prepared from what does.
  image @5 :Int32 = -1;  # For a temporary that lies in one of the plan's images, and not in the arena.
}

# Of texels with four elements each. Temporaries take turns in it, and may use only a part.
struct Image {
  dtype @0 :DType;
  width @1 :UInt32;
  height @2 :UInt32;
}

# Runs the `steps` that follow it once for each row of `sequence`. They read the buffers `state` and `item` and write
# `next`, which have no memory of their own. `item` is that row, and `next` the same row of `result`. `state` is
# `initial` at first, and then the row of `result` before.
struct Repeat {
  steps @0 :UInt32;
  initial @1 :UInt32;
  sequence @2 :UInt32;
  result @3 :UInt32;
  state @4 :UInt32;
  item @5 :UInt32;
  next @6 :UInt32;
}

struct Step {
  union {
    launch :group {
      kernel @0 :UInt32;
      buffers @1 :List(UInt32);
      sizes @2 :List(UInt32);
      # These two are for the roofline: the arithmetic of a contraction for each element of the output, and the inputs
      # that a gather reads only as much of as the launch writes.
      operations @5 :UInt32;
      sampled @6 :List(UInt32);
    }
    check @3 :UInt32;  # Ends the run unless this buffer holds true.
    repeat @4 :Repeat;
  }
}

# The gradient of an output, which the caller supplies.
struct Seed {
  output @0 :UInt32;  # Counting from the first output.
  cotangent @1 :UInt32;
  # A boolean scalar, which is false if there is no such gradient. The cotangent may then hold anything. It is -1 in a
  # plan with one seed.
  presence @2 :Int32;
}

struct Gradient {
  of @0 :UInt32;  # An input, or an output that the network goes on to use. That one's seed is then the whole gradient.
  buffer @1 :UInt32;
  sources @2 :List(UInt32);  # Outputs. If none of their seeds is present, it does not exist.
}

# A part of the backward pass, with buffers that the caller owns. A pass may leave out a stage that no present seed
# reaches, through the buffers or a gradient's `sources`. What it would have written may then hold anything.
struct Stage {
  firstStep @0 :UInt32;  # Its steps end where the next stage's start.
  inputs @1 :List(UInt32);
  outputs @2 :List(UInt32);
  arenaBytes @3 :UInt32;
  seeds @4 :List(Seed);
  gradients @5 :List(Gradient);  # Outputs of this or an earlier stage. No later one reads the inputs that they are of.
}

struct Plan {
  sizes @0 :List(SizeStep);
  assumptions @1 :List(UInt32);
  buffers @2 :List(Buffer);  # Inputs, outputs, the backward stages' own, and temporaries.
  inputs @3 :UInt32;
  outputs @4 :UInt32;  # The network's, and then what is saved for the backward pass.
  arenaBytes @5 :UInt32;
  steps @6 :List(Step);  # The forward pass, and then the stages.
  backward @7 :List(Stage);
  # This many of the first steps are launches that read only frozen inputs and each other's results, and so need to run
  # only once. What they write has fixed sizes, and no place in the arena.
  preparation @8 :UInt32;
  images @9 :List(Image);
}

# All that a client needs to run a network.
struct Executable {
  plan @0 :Plan;
  runtime @1 :Text;
  threads @2 :UInt32;
  symbols @3 :List(Text);  # One for each kernel number in the plan.
  image @4 :Data;
  notes @5 :Text;  # JSON for people: what each kernel does.
}
