#pragma once

#include <sol/sol.h>

#include <nlohmann/json.hpp>

#include "client/program/model.h"

// Either a model that was read from a file or from bytes, or a program that is being built as JSON.
struct SolGraph {
  sol::client::Model model() const;

  std::optional<sol::client::Model> read;
  nlohmann::json program;
  std::vector<std::shared_ptr<char>> memory;
  int opset = 0;
  SolValue values = 0;
};
