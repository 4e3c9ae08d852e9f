@0xbbdda2ce7ec4b42a;
using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("sol::wire");

# As sol/dtypes.h lists them.
enum DType {
  bool @0;
  u8 @1;
  i32 @2;
  i64 @3;
  f32 @4;
  i8 @5;
  i16 @6;
  u16 @7;
  u32 @8;
  u64 @9;
  f16 @10;
  bf16 @11;
  f64 @12;
}

# One row of a table of symbolic size expressions. Other structs refer to a size by its row number.
struct SizeStep {
  kind @0 :Kind;
  a @1 :Int64;  # The value of a constant, the number of a symbol, or an earlier row.
  b @2 :Int64;  # An earlier row.

  enum Kind {
    constant @0;
    symbol @1;
    add @2;
    mul @3;
    floorDiv @4;
    min @5;
    max @6;
  }
}

struct Node {
  op @0 :Text;  # As in the text form, so that a new operator needs no new schema.
  operands @1 :List(UInt32);  # Earlier nodes.
  attributes @2 :List(UInt32);  # Sizes.
  dtype @3 :DType;
  shape @4 :List(UInt32);  # Sizes.
  integer @5 :Int64;  # The value of an integer or boolean constant.
  real @6 :Float64;  # The value of a floating-point constant.
  regions @7 :List(Graph);
  checkpoint @8 :UInt16;  # If not 0, the node's checkpoint group, which is rematerialized in the backward pass.
}

struct Port {
  node @0 :UInt32;
  order @1 :List(UInt32);  # The dimensions in memory order, outermost first.
  parameter @2 :Bool;
  differentiable @3 :Bool;
  texture @4 :UInt16;  # Only in a kernel. If not 0, the tensor is in a texture, as ir/core/texture.h describes.
  # For an input, -1 or the position of an output. A network's caller may give that output the input's memory. A
  # kernel's always does, and the kernel must read the input through the output's address.
  alias @5 :Int32 = -1;
  # Only for a kernel's output that is a part of its buffer. These sizes count elements: the part's offset, the whole
  # buffer's length, and then the part's stride along each dimension.
  subarray @6 :List(UInt32);
  # For an input with an alias: the network writes only elements that mean nothing to its caller yet. It may then do so
  # before its checks have passed.
  appends @7 :Bool;
}

# A node of a model that its framework's plugin cannot translate.
struct Refusal {
  node @0 :UInt32;  # Its position in the model.
  status @1 :UInt32;  # A SolStatus.
  subject @2 :Text;  # The node, as a message names it.
  reason @3 :Text;
}

# A network, a region or a kernel.
struct Graph {
  sizes @0 :List(SizeStep);
  nodes @1 :List(Node);
  inputs @2 :List(Port);
  outputs @3 :List(Port);
  assumptions @4 :List(UInt32);  # Sizes that must not be negative.
  checks @5 :List(UInt32);  # Boolean scalars that must be true.
  refusals @6 :List(Refusal);  # If a plugin lists any, it has made no network, and the other fields are empty.
}
