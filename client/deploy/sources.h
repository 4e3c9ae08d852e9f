// The text of a deployed model's files, from the kit's templates.
#pragma once

#include "client/deploy/program.h"

namespace sol::deploy {

// What any text comes to as the start of symbols and of files' names.
std::string nameInC(std::string_view title);

struct Sources {
  std::string library() const;
  std::string header() const;
  std::string example() const;
  std::string package() const;
  // For the kit's CMake project.
  std::string project() const;
  // LLVM IR, for sol-pack.
  std::string exports() const;

  std::string name;
  std::string system;
  std::vector<std::string> targets;
  bool isStatic;
  const Program& program;
};

}  // namespace sol::deploy
