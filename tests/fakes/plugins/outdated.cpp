// A plugin for another version of the ABI.
#include <sol/plugin.h>

const SolFrameworkPlugin* sol_framework_plugin() {
  static const SolFrameworkPlugin table{{sizeof(SolFrameworkPlugin), 0, "outdated", "1"}, nullptr};
  return &table;
}
