// A model of ONNX, TensorFlow or NumPy, as docs/formats.md describes it, with the tensors that it stores.
#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "client/flow/array.h"
#include "client/prepared.h"

namespace sol::flow {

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
};

struct Node {
  struct Block;

  // It is one of the flow's own steps, and no framework's operator.
  bool isOwn() const { return op.starts_with("sol."); }

  std::string op;
  std::string name;
  std::vector<int> in;  // -1 for one that is left out.
  std::vector<int> out;
  std::vector<int> kept;  // The floats among its attributes that stay in the client.
  std::string attributes = "{}";
  int version = 0;
  bool counting = false;
  std::vector<Block> blocks;
  // Operands, as the plugin's table has them.
  std::vector<int> needed;
  std::vector<int> wanted;
  std::vector<int> read;  // All that it has, apart from those of which only the shape counts.
};

struct Node::Block {
  std::vector<int> in;
  std::vector<Node> nodes;
  std::vector<int> out;
};

struct Flow {
  // Each names all the operators that the framework's plugin lacks, if there are any.
  static std::shared_ptr<Flow> parse(const std::string& framework, std::string_view json,
                                     const std::vector<std::shared_ptr<char>>& memory);
  static std::shared_ptr<Flow> read(const std::string& framework, std::string_view bytes, const char* path = nullptr);
  static std::shared_ptr<Flow> open(const std::string& framework, const std::filesystem::path& path);

  std::string framework;
  std::string name;
  std::string ports;  // JSON: the "inputs" and the "outputs", as they were given.
  std::vector<Port> inputs;
  std::vector<std::string> outputs;  // Their names.
  std::vector<Stored> stored;
  std::map<int, std::string> names;  // Of the main block's values, where the model has given them any.
  Node::Block main;
  bool draws = false;  // One of its operators takes a random key.
  int values = 0;      // All ids are less.
  client::Shelf shelf;
};

}  // namespace sol::flow
