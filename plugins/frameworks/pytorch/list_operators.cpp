#include <cstdio>

#include "plugins/frameworks/pytorch/table.h"

int main() {
  for (const auto& [name, translation] : sol::pytorch::operators())
    std::printf("%s%s\n", name.find("::") == std::string::npos ? "aten::" : "", name.c_str());
}
