@0xdd69a2a110725855;
using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("sol::wire");

struct Device {
  name @0 :Text;  # What users type, such as "x86".
  model @1 :Text;
  architecture @2 :Text;
  unavailable @3 :Text;  # Why it cannot run here; empty if it can.
  runs @4 :List(Text);  # Every architecture whose code it can run, its own first.
  extensions @5 :Text;  # Features beyond its architecture, in the plugin's own notation.
  textureWidth @6 :UInt16;  # The largest texture width, in texels. 0 if the device has no textures.
  textureHeight @7 :UInt16;
  uuid @8 :Text;  # The same in every process, whichever devices are visible to it. Empty if the driver has none.
  load @9 :Float32;  # Recent utilization as a fraction, if it was requested. NaN if unknown.
}

# All that the core's passes know about a device.
struct Description {
  devices @0 :List(Device);
  runtime @1 :Text;  # The runtime half is sol_runtime_<runtime>.so.
  composites @2 :List(Text);  # The composite operators that it compiles whole.
  featureMajor @3 :Bool;  # Contractions prefer channels-first layouts.
  fusionLimit @4 :UInt32;  # The most operators in one kernel.
  scheduleVersion @5 :UInt32;  # Changes when old schedules lose their meaning.
  # Whether the bfloat16 weights in a `featureBlock` interleave pairs of channels, on devices that have extensions.
  pairsBFloat @7 :Bool;
  # If not 0, inference prefers channels-last instead, with frozen weights packed in blocks of this many features.
  featureBlock @6 :UInt32;
  # Its devices are behind a driver, which is slow to start and needs more system access than a compiler is given.
  # `devices` is then empty, and the runtime half's `devices` entry is called on demand.
  usesDriver @8 :Bool;
  targets @9 :List(Device);  # The architectures that it can compile for by name, without having the device.
  options @10 :List(Text);  # The flags that Target.options may contain.

  # What its kernels may have beyond one dense output and one anchor. The passes make nothing that it does not ask for.
  mostOutputs @11 :UInt32;  # The most outputs of one kernel. 0 means 1.
  writesInPlace @12 :Bool;  # It heeds a Port's `alias` and `subarray`.
  # If not 0, a kernel may have several reductions of the same rows, and outputs of either the rows' or the results'
  # shape. Its rows are then short, or at least this many.
  rowsOfGroup @13 :UInt32;
  boundsAttention @14 :Bool;  # Its attention operators may have key bounds.
  # It runs a thread for each few elements, as a GPU does. Its reductions of columns may then share a kernel as those of
  # rows do, if none reads another's result. Small elementwise kernels of one shape are merged to save launches, and the
  # gradient of a 16-bit tensor is rounded to 16 bits.
  simt @15 :Bool;
  # A kernel may be a chain of convolutions and pools, as ir/plan/plan.h describes it. A pointwise convolution may also
  # scale its input's channels as it reads them.
  chains @16 :Bool;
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
  candidates @2 :List(Text);  # Alternatives to the heuristic schedule, most promising first.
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
