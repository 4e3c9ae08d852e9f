@0x85e54f838db2c8ae;
using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("sol::wire");

# The messages between the daemon and its workers. Private to one build, so the format may change freely.
using import "/sdk/schemas/device.capnp".Description;
using import "/sdk/schemas/graph.capnp".Refusal;
using import "/sdk/schemas/protocol.capnp".CompileOptions;
using import "/sdk/schemas/trial.capnp".Operand;

struct Setup {
  role @0 :Role;
  plugin @1 :Text;
  memoryBytes @2 :UInt64;
  confined @3 :Bool;
  shared @4 :Bool;
  hidden @5 :List(Text);  # The paths that it must not read.
  driverHome @6 :Text;  # If its runtime uses a driver, the folder that the driver may write to.

  enum Role {
    parser @0;  # Has a framework plugin.
    checker @1;  # Has no plugin.
    compiler @2;
    timer @3;  # Has a runtime plugin, and runs generated code.
  }
}

struct Task {
  kind @0 :Kind;
  payload @1 :Data;

  enum Kind {
    inspectFramework @0;  # Nothing -> Inspection
    parse @1;
    confinement @2;  # Nothing -> what the kernel does not enforce, as text
    check @3;  # CheckRequest -> Checked
    compare @4;  # CompareRequest -> text
    print @5;  # Graph -> text
    inspectDevice @6;
    lower @7;  # LowerRequest -> Lowered
    schedules @8;
    compile @9;
    link @10;
    measure @11;  # MeasureRequest -> Measurement
    benchmarkPlans @12;  # PlanBenchmark -> Measurement
    survey @13;  # As a runtime's `devices`
    inspectRuntime @14;  # Nothing -> nothing, if it has loaded
    comparer @15;  # Operand -> the Graph of timing/comparer.h's kernel
  }
}

struct TaskResult {
  status @0 :UInt32;
  payload @1 :Data;  # For a failure, its message.
  refusals @2 :List(Refusal);
}

struct Inspection {
  name @0 :Text;
  version @1 :Text;
  buildId @2 :Text;
  description @3 :Data;  # A device's Description.
}

struct CheckRequest {
  graph @0 :Data;
  maxNodes @1 :UInt64;
}

struct Checked {
  network @0 :Data;  # In canonical form.
  inputs @1 :List(Text);
  outputs @2 :List(Text);
  sketch @3 :Text;
}

struct CompareRequest {
  before @0 :Data;
  after @1 :Data;
}

# With the network, all that a plan is made from.
struct Recipe {
  options @0 :CompileOptions;
  retiredSizes @1 :List(Int64);
  dimensions @2 :List(Int64);  # As in RequestPolicy.
  unfinished @3 :Bool;  # Some of its tuning records were missing or provisional.
  effort @4 :UInt8;  # The Effort that its tuning has completed.
  deferred @5 :Bool;  # No request has yet given its tuning any time.
}

struct LowerRequest {
  network @0 :Data;
  description @1 :Description;
  recipe @2 :Recipe;
  otherLayouts @3 :Bool;
  textureWidth @4 :UInt16;  # The device's texture limits.
  textureHeight @5 :UInt16;
}

struct Lowered {
  plan @0 :Data;  # As sol/plan.h lays it out.
  kernels @1 :List(Kernel);
  symbols @2 :List(Int64);  # The values of the network's symbols, at the request's sizes.

  struct Kernel {
    graph @0 :Data;  # In canonical form.
    operators @1 :Text;
    sizes @2 :List(Int64);  # The values of its own symbols, at the request's sizes.
    launches @3 :UInt32;
    output @4 :Text;
    prepacks @5 :Bool;  # It runs only in the prepacking.
    operands @6 :List(Operand);  # Its inputs and its outputs, at the request's sizes.
    ends @7 :Text;  # Why its fusion group ends, in its first launch.
  }
}
