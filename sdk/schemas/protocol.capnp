@0x9c337ceca17e4752;
using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("sol::wire");

using import "graph.capnp".Refusal;

# A frame is a little-endian 32-bit length and one message. The client and the daemon each start with a hello.
const protocolVersion :UInt32 = 1;

# Raised when clients start to rely on something that an older daemon would ignore: a new request, or a new field of a
# request or a trace. The system daemon serves the clients from `oldestClient` up to its own revision.
const revision :UInt16 = 9;
# Raised when plans start to need something that older clients lack.
const oldestClient :UInt16 = 6;

# The prefix of the error message when the daemon has the plugin, but not the requested architecture.
const noSuchDevice :Text = "the daemon has no device";

# Mixed precision: which operators, by their IR names, work on 16-bit floats. Those in neither list keep float32.
struct Precision {
  # "float16" or "bfloat16". With "int8" or "int4", the frozen weights of the operators in `always` are quantized instead.
  dtype @0 :Text;
  always @1 :List(Text);  # Their operands are rounded to `dtype`, and their results may stay in it.
  follow @2 :List(Text);  # Their results may stay in `dtype` if their operands are in it.
  accumulators @3 :List(Accumulator);  # For operators that need not accumulate in float32.

  purpose @4 :Purpose;  # Only for "int8" and "int4". docs/formats.md describes the further inputs and outputs.

  enum Purpose {
    run @0;
    plain @1;  # The same quantized arithmetic, on the kernels for floats.
    errors @2;  # The float network, which also measures what quantizing each layer would change.
    ranges @3;  # The float network, which also gathers statistics of each layer's input.
    export @4;  # Returns nothing but the quantized weights.
    import @5;  # As `run`, with those as further inputs.
  }

  struct Accumulator {
    operator @0 :Text;
    dtype @1 :Text;
  }
}

# A device that only the client can reach, so the client runs its tuning trials. The daemon cannot check the timings, so
# the plans and tuning records are private to that user. The fields are those of Device in device.capnp.
struct Remote {
  model @0 :Text;
  extensions @1 :Text;
  textureWidth @2 :UInt16;
  textureHeight @3 :UInt16;
}

# Hashed whole into the plan's key.
struct CompileOptions {
  device @0 :Text;  # A name, or "name:architecture".
  threads @1 :UInt32;
  autotuning @2 :Bool;
  determinism @3 :UInt32;  # The fast-math flags that a device may use, as the bits of sol.Determinism.
  frozen @4 :List(UInt32);  # The inputs whose values stay the same from call to call.
  precision @5 :Precision;  # Null for float32.
  keepLayouts @6 :Bool;  # Contractions write in row-major order, and not in the one that suits the device.
  compilerOptions @7 :Text;  # Flags for the device's plugin, which rejects any that it does not know.
  remote @8 :Remote;  # Null for one of the daemon's own devices or targets.
}

# Options that control how a request is served. They are never hashed into a key.
struct RequestPolicy {
  compile @0 :Bool = true;
  budgetSeconds @1 :Float64;
  retiredSizes @2 :List(Int64);
  name @3 :Text;
  dimensions @4 :List(Int64);  # The shapes of the caller's inputs, one after another, which tuning trials use.
  tuneMore @5 :Bool;  # A stored plan whose tuning is unfinished is tuned further, and replaced.
  gpu @6 :Text;  # The UUIDs that the caller sees, its own device's first, between spaces. Tuning uses no others.
}

struct CompileRequest {
  framework @0 :Text;
  model @1 :Data;
  options @2 :CompileOptions;
  policy @3 :RequestPolicy;
}

struct Pruning {
  unusedSeconds @0 :Float64;  # First releases the entries that have been unused for this long.
  keepBytes @1 :UInt64;  # After that, releases the least recently used entries until at most this much is left.
}

# Continues tuning a network's plans from their current state. The answer is a report.
struct TuningRequest {
  network @0 :Text;  # A prefix of its hash.
  exhaustive @1 :Bool;
  seconds @2 :Float64;
  device @3 :Text;  # Set together with `remote` to tune that remote device's plans. If unset, remote plans are skipped.
  remote @4 :Remote;
}

# The answer to a Trial.
struct Timed {
  ticket @0 :Data;
  measurement @1 :Data;
  failure @2 :Text;  # Set in place of `measurement` if the trial failed on the device.
}

struct ClientMessage {
  union {
    hello @0 :UInt32;
    compile @1 :CompileRequest;
    report @2 :Topic;
    clearCache @3 :Text;  # A job's token, so that the job clears only once. An empty one always clears.
    stop @4 :Void;
    explain @5 :Text;  # A prefix of a network's hash. The answer is a report.
    source @6 :Text;  # A kernel's symbol. The report is its generated code, and not JSON.
    show @9 :Text;  # A prefix of a network's hash. The answer is a report, as it is for `prune` and `verify`.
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
  all @8 :Bool;  # Applies the request to all users. Only for administrators, like `stop` and the imports.
  unverified @19 :Bool;  # With importBatch: signatures are not checked.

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
  refusals @2 :List(Refusal);
}

struct Greeting {
  version @0 :Text;
  build @1 :Text;
  revision @2 :UInt16;
  oldestClient @3 :UInt16;
  frameworks @4 :List(Text);
  devices @5 :List(Text);  # Every name of a device that can run or be targeted, and the plugins that use drivers.
  adminSocket @6 :Text;  # Empty if this connection is an administrator's already.
}

struct Batch {
  entries @0 :Data;  # As cache/store/records.capnp describes them. Empty after the last batch.
  count @1 :UInt32;
  last @2 :Text;
}

# The client is asked to time something on its remote device. It answers on a second connection, with `timed`.
struct Trial {
  ticket @0 :Data;
  union {
    kernels @1 :Data;  # A MeasureRequest.
    plans @2 :Data;  # A PlanBenchmark.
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
    alive @8 :Void;  # A heartbeat, sent every few seconds while the client waits.
    batch @9 :Batch;
    trial @10 :Trial;
  }
  greeting @7 :Greeting;  # With the hello.
}
