#include "conformance/suite.h"

#include <cfloat>
#include <cmath>

#include "conformance/edges.h"

namespace sol::conformance {
namespace {

// A device may flush subnormal results to zero.
std::string differenceOfEach(const ir::Graph& graph, const ir::Outputs& got, const ir::Outputs& wanted,
                             double relative) {
  if (!got || !wanted) return difference(got, wanted, 0);
  for (size_t output = 0; output < wanted->size(); ++output) {
    const double least = graph[graph.outputs()[output].node].type.dtype == DType::F64 ? DBL_MIN : FLT_MIN;
    for (size_t i = 0; i < wanted->at(output).elements.size(); ++i) {
      const ir::Scalar a = got->at(output).elements.at(i);
      const ir::Scalar b = wanted->at(output).elements[i];
      const bool close = std::isfinite(b.real) ? std::fabs(a.real - b.real) <= relative * std::fabs(b.real) + least
                                               : a.real == b.real || (std::isnan(a.real) && std::isnan(b.real));
      if (a.integer != b.integer || !close)
        return fmt::format("output {} element {} is {}/{}, not {}/{}", output, i, a.real, a.integer, b.real, b.integer);
    }
  }
  return "";
}

}  // namespace

std::string check(const Harness& harness, const Case& which, unsigned draw,
                  const std::function<void(const Built&)>& told) try {
  const ir::Graph graph = which.graph();
  const Built built = harness.build(graph, which.options, which.determinism, draw, which.sizes.back());
  if (told) told(built);
  if (draw != 0 && std::ranges::all_of(built.schedules, &std::string::empty)) return "";  // It has no knobs.
  const LoadedKernels kernels = harness.load(built);
  for (unsigned seed = 0; const std::vector<int64_t>& sizes : which.sizes) {
    std::vector<ir::Tensor> inputs = randomInputs(graph, sizes, seed++);
    if (which.prepare) which.prepare(inputs);
    const ir::Outputs wanted = interpret(graph, inputs, sizes);
    if (!wanted) return "the interpreter has no result";
    const ir::Outputs got = harness.run(built, kernels, inputs, sizes);
    const std::string found = which.relative > 0 ? differenceOfEach(graph, got, wanted, which.relative)
                                                 : difference(got, wanted, toleranceOf(graph));
    if (!found.empty()) return fmt::format("at sizes [{}], {}", fmt::join(sizes, ", "), found);
  }
  return "";
} catch (...) {
  return currentError().what();
}

}  // namespace sol::conformance
