#include <cstdio>

#include "plugins/frameworks/pytorch/table.h"

int main() {
  for (const auto& [name, translation] : sol::pytorch::operators()) std::printf("aten::%s\n", name.c_str());
}
