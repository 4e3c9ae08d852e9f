// Cuts a flow into segments, each of which becomes one plan. A cut lies wherever the host has to see a value: for a
// shape that follows from the data, a branch, a loop or a list.
#pragma once

#include <map>
#include <variant>

#include "client/flow/flow.h"

namespace sol::flow {

struct Segment {
  enum class Origin : uint8_t {
    Argument,
    Parameter,  // These two belong to the model. Only the second never changes.
    Constant,
    Computed,
  };
  struct Input {
    int id;
    Origin origin;
    bool known = false;  // The plugin gets its contents.
  };

  std::vector<const Node*> nodes;
  std::vector<Input> inputs;
  std::vector<int> outputs;
};

struct Program {
  struct OwnStep {
    const Node* node;
    std::map<std::string, int64_t> numbers;  // Its attributes.
    std::optional<Array> blank;              // What it makes of an empty list, with a first size of 0.
    std::vector<Program> blocks;
  };

  const Node::Block* block;
  std::vector<std::variant<OwnStep, size_t>> steps;  // A number is a segment's.
};

struct Schedule {
  // `live` are the stored tensors that each call gives.
  Schedule(const Flow& flow, const std::vector<size_t>& live);

  Program main;
  std::vector<Segment> segments;
};

// Of a tensor that decides a shape.
inline constexpr int64_t kMostKnownElements = 1024;

}  // namespace sol::flow
