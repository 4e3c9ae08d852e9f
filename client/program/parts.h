// Cuts parts out of a program, to bisect for the first node whose results differ from another runtime's. A cut is a
// position among the nodes of the main block.
#pragma once

#include "client/program/program.h"

namespace sol::program {

// The names of the values that are made before the cut, and used or yielded after it. Nothing if one has no name.
std::optional<std::vector<std::string>> namesAcross(const Program& program, size_t cut);

// The nodes between two cuts, as a program. It takes the original inputs and then the values that cross the first cut,
// which have these dtypes. It returns the values that cross the second.
std::shared_ptr<Program> partOf(const Program& program, size_t from, size_t to, const std::vector<DType>& dtypes);

}  // namespace sol::program
