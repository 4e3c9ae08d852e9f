// The PyTorch plugin's parser.
#include "plugins/frameworks/pytorch/table.h"
#include "tests/sanitizers/parsers.h"

extern "C" size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t most, unsigned seed) {
  static const std::vector<std::string> names = sol::fuzzing::namesIn(sol::pytorch::operators(), "aten::");
  return sol::fuzzing::mutateJson(data, size, most, seed, names);
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  sol::fuzzing::parse({data, size});
  return 0;
}
