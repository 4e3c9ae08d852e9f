@0x85e54f838db2c8ae;
using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("sol::wire");

# Private to one build: what the daemon and its workers say to each other.
using import "/sdk/schemas/device.capnp".Description;
using import "/sdk/schemas/device.capnp".Target;
using import "/sdk/schemas/plan.capnp".Plan;

struct Task {
  kind @0 :Kind;
  plugin @1 :Text;
  payload @2 :Data;

  enum Kind {
    inspectFramework @0;  # Nothing -> Inspection
    inspectDevice @7;
    parse @1;
    lower @2;  # LowerRequest -> Lowered
    schedules @3;
    compile @4;
    link @5;
    measure @6;  # MeasureRequest -> Measurement
  }
}

struct TaskResult {
  status @0 :UInt32;
  payload @1 :Data;
}

struct Inspection {
  name @0 :Text;
  version @1 :Text;
  buildId @2 :Text;
  description @3 :Data;  # A device's Description.
}

struct LowerRequest {
  network @0 :Data;
  description @1 :Description;
  sizes @2 :List(Int64);
}

struct Lowered {
  plan @0 :Plan;
  kernels @1 :List(Kernel);

  struct Kernel {
    graph @0 :Data;
    hash @1 :Text;
    sizes @2 :List(Int64);  # Its own symbols, at the request's sizes.
    launches @3 :UInt32;
  }
}

struct MeasureRequest {
  target @0 :Target;
  runtime @1 :Text;
  kernel @2 :Data;
  sizes @3 :List(Int64);
  image @4 :Data;
  symbols @5 :List(Text);  # The first is the reference.
  seconds @6 :Float64;  # How long to repeat the timings.
  limitSeconds @7 :Float64;  # What is left of the budget.
}

struct Measurement {
  seconds @0 :List(Float64);  # Infinite for a candidate whose result differs.
  disturbed @1 :Bool;
}
