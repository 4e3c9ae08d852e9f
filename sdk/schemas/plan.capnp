@0x9b92e3521ca54030;
using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("sol::wire");

# All that a client needs to run a network.
struct Executable {
  retiredPlan @0 :AnyPointer;
  runtime @1 :Text;
  threads @2 :UInt32;
  symbols @3 :List(Text);  # One for each kernel number in the plan.
  code @4 :Data;  # The linked kernels, for the runtime's `load`.
  notes @5 :Text;  # JSON for people: what each kernel does.
  plan @6 :Data;  # As sol/plan.h lays it out.
}
