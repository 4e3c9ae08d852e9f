#pragma once

#include <sol/sol.h>

#include <nlohmann/json.hpp>

#include "client/model.h"

// It was read, or else it is being built as a flow.
struct SolGraph {
  sol::client::Model model() const;

  std::optional<sol::client::Model> read;
  nlohmann::json flow;
  std::vector<std::shared_ptr<char>> memory;
  int opset = 0;
  SolValue values = 0;
};
