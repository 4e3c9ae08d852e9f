@0x9c337ceca17e4752;
using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("sol::wire");

# A frame is a little-endian 32-bit length and one message. Each side starts with a hello.
const protocolVersion :UInt32 = 1;

# Grows when clients come to rely on something that an older daemon would pass over: a request, or a field of one or of
# a trace. The system daemon serves the clients from `oldestClient` up to its own revision.
const revision :UInt16 = 4;
# Grows when plans come to need something that older clients lack.
const oldestClient :UInt16 = 0;

# How the failure of a request starts if the daemon has the plugin, and not that architecture.
const noSuchDevice :Text = "the daemon has no device";

# Which operators work on 16-bit floats. They go by their names in the IR, and those in neither list keep float32.
struct Precision {
  dtype @0 :Text;  # "float16" or "bfloat16".
  always @1 :List(Text);  # Their operands are rounded, and their results may be kept so.
  follow @2 :List(Text);  # Their results may be kept so if their operands are.
  accumulators @3 :List(Accumulator);  # For those that need not sum in float32.

  struct Accumulator {
    operator @0 :Text;
    dtype @1 :Text;
  }
}

# From revision 4 on. A device that only the client can reach, and whose trials it therefore runs. The daemon takes its
# word, so the plans and the tuning records are that user's alone.
struct Remote {
  model @0 :Text;  # These four are as in a Device.
  extensions @1 :Text;
  imageWidth @2 :UInt16;
  imageHeight @3 :UInt16;
}

# Hashed whole into the plan's key.
struct CompileOptions {
  device @0 :Text;  # A name, or from revision 3 on "name:architecture".
  threads @1 :UInt32;
  autotuning @2 :Bool;
  determinism @3 :UInt32;  # The liberties that a device may take, as the bits of sol.Determinism.
  # The rest is from revision 2 on.
  frozen @4 :List(UInt32);  # The inputs whose values stay the same from call to call.
  precision @5 :Precision;  # Null for float32.
  keepLayouts @6 :Bool;  # Contractions write in row-major order, and not in the one that suits the device.
  compilerOptions @7 :Text;  # From revision 3 on. Words for the device's plugin, which refuses those that it lacks.
  remote @8 :Remote;  # Null for one of the daemon's own devices or targets.
}

# Never hashed.
struct RequestPolicy {
  compile @0 :Bool = true;
  budgetSeconds @1 :Float64;
  sizes @2 :List(Int64);  # The caller's values of #0, #1..., which tuning trials use.
  name @3 :Text;
  dimensions @4 :List(Int64);  # In place of `sizes`: the shapes of the caller's inputs, one after another.
  tuneMore @5 :Bool;  # A stored plan whose tuning is unfinished is tuned further, and replaced.
  card @6 :Text;  # The UUID of the caller's device, which tuning prefers to others like it.
}

struct CompileRequest {
  framework @0 :Text;
  model @1 :Data;
  options @2 :CompileOptions;
  policy @3 :RequestPolicy;
}

struct Pruning {
  unusedSeconds @0 :Float64;  # Lets go of what has not been used for this long,
  keepBytes @1 :UInt64;  # and then of the least recently used, until no more than this is left.
}

# Goes on from where the tuning of a network's plans stands. The answer is a report.
struct TuningRequest {
  network @0 :Text;  # The start of its hash.
  exhaustive @1 :Bool;
  seconds @2 :Float64;
  device @3 :Text;  # With these two, it is for the plans of that remote device. Without them, for no remote one's.
  remote @4 :Remote;
}

# The answer to a Trial.
struct Timed {
  ticket @0 :Data;
  measurement @1 :Data;
  failure @2 :Text;  # In its place, if the device has refused.
}

struct ClientMessage {
  union {
    hello @0 :UInt32;
    compile @1 :CompileRequest;
    report @2 :Topic;
    clearCache @3 :Text;  # A job's token, which clears once; empty always clears.
    stop @4 :Void;
    explain @5 :Text;  # The start of a network's hash. The answer is a report.
    source @6 :Text;  # A kernel's symbol. The report is its generated code, and not JSON.
    show @9 :Text;  # The start of a network's hash. The answer is a report, like those of the next two.
    prune @10 :Pruning;
    verify @11 :Void;
    exportAfter @12 :Text;  # The `last` of the batch before; empty at first.
    importBatch @13 :Data;  # A batch's `entries`. The answer is a report.
    tune @14 :TuningRequest;
    exportTuning @15 :Void;  # The report is the file that docs/formats.md describes.
    importTuning @16 :Data;  # Such a file. The answer is a report.
    timed @17 :Timed;
    reloadPlugins @18 :Text;  # For a private daemon, a new SOL_PLUGIN_PATH unless it is empty. The answer is a report.
  }
  revision @7 :UInt16;  # With the hello.
  all @8 :Bool;  # About every user, and not only the caller. For administrators, like `stop` and the imports.
  unverified @19 :Bool;  # With importBatch: its signatures do not count.

  enum Topic {
    status @0;
    plugins @1;
    devices @2;
    cacheList @3;
    cacheStats @4;
    activity @5;
    health @6;
    keys @7;
  }
}

struct NetworkSummary {
  hash @0 :Text;
  inputs @1 :List(Text);  # Without the parameters.
  outputs @2 :List(Text);
  miss @3 :Text;  # How it differs from the caller's nearest entry. Empty if another request compiles it.
}

struct Progress {
  stage @0 :Text;
  done @1 :UInt32;
  total @2 :UInt32;
}

# Comes with a sealed memfd that holds an Executable.
struct Compiled {
  hash @0 :Text;
  hit @1 :Bool;
  kernelsCompiled @2 :UInt32;
  kernelHits @3 :UInt32;
  tuningTrials @4 :UInt32;
  miss @5 :Text;  # Why it had to be compiled, when the caller first asked for it.
  warning @6 :Text;
}

struct Failure {
  status @0 :UInt32;  # A SolStatus.
  message @1 :Text;
}

struct Greeting {
  version @0 :Text;
  build @1 :Text;
  revision @2 :UInt16;
  oldestClient @3 :UInt16;
  frameworks @4 :List(Text);
  devices @5 :List(Text);  # Those that can run or have targets, under each of their names, and the plugins that use drivers.
  adminSocket @6 :Text;  # Empty if this connection is an administrator's already.
}

struct Batch {
  entries @0 :Data;  # As cache/records.capnp describes them. Empty after the last batch.
  count @1 :UInt32;
  last @2 :Text;
}

# The client is asked to time something on its remote device. It answers on a second connection, with `timed`.
struct Trial {
  ticket @0 :Data;
  union {
    kernels @1 :Data;  # A MeasureRequest.
    plans @2 :Data;  # A PlanRace.
  }
}

struct DaemonMessage {
  union {
    hello @0 :UInt32;
    compiling @1 :NetworkSummary;
    progress @2 :Progress;
    compiled @3 :Compiled;
    failure @4 :Failure;
    report @5 :Text;  # JSON.
    done @6 :Void;
    alive @8 :Void;  # Every few seconds of a wait, to clients from revision 1 on.
    batch @9 :Batch;
    trial @10 :Trial;
  }
  greeting @7 :Greeting;  # With the hello, from revision 1 on.
}
