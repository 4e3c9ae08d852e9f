// Recognizes other formats that are mistaken for ONNX models.
#pragma once

#include <string_view>

namespace sol::onnx {

bool isLfsPointer(std::string_view bytes);
// Identifies a file by its first bytes, to complete "it is ...". Empty if it is unknown.
std::string_view otherFormat(std::string_view bytes);

}  // namespace sol::onnx
