// Files that are taken for ONNX models.
#pragma once

#include <string_view>

namespace sol::onnx {

bool isLfsPointer(std::string_view bytes);
// What it is, by how it starts, to complete "it is ...". Empty if that is not known.
std::string_view otherFormat(std::string_view bytes);

}  // namespace sol::onnx
