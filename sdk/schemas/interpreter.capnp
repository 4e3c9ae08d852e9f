@0xd41c8f2a6b9e7353;
using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("sol::wire");

# The messages between the client and sol_interpreter.so. Private to one build, so the format may change freely.
using import "graph.capnp".DType;

struct InterpreterRequest {
  graph @0 :Data;  # A Graph without variable sizes.
  inputs @1 :List(Data);  # Their elements, in row-major order.
}

struct InterpreterResult {
  outputs @0 :List(Tensor);

  struct Tensor {
    dtype @0 :DType;
    shape @1 :List(Int64);
    elements @2 :Data;
  }
}
