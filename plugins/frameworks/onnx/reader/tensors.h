#pragma once

#include <sol/reader.h>

#include <filesystem>

#include "plugins/frameworks/onnx/reader/message.h"
#include "sdk/dtype.h"

namespace sol::onnx {

// One of TensorProto's data types.
struct ElementType {
  std::string_view name;  // As in the IR, if that has it.
  int bits;               // 0 if SOL has no way to hold it.

  // A coded type is one that the IR lacks. Its elements are stored one per byte.
  bool isCoded() const { return !dtypeNamed(name); }
  DType dtype() const { return dtypeNamed(name).value_or(DType::U8); }
};
ElementType elementType(int64_t number);
// Fails for one that SOL cannot hold. `owner` starts the message.
ElementType usableType(int64_t number, std::string_view owner);

// Copies a TensorProto's elements, from itself or from a file beside the model, to new memory of the host's.
void readTensor(const Message& tensor, const std::filesystem::path& model, const SolStorage& storage);
void* allocate(const SolStorage& storage, size_t bytes);

}  // namespace sol::onnx
