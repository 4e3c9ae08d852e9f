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

struct Step {
  union {
    launch :group {
      kernel @0 :UInt32;
      buffers @1 :List(UInt32);
      sizes @2 :List(UInt32);
    }
    check @3 :UInt32;  # Ends the run unless this buffer holds true.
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
}
