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
    }
    check @3 :UInt32;  # Ends the run unless this buffer holds true.
    repeat @4 :Repeat;
  }
}

struct Plan {
  sizes @0 :List(SizeStep);
  assumptions @1 :List(UInt32);
  buffers @2 :List(Buffer);  # Inputs, then outputs, then temporaries.
  inputs @3 :UInt32;
  outputs @4 :UInt32;
  arenaBytes @5 :UInt32;
  steps @6 :List(Step);
}

# All that a client needs to run a network.
struct Executable {
  plan @0 :Plan;
  runtime @1 :Text;
  threads @2 :UInt32;
  symbols @3 :List(Text);  # One for each kernel number in the plan.
  image @4 :Data;
  notes @5 :Text;  # JSON for people: what each kernel does, and why the plan had to be compiled.
}
