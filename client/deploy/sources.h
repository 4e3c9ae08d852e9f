// The text of a deployed model's files, from the runtime's templates.
#pragma once

#include "client/deploy/tables.h"

namespace sol::deploy {

// Turns any text into a C identifier, which prefixes the model's symbols and file names.
std::string nameInC(std::string_view title);

// What the symbols of a method start with. `name` is the model's, in C.
std::string prefixOf(const std::string& name, std::string_view method);

struct Sources {
  std::string library() const;
  std::string header() const;
  std::string example() const;
  std::string package() const;
  // For the runtime's CMake project.
  std::string project() const;
  // LLVM IR, for sol-pack.
  std::string exports() const;

  std::string name;
  std::string system;
  std::vector<std::string> targets;
  bool isStatic;
  const Tables& tables;
};

}  // namespace sol::deploy
