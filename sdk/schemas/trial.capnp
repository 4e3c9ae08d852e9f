@0xe3b1a7c64d92f058;
using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("sol::wire");

# Timings for the tuner. A worker takes them, or for a remote device the client.
using import "graph.capnp".DType;

struct Operand {
  dtype @0 :DType;
  bytes @1 :UInt64;
  parameter @2 :Bool;
  textureWidth @3 :UInt32;  # 0 unless the operand is a texture.
  textureHeight @4 :UInt32;
  isOutput @5 :Bool;
  comparer @6 :Text;  # For an output that is compared on the device, the symbol of timing/comparer.h's kernel.
}

# Candidate builds of one kernel.
struct MeasureRequest {
  threads @0 :UInt32;
  operands @1 :List(Operand);  # The inputs, and then the outputs.
  sizes @2 :List(Int64);
  code @3 :Data;
  symbols @4 :List(Text);  # The first is the reference.
  seconds @5 :Float64;  # How long to repeat the timings.
  limitSeconds @6 :Float64;  # What is left of the budget.
  device @7 :UInt32;
}

# Whole plans of one network.
struct PlanBenchmark {
  executables @0 :List(Data);
  symbols @1 :List(Int64);
  seconds @2 :Float64;
  device @3 :UInt32;
}

struct Measurement {
  seconds @0 :List(Float64);  # Infinite for a candidate whose result differs, and NaN if no time was left for it.
  disturbed @1 :Bool;
}
