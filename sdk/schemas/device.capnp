@0xdd69a2a110725855;
using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("sol::wire");

struct Device {
  name @0 :Text;  # What users type, such as "x86".
  model @1 :Text;
  architecture @2 :Text;
  unavailable @3 :Text;  # Why it cannot run here; empty if it can.
  runs @4 :List(Text);  # Every architecture whose code it can run, its own first.
  extensions @5 :Text;  # What it has beyond its architecture, in the plugin's own words.
  imageWidth @6 :UInt16;  # The most texels of an image. 0 if it has none.
  imageHeight @7 :UInt16;
  uuid @8 :Text;  # The same in every process, whichever devices that sees. Empty if the driver has none.
  load @9 :Float32;  # The share of the last moment that it has worked, if that was asked for. NaN if unknown.
}

# All that the core's passes know about a device.
struct Description {
  devices @0 :List(Device);
  runtime @1 :Text;  # The runtime half is sol_runtime_<runtime>.so.
  composites @2 :List(Text);  # The composite operators that it compiles whole.
  featureMajor @3 :Bool;  # Contractions want their features outermost in memory.
  fusionLimit @4 :UInt32;  # The most operators in one kernel.
  scheduleVersion @5 :UInt32;  # Changes when old schedules lose their meaning.
  # If it is not 0, inference wants features innermost instead, and frozen weights in blocks of this many features.
  pairsBFloat @7 :Bool;  # In such a block, bfloat16 weights lie with two consecutive channels together, for the devices that have
                          # extensions.
  featureBlock @6 :UInt32;
  # Its devices are behind a driver, which is slow to start and needs more of the system than a compiler may have. It
  # then lists none, and its runtime half's `devices` is asked when somebody wants one.
  usesDriver @8 :Bool;
  targets @9 :List(Device);  # Those that it can compile for by their architecture's name, without the device.
  options @10 :List(Text);  # The words that Target.options may have.
}

struct Target {
  architecture @0 :Text;
  threads @1 :UInt32;
  determinism @2 :UInt32;  # As in CompileOptions.
  extensions @3 :Text;
  options @4 :Text;  # As in CompileOptions.
}

struct SchedulesRequest {
  target @0 :Target;
  kernel @1 :Data;  # A Graph.
  sizes @2 :List(Int64);
  reach @3 :Reach;
  around @4 :Text;  # The schedule whose neighbours are wanted. Empty for the heuristic one.

  enum Reach {
    likely @0;  # A few, for a first compile.
    neighbours @1;  # Each differs in one knob.
    all @2;
  }
}

struct Schedules {
  problem @0 :Text;  # Equal for kernels that should share a tuning record.
  cost @1 :Float64;  # Rough operation count, to find the hottest kernels.
  candidates @2 :List(Text);  # Rivals of the heuristic schedule, most promising first.
  # Problems of one family differ only in their extents, and take each other's schedules.
  family @3 :Text;
  extents @4 :List(Int64);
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
