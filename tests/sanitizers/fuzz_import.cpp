// `solctl cache import`: the input as a file and, since no mutation gets past its checksums, as one batch. What was
// taken is then listed, explained and exported again.
#include "cache/transfer/transfer.h"
#include "client/connection/archive.h"
#include "daemon/reports/explanations.h"
#include "support/os/process.h"
#include "tests/sanitizers/scratch.h"

namespace {

void tolerating(const std::function<void()>& step) {
  try {
    step();
  } catch (...) {
    if (sol::currentError().status() != SOL_INVALID) throw;
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace sol;
  static cache::Store& store = *new cache::Store(scratchFolder(), {1U << 20U});
  tolerating([&] {
    const Descriptor file = sealedFile({data, size});
    client::ArchiveReader archive(descriptorPath(file.get()));
    while (const auto batch = archive.next()) importBatch(store, *batch);
  });
  tolerating([&] { importBatch(store, {data, size}); });
  if (store.usageIndex().usage(std::nullopt).entries == 0) return 0;

  tolerating([&] { daemon::explainNetwork(store, std::nullopt, ""); });
  if (importBatch(store, exportBatch(store, std::nullopt, "").entries).added > 0) std::abort();
  store.prune(std::nullopt, 0, 0);
  if (store.usageIndex().usage(std::nullopt).bytes > 0) std::abort();
  return 0;
}
