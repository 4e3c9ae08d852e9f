// A parser that does what its input says.
#include <sol/plugin.h>
#include <unistd.h>

#include <cstdlib>
#include <string_view>

namespace {

SolStatus parse(SolBytes request, const SolSink* answer) {
  const std::string_view order(request.data, request.size);
  if (order == "crash") std::abort();
  if (order == "hang") pause();
  answer->write(answer->context, request);  // No graph at all.
  return SOL_OK;
}

}  // namespace

const SolFrameworkPlugin* sol_framework_plugin() {
  static const SolFrameworkPlugin table{{sizeof(SolFrameworkPlugin), SOL_ABI_VERSION, "faulty", "1"}, parse};
  return &table;
}
