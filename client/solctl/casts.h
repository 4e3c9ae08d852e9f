// Converts between the arrays in files and those of a model. A *coding* names a type of 8 bits or fewer that a program
// carries as one byte for each element. It is empty for any other type.
#pragma once

#include "client/program/array.h"

namespace sol::solctl {

// As the Python call does it: floats are rounded, and integers must keep their values. `name` is the input's.
program::Array asInput(const program::Array& given, DType dtype, std::string_view coding, std::string_view name);
// The numbers that the codes stand for, as float32, int8 or uint8.
program::Array asNumbers(const program::Array& output, std::string_view coding);

}  // namespace sol::solctl
