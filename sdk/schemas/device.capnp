@0xdd69a2a110725855;
using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("sol::wire");

struct Device {
  name @0 :Text;  # What users type, such as "x86".
  model @1 :Text;
  architecture @2 :Text;
  unavailable @3 :Text;  # Why it cannot run here; empty if it can.
  runs @4 :List(Text);  # Every architecture whose code it can run, its own first.
}

# All that the core's passes know about a device.
struct Description {
  devices @0 :List(Device);
  runtime @1 :Text;  # The runtime half is sol_runtime_<runtime>.so.
  composites @2 :List(Text);  # The composite operators that it compiles whole.
  featureMajor @3 :Bool;  # Contractions want their features outermost in memory.
  fusionLimit @4 :UInt32;  # The most operators in one kernel.
  scheduleVersion @5 :UInt32;  # Changes when old schedules lose their meaning.
}

struct Target {
  architecture @0 :Text;
  threads @1 :UInt32;
}

struct SchedulesRequest {
  target @0 :Target;
  kernel @1 :Data;  # A Graph.
  sizes @2 :List(Int64);
}

struct Schedules {
  problem @0 :Text;  # Equal for kernels that should share a tuning record.
  cost @1 :Float64;  # Rough operation count, to find the hottest kernels.
  candidates @2 :List(Text);  # Rivals of the heuristic schedule, most promising first.
}

struct KernelRequest {
  target @0 :Target;
  kernel @1 :Data;  # A Graph.
  schedule @2 :Text;  # Empty for the heuristic one.
  symbol @3 :Text;
}

struct KernelObject {
  code @0 :Data;
  source @1 :Text;
}

struct LinkRequest {
  target @0 :Target;
  objects @1 :List(Data);
}
