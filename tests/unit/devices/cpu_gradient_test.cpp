// Staged plans against the interpreter, which runs the whole derivative as one graph.
#include <algorithm>
#include <cmath>

#include "conformance/networks.h"
#include "ir/core/text.h"
#include "ir/library/arrays.h"
#include "ir/library/functions.h"
#include "ir/library/random.h"
#include "ir/passes/activity.h"
#include "tests/unit/devices/cpu_suite.h"

namespace sol::ir {
namespace {

using In = const Values&;
using SizeSets = std::vector<std::vector<int64_t>>;

// A pass that starts at `first`. Bit i of `present` says whether seed i is given, and the others are NaN.
struct Pass {
  int first;
  unsigned present;
};

// With all seeds, and with each alone, which starts at its own stage and also at the first.
std::vector<Pass> passesOf(const Derivative& derivative) {
  std::vector<Pass> passes{{0, ~0U}};
  for (size_t i = 0; i < derivative.outputGradients.size() && derivative.outputGradients.size() > 1; ++i) {
    passes.push_back({derivative.outputGradients[i].stage, 1U << i});
    if (derivative.outputGradients[i].stage > 0) passes.push_back({0, 1U << i});
  }
  return passes;
}

// The oracle gets zeros for absent seeds, and drops nothing, so it does not share the plan's way of leaving them out.
void expectPass(const client::Executable& executable, const Derivative& derivative, const std::vector<int64_t>& sizes,
                const Pass& pass) {
  std::vector<Tensor> given = randomInputs(derivative.graph, sizes, pass.present);
  std::vector<Tensor> plain = given;
  std::set<int> sources;
  for (size_t i = 0; const OutputGradient& seed : derivative.outputGradients) {
    const bool present = (pass.present >> i++ & 1) != 0;
    if (present) sources.insert(seed.output);
    if (seed.presence >= 0) given[seed.presence].elements = {{present ? 1 : 0}};
    if (seed.presence >= 0) plain[seed.presence].elements = {{1}};
    if (!present) std::ranges::fill(given[seed.buffer].elements, Scalar{0, NAN});
    if (!present) std::ranges::fill(plain[seed.buffer].elements, Scalar{});
  }
  const auto existing = [&](Outputs outputs) {
    for (size_t i = derivative.forward.outputs().size(); const Gradient& gradient : derivative.gradients) {
      const bool exists = std::ranges::any_of(gradient.sources, [&](int output) { return sources.contains(output); });
      if (outputs && !exists) outputs->at(i) = {};
      ++i;
    }
    return outputs;
  };
  const Outputs wanted = existing(interpret(derivative.graph, plain, sizes));
  ASSERT_TRUE(wanted.has_value());
  for (const bool fenceAtEnd : {true, false}) {
    const Outputs got = existing(runStages(executable, derivative, given, pass.first, fenceAtEnd));
    ASSERT_EQ(difference(got, wanted, toleranceOf(derivative.graph)), "")
        << fmt::format("sizes {}, from stage {} with seeds {:b}\n", fmt::join(sizes, " "), pass.first, pass.present)
        << toText(derivative.graph);
  }
}

void expectGradients(const Graph& network, const Build& build, const SizeSets& sizeSets) {
  SCOPED_TRACE(fmt::format("schedule \"{}\"", build.schedule));
  const Derivative derivative = differentiate(flattenBranches(network));
  ASSERT_FALSE(derivative.gradients.empty());
  const client::Executable executable(compileForCpu(network, build));
  for (const auto& sizes : sizeSets) {
    for (const Pass& pass : passesOf(derivative)) {
      if (!testing::Test::HasFailure()) expectPass(executable, derivative, sizes, pass);
    }
  }
}

// Compiling takes most of the time, so each architecture takes another third of the cases, unless SOL_TEST_SHARE is 1.
std::optional<Build> buildFor(unsigned number, const std::string& architecture) {
  const std::vector<std::string> all = hostArchitectures();
  const unsigned share = std::min<unsigned>(setting("SOL_TEST_SHARE", 3), all.size());
  if ((number + (std::ranges::find(all, architecture) - all.begin())) % share != 0) return std::nullopt;
  const LoweringOptions options{.layouts = (number + number / 2) % 2 == 0 ? Layouts::Chosen : Layouts::Other};
  return Build{architecture, 2 + number / 2 % 3, schedules()[number / 3 % 3], options};
}

// Runs a network with symbolic sizes, and with the last of them fixed. The dtypes take turns.
class Sweep {
 public:
  explicit Sweep(std::string architecture) : architecture_(std::move(architecture)) {}

  void operator()(std::vector<Shape> shapes, const SizeSets& sizeSets, const Formula& formula) {
    run(shapes, sizeSets, formula);
    for (Shape& shape : shapes) {
      for (Size& size : shape) size = size.evaluate(sizeSets.back());
    }
    run(shapes, {{}}, formula);
  }

