// The compiler half. The daemon's workers load it, and store what it makes.
#include "ir/wire/serialize.h"
#include "sdk/export.h"
#include "sdk/schemas/device.capnp.h"
#include "sdk/wire.h"
#include "toy.h"

namespace {

using namespace sol;

// The description is all that steers the core's passes. It lists no composites, so softmax and the like are decomposed.
std::string describe(std::string_view /*request*/) {
  return encode<wire::Description>([](auto out) {
    auto device = out.initDevices(1)[0];
    device.setName("toy");
    device.setModel("The SDK's example");
    device.setArchitecture("c99");
    out.setRuntime("toy");
    out.setFusionLimit(16);
  });
}

// The result is stored under a key made of the request and of this file's bytes, so it may depend on nothing else.
std::string compile(std::string_view bytes) {
  const Decoded<wire::KernelRequest> request(bytes);
  const std::string text =
      toy::functionOf(request->getSymbol(), toy::loopsOf(ir::fromBytes(viewOf(request->getKernel()))));
  return encode<wire::KernelObject>([&](auto out) {
    out.setCode(dataOf(text));
    out.setSource(text);  // For sol.explain.
  });
}

// A code object is whatever the runtime half can load. Here that is one file of C.
std::string link(std::string_view bytes) {
  const Decoded<wire::LinkRequest> request(bytes);
  std::string binary = "#include <math.h>\n#include <stdint.h>\n#include <string.h>\n";
  for (const auto object : request->getObjects()) binary += viewOf(object);
  return binary;
}

}  // namespace

const SolCompilerPlugin* sol_compiler_plugin() {
  static const SolCompilerPlugin table{.header = {sizeof(SolCompilerPlugin), SOL_ABI_VERSION, "toy", "1.0"},
                                       .describe = exported<describe>,
                                       .schedules = nullptr,  // It has nothing to tune.
                                       .compile = exported<compile>,
                                       .link = exported<link>};
  return &table;
}
