// Cuts a program into segments, each of which becomes one plan. There is a cut wherever the host has to see a value:
// for a data-dependent shape, for a fallback, and for each branch, loop or list that is not lowered into a plan.
#pragma once

#include <variant>

#include "client/program/program.h"

namespace sol::program {

struct Segment {
  enum class Origin : uint8_t {
    Argument,
    Parameter,  // It belongs to the model, and may change.
    Constant,   // It belongs to the model, and never changes.
    Computed,
  };
  struct Input {
    int id;
    Origin origin;
    bool known = false;  // The plugin gets its contents.
  };

  // The positions of calibrated weights among the inputs, and of their tables.
  struct Calibrated {
    size_t weights;
    size_t statistics;
    bool keepsBits;
  };

  std::vector<Calibrated> calibration;
  std::vector<const Node*> nodes;
  std::vector<Input> inputs;
  std::vector<int> outputs;
  bool lowers = false;  // It has a built-in step, which the plugin may refuse.
};

struct Block {
  struct OwnStep {
    const Node* node;
    std::map<std::string, int64_t> numbers;  // Its attributes.
    std::optional<Array> blank;              // The result for an empty list, with a first size of 0.
    std::vector<Block> blocks;
  };

  const Node::Block* block;
  std::vector<std::variant<OwnStep, size_t>> steps;  // A number is an index into Schedule::segments.
};

// Which built-in steps become part of the segments, as far as they can.
enum class Lowering : uint8_t {
  None,
  Usual,  // All but the branches that read weights. As segments of their own, those get their weights prepacked.
  All,
};

// What becomes of the floats that are made of sizes, such as the scale that fits an image into a square.
enum class SizeFloats : uint8_t {
  Folded,    // The plugin folds them, and fixes the sizes unless the arithmetic is exact.
  Computed,  // They are data, so there is a cut where they become sizes again.
};

struct Schedule {
  // `live` lists the stored tensors that each call passes.
  Schedule(const Program& program, const std::vector<size_t>& live, Lowering lowering,
           SizeFloats floats = SizeFloats::Folded);

  Block main;
  std::vector<Segment> segments;
  bool cutsLists = false;  // A list would have to enter or leave a segment, so the schedule cannot be run.
};

// The size limit for a tensor that decides a shape.
inline constexpr int64_t kMostKnownElements = 1024;

}  // namespace sol::program
