// A program: an ONNX, TensorFlow or NumPy model with its control flow and weights, as docs/formats.md describes it.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <set>

#include "client/execution/prepacked.h"
#include "client/program/array.h"

namespace sol::program {

struct Port {
  struct Dimension {
    int64_t size = -1;  // If it is fixed.
    std::string name;
  };

  int id;
  std::string name;
  DType dtype;
  std::optional<std::vector<Dimension>> shape;
  bool parameter = false;  // It belongs to the model, and not to the call.

  // As "float32[batch, 3]".
  std::string text() const;
};

struct Stored {
  int id;
  std::string name;
  Array array;
  bool trainable = false;
  bool optional = false;  // A call may give another value.
  int statistics = -1;    // For calibrated weights, the id of their table.
  bool keepsBits = false;
};

struct Node {
  struct Block;

  // The node as the model's file has it, from which the framework's own runtime can run it.
  struct Source {
    std::string json;
    std::vector<int> in;
  };

  // Whether it is a built-in step, such as control flow or a fallback, and not an operator for the plugin.
  bool isOwn() const { return isFallback || op.starts_with("sol."); }
  // Hands it to the framework's runtime. It must have a source.
  void fallBack();

  std::string op;
  std::string name;
  std::vector<int> in;  // -1 for one that is left out.
  std::vector<int> out;
  std::vector<int> kept;  // The ids of the float tensors among its attributes, which stay in the client.
  std::string attributes = "{}";
  int version = 0;
  bool counting = false;
  std::vector<Block> blocks;
  // The operands whose values the plugin must know (`needed`) or can use if they are static (`wanted`).
  std::vector<int> needed;
  std::vector<int> wanted;
  std::vector<int> read;  // All operands but those of which only the shape matters.
  int number = -1;        // It identifies the node in its program.
  std::optional<Source> source;
  bool isFallback = false;
};

struct Node::Block {
  std::vector<int> in;
  std::vector<Node> nodes;
  std::vector<int> out;
};

// What becomes of the operators that the framework's plugin lacks.
enum class Lacking : uint8_t {
  Refuse,    // Reading fails, with a message that names them all.
  FallBack,  // The same, unless each has a source.
};

struct Program {
  static std::shared_ptr<Program> parse(const std::string& framework, std::string_view json,
                                        const std::vector<std::shared_ptr<char>>& memory,
                                        Lacking lacking = Lacking::Refuse);
  static std::shared_ptr<Program> read(const std::string& framework, std::string_view bytes, const char* path = nullptr,
                                       Lacking lacking = Lacking::Refuse);
  static std::shared_ptr<Program> open(const std::string& framework, const std::filesystem::path& path,
                                       Lacking lacking = Lacking::Refuse);

  // A weight's position among the stored tensors, with its table and whether it keeps more bits.
  using Calibration = std::vector<std::tuple<size_t, Array, bool>>;
  // The same program with those tables. It shares this one's memory, and must not outlive it.
  std::shared_ptr<Program> calibrated(const Calibration& calibration) const;
  // It shares this one's memory, and has no prepacked weights yet.
  std::shared_ptr<Program> copy() const;

  std::string framework;
  std::string name;
  std::string ports;  // JSON: the "inputs" and the "outputs", as they were given.
  std::vector<Port> inputs;
  std::vector<std::string> outputs;  // Their names.
  std::vector<Stored> stored;
  std::map<int, std::string> names;  // The names of the main block's values, where the model has any.
  Node::Block main;
  bool draws = false;       // One of its operators takes a random key.
  int values = 0;           // An upper bound on the value ids.
  bool hasCodings = false;  // Some of its bytes stand for a type that the IR lacks.
  client::PrepackCache prepackCache;
};

// Fails if the plugin refuses a node for a reason that no call could avoid. It may miss one that follows a list or an
// input of unknown rank, or that is in only one branch of an `if`.
void requireTranslatable(const Program& program);

// Adds every value that these nodes and their inner blocks use, and the values `out` that they yield.
void addUses(std::span<const Node> nodes, const std::vector<int>& out, std::set<int>& uses);

}  // namespace sol::program
