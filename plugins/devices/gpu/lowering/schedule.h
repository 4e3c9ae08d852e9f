// What the GPUs' kernels know of their target, their knobs, and what their heuristics share.
#pragma once

#include "ir/schedule/kernel_kind.h"
#include "plugins/devices/gpu/lowering/workgroup.h"
#include "sdk/determinism.h"

namespace sol::gpu {

// Changes when old schedules lose their meaning.
inline constexpr uint32_t kScheduleVersion = 1;

// What a plugin's last step can do beyond what all can.
struct Features {
  bool wideVectors = false;  // Loads and stores of 16 bytes, of any dtype.
  bool narrowsFloat16 = false;
  bool narrowsBFloat = false;
  bool approximates = false;     // As in Conventions.
  int mostSharedBytes = 0;       // What a program may ask for, beyond Limits::sharedBytes.
  bool libraryFinishes = false;  // Whether the vendor's BLAS adds a bias, and rounds its result to 16 bits.
};

struct Machine {
  Limits limits;
  uint32_t determinism = 0;
  Features features;
  bool wideOffsets = false;  // Whether kernels count elements in 64 bits.

  ir::loop::Conventions conventions() const {
    return {.positions = wideOffsets ? DType::I64 : DType::I32,
            .widestLoad = limits.vector,
            .widensFloat16 = true,
            .simt = true,
            .widestBytes = features.wideVectors ? 16 : 0,
            .narrowsFloat16 = features.narrowsFloat16,
            .narrowsBFloat = features.narrowsBFloat,
            .approximates = features.approximates};
  }

  bool allows(uint32_t fastMathFlag) const { return (determinism & fastMathFlag) != 0; }
};

// A knob that a kind of kernel does not have is 0.
struct Schedule {
  // A workgroup's threads along M and N, or with `mma` its subgroups. For a reduction, `across` counts its teams.
  int down = 0;
  int across = 0;
  // A thread's tile: `rows` by `vectors` vectors of `width`. With `mma` the two count a subgroup's fragments, and for
  // attention a thread's queries and keys.
  int rows = 0;
  int vectors = 0;
  int width = 0;
  int depth = 0;    // The steps of K in one buffer of shared memory.
  int buffers = 0;  // The stages of the pipeline through shared memory. With 0, each thread reads the operands from
                    // global memory.
  int unroll = 0;
  int team = 0;   // The threads that share a reduction's row, a GEMV's dot product, or a lone query.
  int split = 0;  // Split-K divides K until there are this many workgroups in all.
  int pack = 0;   // Whether B is first packed into scratch memory, in the order in which threads read it.
  int mma = 0;
  int winograd = 0;
  int library = 0;  // Whether the vendor's BLAS does the matmul, where it is installed.

  friend auto operator<=>(const Schedule&, const Schedule&) = default;
};

inline constexpr auto kKnobs = std::to_array<ir::Knob<Schedule>>({{"down", &Schedule::down, 256},
                                                                  {"across", &Schedule::across, 256, true},
                                                                  {"rows", &Schedule::rows, 16},
                                                                  {"vectors", &Schedule::vectors, 8},
                                                                  {"width", &Schedule::width, 16, true},
                                                                  {"depth", &Schedule::depth, 256},
                                                                  {"buffers", &Schedule::buffers, 6},
                                                                  {"unroll", &Schedule::unroll, 16},
                                                                  {"team", &Schedule::team, 1024, true},
                                                                  {"split", &Schedule::split, 4096},
                                                                  {"pack", &Schedule::pack, 1},
                                                                  {"matrix", &Schedule::mma, 1},
                                                                  {"winograd", &Schedule::winograd, 1},
                                                                  {"library", &Schedule::library, 1}});

// Schedules that differ from one in a single knob.
struct Neighbours {
  using Field = int Schedule::*;

  void with(Field field, int value) {
    if (value > 0 || field == &Schedule::buffers) found.emplace_back(centre).*field = value;
  }
  // Doubles each, and then halves each.
  void vary(std::initializer_list<Field> fields) {
    for (const Field field : fields) with(field, centre.*field * 2);
    for (const Field field : fields) with(field, centre.*field / 2);
  }
  void toggle(Field field) { found.emplace_back(centre).*field = 1 - centre.*field; }
  void varyTeam() {
    for (const int team : {centre.team * 4, centre.team / 4, centre.team * 2, centre.team / 2})
      with(&Schedule::team, team);
  }

  const Schedule& centre;
  std::vector<Schedule> found;
};

// Fewer rows of a matrix, or queries, than this do not fill a tile.
inline constexpr int64_t kFewRows = 4;

// A node's axes, outermost first, in the memory order of the input that it is computed from.
Axes memoryOrder(const Kernel& kernel, NodeId node);
// Whether the code for one element is short enough to be repeated.
bool isLight(const Kernel& kernel);
// How many neighbouring elements a thread should work on, so that each of its accesses takes a whole vector.
int vectorWidth(const Kernel& kernel, const Machine& machine);
// The value with every symbol at 32, for heuristics.
int64_t typical(const Size& size);
// The least power of two that is not below `count`, capped at the largest that is not above `most`.
int powerOfTwoFor(int64_t count, int most);

}  // namespace sol::gpu
