@0xe3a1c5f07b92d846;
using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("sol::wire");

# What the store keeps, and what an export and the remote tier hold. docs/formats.md describes them.

struct Field {
  label @0 :Text;
  value @1 :Text;
}

struct Record {
  fields @0 :List(Field);  # The key's.
  value @1 :Data;
  parts @2 :List(Text);  # The ids of the entries that it was made from.
  recipe @3 :Data;  # For a plan: the Recipe with which the same build can make it again.
}

struct Owner {
  user @0 :UInt32;
  used @1 :Int64;  # Nanoseconds since 1970, like `made`.
  name @2 :Text;
  miss @3 :Text;
}

# An entry's metadata. It is small, so it can change without the record being written again.
struct Usage {
  bytes @0 :UInt64;
  made @1 :Int64;
  owners @2 :List(Owner);
  fields @3 :List(Field);  # The key's fields. This, `sketch` and `seconds` are only for plans.
  sketch @4 :Text;
  seconds @5 :Float64;
}

struct Exported {
  entries @0 :List(Entry);

  struct Entry {
    kind @0 :UInt8;
    record @1 :Record;
    name @2 :Text;
    sketch @3 :Text;
    seconds @4 :Float64;
    made @5 :Int64;
    tunedOn @6 :Text;  # In the remote tier, the model of the device that a tuned plan is for.
    signer @7 :Data;  # A public key. It and `signature` are empty if the entry is not signed.
    signature @8 :Data;
  }
}