 private:
  void run(const std::vector<Shape>& shapes, const SizeSets& sizeSets, const Formula& formula) {
    const DType dtype = (cases_ + 1) / 2 % 2 == 0 ? DType::F32 : DType::F64;
    if (const auto build = buildFor(cases_++, architecture_))
      expectGradients(networkOf(dtype, shapes, formula), *build, sizeSets);
  }

  std::string architecture_;
  unsigned cases_ = 0;
};

TEST_P(Cpu, GradientsOfConvolutions) {
  struct Layer {
    Shape image;
    Shape weights;
    Window window;
  };
  const Size n = Size::symbol(0);
  const Size m = Size::symbol(1);
  const Window plain{{}, {1, 1}, {1, 1}, {1, 1}};
  const Window strided{{}, {2, 2}, {1, 1}, {1, 1}};
  Sweep sweep(GetParam());
  for (const Layer& layer : std::vector<Layer>{
           {{n, 9, 5, m}, {19, 9, 3, 3}, plain},
           {{n, 2, 9, 19}, {7, 2, 3, 3}, plain},  // A sum for each image.
           {{n, 3, m, 21}, {5, 3, 3, 3}, strided},
           {{n, 19, 5, m}, {19, 1, 3, 3}, plain},
           {{n, 17, m, 7}, {17, 1, 3, 3}, strided},
           {{n, 2, 8, m}, {2, 1, 7, 7}, {{}, {1, 1}, {1, 1}, {3, 3}}},  // More taps than registers.
           {{n, 3, 4, m}, {6, 1, 3, 2}, plain},
           {{n, 6, m, 5}, {10, 3, 2, 3}, {{}, {1, 2}, {2, 1}, {1, 1}}},
           {{n, 18, 3, m}, {21, 18, 1, 1}, {{}, {2, 2}, {1, 1}, {0, 0}}},
           {{n, 3, 9, 13}, {11, 3, 4, 4}, {{}, {4, 4}, {1, 1}, {0, 0}}},
           {{n, 21, 4, m}, {6, 21, 5, 5}, {{}, {1, 1}, {1, 1}, {2, 2}}},  // More taps than lanes.
           {{n, 18, 5, m}, {16, 18, 3, 3}, strided},
           {{n, 5, m}, {33, 5, 5}, {{}, {3}, {2}, {4}}},
           {{n, 2, 3, m, 4}, {5, 2, 2, 3, 2}, {{}, {2, 1, 2}, {1, 1, 1}, {0, 1, 1}}},
       }) {
    sweep({layer.image, layer.weights}, {{1, 1}, {2, 11}}, [&](In in) {
      const int64_t groups = (layer.image[1] / layer.weights[1]).constant();
      return Values{tanh(convolve(in[0], in[1] * 0.25, layer.window, groups))};
    });
  }
}

TEST_P(CpuLanes, GradientsOfPools) {
  Sweep sweep(GetParam());
  for (const Op op : {Op::PoolMax, Op::PoolSum}) {
    for (const Window& window : {Window{{3, 3}, {2, 2}, {1, 1}, {1, 1}}, Window{{2, 3}, {1, 3}, {2, 1}, {1, 1}},
                                 Window{{2, 2}, {2, 2}, {1, 1}, {1, 0}}}) {
      sweep({{Size::symbol(0), 19, Size::symbol(1), 21}}, {{1, 1}, {2, 7}},
            [&](In in) { return Values{pool(op, make(Op::Relu, in), window)}; });
    }
  }
}

// Its sums are split by images or by lines. The ReLU's mask and the strided convolution's phases are not stored.
TEST_P(CpuLanes, GradientsOfBatchNorms) {
  Sweep sweep(GetParam());
  for (const auto [groups, stride] : {std::array{1, 1}, {1, 2}, {20, 1}, {20, 2}}) {
    sweep({{Size::symbol(0), 3, 13, Size::symbol(1)}, {20, 3, 1, 1}, {1, 20, 1, 1}, {20, 20 / groups, 3, 3}},
          {{1, 1}, {2, 22}}, [&, groups = groups, stride = stride](In in) {
            const Value x = convolve(in[0], in[1], {{}, {1, 1}, {1, 1}, {0, 0}}, 1);
            const Value normal = make(Op::Normalize, {x, number(x, 0.1)}, {0, 2, 3}) * in[2];
            return Values{convolve(make(Op::Relu, {normal}), in[3], {{}, {stride, stride}, {1, 1}, {1, 1}}, groups)};
          });
  }
}

TEST_P(Cpu, GradientsOfAttention) {
  const Size queries = Size::symbol(0);
  const Size keys = Size::symbol(1);
  const SizeSets sizes{{1, 1}, {5, 37}, {70, 19}};
  Sweep sweep(GetParam());
  for (const int64_t width : {17, 6}) {
    std::vector<Shape> shapes{{2, queries, 17}, {2, keys, 17}, {2, keys, width}, {}, {2, queries, keys}};
    sweep(shapes, sizes, [](In in) { return Values{make(Op::Attention, in)}; });
    shapes.push_back(shapes.back());
    sweep(shapes, sizes, [](In in) { return Values{make(Op::Attention, in)}; });
  }
  // As in a decoder: one tensor holds all heads, the mask is causal, and dropout's factors are drawn on the way.
  sweep({{queries, 3, 2, 9}}, {{1}, {35}}, [](In in) {
    Graph& graph = *in[0].graph;
    const Value heads = permute(in[0], {1, 2, 0, 3});
    const Shape scores{2, in[0].shape()[0], in[0].shape()[0]};
    const Value bias = select(less(iota(graph, scores, 2), iota(graph, scores, 1)), number(heads, 0), -HUGE_VAL);
    const Value factors = dropoutFactors(extent(graph, 123456789012), scores, number(heads, 0.25));
    return Values{make(Op::Attention,
                       {take(heads, 0, 0), take(heads, 0, 1), take(heads, 0, 2), number(heads, 0.3), bias, factors})};
  });
}

TEST_P(Cpu, GradientsOfProducts) {
  const Size rows = Size::symbol(0);
  const SizeSets sizes{{1}, {5}, {67}};
  Sweep sweep(GetParam());
  for (const auto [inner, columns] : {std::array{37, 21}, {3, 70}, {65, 2}}) {
    sweep({{rows, inner}, {inner, columns}}, sizes, [](In in) { return Values{make(Op::Matmul, in)}; });
    sweep({{rows, inner}, {columns, inner}, {columns}}, sizes,
          [](In in) { return Values{make(Op::Gelu, {make(Op::Matmul, {in[0], transpose(in[1], 0, 1)}) + in[2]})}; });
    sweep({{2, inner, rows}, {2, columns, inner}}, sizes,
          [](In in) { return Values{make(Op::Matmul, {transpose(in[0], 1, 2), transpose(in[1], 1, 2)})}; });
  }
}

TEST_P(CpuLanes, GradientsOfLookUpsAndSlices) {
  const Size n = Size::symbol(0);
  Sweep sweep(GetParam());
  // The last size is enough to be divided among threads.
  for (const int axis : {0, 1}) {
    sweep({{n, 131}}, {{1}, {axis == 0 ? 1100 : 190}}, [&](In in) {
      const Size count = in[0].shape()[axis];
      return Values{lookUp(in[0], axis, scattered(*in[0].graph, {count + 9}, count))};
    });
  }
  for (const int64_t step : {2, 3, -2}) {
    sweep({{3, n}}, {{1}, {2}, {71}}, [&](In in) {
      const Size count = in[0].shape()[1];
      const Value some = slice(in[0], 1, step > 0 ? 0 : count - 1, ceilDiv(count, std::abs(step)), step);
      return Values{interleave({some, some * some}, 1)};
    });
  }
}

TEST_P(CpuLanes, GradientsOfDropout) {
  Sweep sweep(GetParam());
  for (const double rate : {0.0, 0.3}) {
    sweep({{Size::symbol(0), 37}, {}}, {{1}, {9}}, [&](In in) {
      const Value key = cast(in[1] * 0x1p50, DType::I64);
      return Values{tanh(in[0]) * dropoutFactors(key, in[0].shape(), detached(abs(in[1])) * rate)};
    });
  }
}

// Each layer's result is an output, so each is a stage.
TEST_P(CpuLanes, PassesThatStartAtLaterStages) {
  Sweep sweep(GetParam());
  for (const int checkpoints : {0, 1, 3}) {
    sweep({{Size::symbol(0), 7}, {7, 7}, {7, 7}, {7}}, {{1}, {19}}, [&](In in) {
      Values outputs;
      Value x = in[0];
      for (int layer = 0; layer < 3; ++layer) {
        x.graph->setCheckpoint(checkpoints == 3 ? layer + 1 : checkpoints);
        const Value normal = make(Op::Normalize, {x, number(x, 0.1)}, {1}) * in[3];
        x = x + make(Op::Relu, {make(Op::Matmul, {normal, in[1 + layer % 2]})});
        outputs.push_back(x);
      }
      outputs.push_back(mean(x * outputs.front(), {1}));
      return outputs;
    });
  }
}

bool hasAllRules(const Graph& graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (lacksGradient(graph[id].op)) return false;
  }
  return true;
}

TEST_P(Cpu, GradientsOfRandomGraphs) {
  const unsigned first = setting("SOL_TEST_SEED", 0);
  for (unsigned seed = first; seed < first + setting("SOL_TEST_GRAPHS", 21) && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Graph drawn = randomGraph(seed);
    // Its own outputs may all be made of constants.
    const Value always = make(Op::Tanh, {{&drawn, drawn.inputs().front().node}});
    drawn.addOutput(always.id, axesBetween(0, always.rank()));
    const Graph graph = madeDifferentiable(drawn);
    const std::optional<Build> build = buildFor(seed, GetParam());
    if (build && hasAllRules(graph)) expectGradients(graph, *build, {{3, 9}, {17, 2}});
  }
}

}  // namespace
}  // namespace sol::ir
