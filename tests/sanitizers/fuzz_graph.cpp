// What the checking worker does with a parser's answer.
#include <cstdlib>

#include "daemon/worker/outline.h"
#include "ir/core/limits.h"
#include "ir/core/text.h"
#include "ir/wire/serialize.h"
#include "sdk/error.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace sol;
  ir::Graph network;
  std::string canonical;
  try {
    network = ir::checkedNetwork({data, size}, ir::kMaxNodes);
    canonical = toBytes(network);
    worker::sketchOf(network);
    worker::differences(network, ir::fromBytes(canonical));
  } catch (...) {
    if (currentError().status() == SOL_INTERNAL) throw;
    return 0;
  }
  // The compilers must read the very network that was checked.
  if (toText(ir::fromBytes(canonical)) != toText(network)) std::abort();
  return 0;
}
