@0x9c337ceca17e4752;
using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("sol::wire");

# A frame is a little-endian 32-bit length and one message. Each side starts with a hello.
const protocolVersion :UInt32 = 1;

# Hashed whole into the plan's key.
struct CompileOptions {
  device @0 :Text;
  threads @1 :UInt32;
  autotuning @2 :Bool;
  determinism @3 :UInt32;  # The liberties that a device may take, as the bits of sol.Determinism.
}

# Never hashed.
struct RequestPolicy {
  compile @0 :Bool = true;
  budgetSeconds @1 :Float64;
  sizes @2 :List(Int64);  # The caller's values of #0, #1..., which tuning trials use.
  name @3 :Text;
  dimensions @4 :List(Int64);  # In place of `sizes`: the shapes of the caller's inputs, one after another.
}

struct CompileRequest {
  framework @0 :Text;
  model @1 :Data;
  options @2 :CompileOptions;
  policy @3 :RequestPolicy;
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
  }

  enum Topic {
    status @0;
    plugins @1;
    devices @2;
    cacheList @3;
    cacheStats @4;
  }
}

struct NetworkSummary {
  hash @0 :Text;
  inputs @1 :List(Text);  # Without the parameters.
  outputs @2 :List(Text);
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
}

struct Failure {
  status @0 :UInt32;  # A SolStatus.
  message @1 :Text;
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
  }
}
