// Prints a plugin's operators and their demands, for the client.
#include "plugins/frameworks/common/table.h"

int main() try {
  std::vector<std::string> entries;
  for (const auto& [name, op] : sol::frontend::operators()) {
    const auto& [translate, demands] = op;
    const auto& [needs, wants, looks, draws, count] = demands;
    entries.push_back(fmt::format(R"("{}": {{"needs": [{}], "wants": [{}], "looks": [{}], "draws": {}, "counts": {}}})",
                                  name, fmt::join(needs, ", "), fmt::join(wants, ", "), fmt::join(looks, ", "), draws,
                                  count != nullptr));
  }
  fmt::print("{{\n{}\n}}\n", fmt::join(entries, ",\n"));
} catch (...) {
  std::fputs(sol::currentError().what(), stderr);
  return 1;
}
