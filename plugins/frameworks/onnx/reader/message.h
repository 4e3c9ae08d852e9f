#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace sol::onnx {

// One level of a protobuf message, which points into the bytes that it was read from. Fields go by their numbers in
// onnx.proto. For a field that is not repeated, the last occurrence counts.
class Message {
 public:
  // Thrown for bytes that end too early, or are no such message.
  struct Malformed {
    bool cutShort;
  };

  explicit Message(std::string_view bytes);

  // The bytes that it was read from.
  std::string_view whole() const { return whole_; }
  bool has(uint32_t number) const;
  int64_t integer(uint32_t number) const;
  std::string_view bytes(uint32_t number) const;
  std::string text(uint32_t number) const { return std::string(bytes(number)); }
  Message message(uint32_t number) const { return Message(bytes(number)); }

  // Both accept packed fields too. fixed() returns the raw bytes of floats.
  std::vector<int64_t> integers(uint32_t number) const;
  std::string fixed(uint32_t number) const;
  std::vector<std::string> texts(uint32_t number) const;
  std::vector<Message> messages(uint32_t number) const;

 private:
  struct Field {
    uint32_t number;
    bool isVarint;
    int64_t integer;
    std::string_view bytes;
  };

  std::string_view whole_;
  std::vector<Field> fields_;
};

}  // namespace sol::onnx
