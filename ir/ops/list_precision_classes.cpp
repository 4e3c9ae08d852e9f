// A program for the build. It prints each operator's precision class, which is where the client's settings start from.
#include <array>
#include <iostream>

#include "ir/core/op.h"

int main() {
  constexpr std::array kNames{"exempt", "always", "follow", "never"};
  for (const sol::ir::OpInfo& info : sol::ir::operators())
    std::cout << info.name << ' ' << kNames.at(static_cast<size_t>(info.precision)) << '\n';
}
