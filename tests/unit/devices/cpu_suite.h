// The tests that run once for each architecture of the host.
#pragma once

#include <gtest/gtest.h>

#include "conformance/edges.h"
#include "tests/unit/devices/compiled.h"

namespace sol::ir {

class Cpu : public testing::TestWithParam<std::string> {};

// For kernels without register tiles, which need only one architecture of each vector width.
class CpuLanes : public Cpu {
 protected:
  // Every element must have the interpreter's bits, though one NaN is as good as another.
  static void expectIdentity(const Graph& graph, const std::vector<Tensor>& inputs, const std::vector<int64_t>& sizes);
};

// Small blocks, so that small graphs take every path: several passes, several blocks, narrow tiles.
const std::vector<std::string>& schedules();

// A number from the environment.
unsigned setting(const char* name, unsigned fallback);

// Compares the kernels with the interpreter, on random inputs for each set of `sizes`.
void expectAgreement(const Graph& graph, const Build& build, const std::vector<std::vector<int64_t>>& sizes);
void expectAgreement(const client::Executable& executable, const Graph& graph, const std::vector<Tensor>& inputs,
                     const std::vector<int64_t>& sizes);

// The linker refuses an undefined symbol, so this also shows that no kernel calls into a library.
void expectToLink(const Graph& graph, const std::string& architecture);

}  // namespace sol::ir
