#include "plugins/frameworks/onnx/reader/message.h"

#include <algorithm>
#include <protozero/pbf_reader.hpp>

namespace sol::onnx {

Message::Message(std::string_view bytes) try : whole_(bytes) {
  for (protozero::pbf_reader reader(bytes.data(), bytes.size()); reader.next();) {
    Field& field = fields_.emplace_back(Field{reader.tag(), reader.wire_type() == protozero::pbf_wire_type::varint});
    if (field.isVarint) {
      field.integer = reader.get_int64();
    } else if (reader.wire_type() == protozero::pbf_wire_type::length_delimited) {
      const protozero::data_view view = reader.get_view();
      field.bytes = {view.data(), view.size()};
    } else {
      const char* const start = reader.data().data();
      reader.skip();
      field.bytes = {start, reader.data().data()};
    }
  }
} catch (const protozero::end_of_buffer_exception&) {
  throw Malformed{true};
} catch (const protozero::exception&) {
  throw Malformed{false};
}

bool Message::has(uint32_t number) const { return std::ranges::count(fields_, number, &Field::number) > 0; }

int64_t Message::integer(uint32_t number) const {
  const std::vector<int64_t> all = integers(number);
  return all.empty() ? 0 : all.back();
}

std::string_view Message::bytes(uint32_t number) const {
  std::string_view last = "";  // NOLINT(readability-redundant-string-init): it must not be null.
  for (const Field& field : fields_) last = field.number == number && !field.isVarint ? field.bytes : last;
  return last;
}

std::vector<int64_t> Message::integers(uint32_t number) const try {
  std::vector<int64_t> all;
  for (const Field& field : fields_) {
    if (field.number != number) continue;
    if (field.isVarint) all.push_back(field.integer);
    for (const char* at = field.bytes.data(); at != field.bytes.data() + field.bytes.size();)
      all.push_back(static_cast<int64_t>(protozero::decode_varint(&at, field.bytes.data() + field.bytes.size())));
  }
  return all;
} catch (const protozero::exception&) {
  throw Malformed{false};
}

std::string Message::fixed(uint32_t number) const {
  std::string all;
  for (const Field& field : fields_) all += field.number == number ? field.bytes : "";
  return all;
}

std::vector<std::string> Message::texts(uint32_t number) const {
  std::vector<std::string> all;
  for (const Field& field : fields_) {
    if (field.number == number) all.emplace_back(field.bytes);
  }
  return all;
}

std::vector<Message> Message::messages(uint32_t number) const {
  std::vector<Message> all;
  for (const Field& field : fields_) {
    if (field.number != number) continue;
    if (field.isVarint) throw Malformed{false};
    all.emplace_back(field.bytes);
  }
  return all;
}

}  // namespace sol::onnx
