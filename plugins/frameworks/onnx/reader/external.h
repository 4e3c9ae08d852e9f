#pragma once

#include <filesystem>

#include "plugins/frameworks/onnx/reader/message.h"
#include "support/os/descriptor.h"

namespace sol::onnx {

// A tensor's data in a separate file. That must be in the model's folder, or in the hub cache that the model links to.
class ExternalData {
 public:
  // `model` is empty for one that came from memory. `owner` names the tensor in messages.
  ExternalData(const std::vector<Message>& entries, int64_t bytes, const std::filesystem::path& model,
               std::string_view owner);

  void copyTo(uint8_t* memory) const;

 private:
  std::string name_;
  Descriptor file_;
  int64_t offset_ = 0;
  int64_t bytes_;
};

}  // namespace sol::onnx
