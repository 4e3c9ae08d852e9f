// The kind of kernel for contractions: its heuristic, its knobs, and the choice among its algorithms. A convolution is
// an implicit GEMM, whose operand A is read through the window (Chetlur and others, "cuDNN", 2014).
//
//   library   the vendor's BLAS, and then the epilogue (split_k.cpp)
//   winograd  Winograd's method, for 3 x 3 filters (winograd.cpp)
//   matrix    tensor cores (mma.cpp)
//   pack      B is first copied into the order in which threads read it (packed.cpp)
//   otherwise tiles in registers (tiles.cpp)
//
// Each launch also goes by its sizes: an M or N below 4 takes the GEMV (gemv.cpp), and a long K with few tiles split-K.
#include <algorithm>

#include "ir/core/texture.h"
#include "plugins/devices/gpu/gemm/contraction.h"

namespace sol::gpu {
namespace {

// Tiles of 128 x 128 pay when there are enough of them to occupy a large GPU.
constexpr int64_t kManyLargeTiles = 128;
// The workgroups that keep a large GPU busy.
constexpr int kEnoughGroups = 256;

// Tensor cores truncate their sums, so a longer K needs the splits that a library may not make.
constexpr int64_t kLongestInLibrary = 1 << 15;

int teamFor(const Contraction& contraction, const Limits& limits) {
  if (limits.processor != 0) return contraction.b.liesAlongK ? std::max(limits.subgroup, 1) : 1;
  const int64_t results = typical(contraction.batches * max(contraction.a.extent, contraction.b.extent));
  const int most = results < 1024 ? 256 : contraction.b.liesAlongK ? 32 : 8;
  return powerOfTwoFor(typical(contraction.k()) / 16, std::min(most, limits.threads));
}

// Narrows the workgroup where the matrices would leave its threads idle.
void fit(Schedule& s, const Contraction& contraction, int rowsOfThread, int columnsOfThread) {
  const int threads = s.down * s.across;
  const auto needed = [](const Size& extent, int each) { return (typical(extent) + each - 1) / each; };
  s.across = powerOfTwoFor(needed(contraction.b.extent, columnsOfThread), s.across);
  s.down = powerOfTwoFor(needed(contraction.a.extent, rowsOfThread), std::min(threads / s.across, 2 * s.down));
}

// Whether both operands can go to shared memory as they are.
bool liesReady(const Contraction& contraction) {
  return std::ranges::all_of(std::array{&contraction.a, &contraction.b}, [&](const Contraction::Side* side) {
    const auto address = side->locate ? side->locate(0, 0, 0) : std::nullopt;
    return address && address->array.dtype == contraction.mmaType;
  });
}

Schedule tilesFor(const Contraction& contraction, const Machine& machine, bool mma) {
  const Limits& limits = machine.limits;
  Schedule s{.down = 16, .across = 16, .rows = 4, .vectors = 1, .width = 4, .depth = 16, .buffers = 2, .unroll = 4};
  if (mma) {
    // `rows` and `columns` are one subgroup's tile. On a GPU, a panel holds 64 bytes along K.
    const int columns = limits.processor != 0 ? 16 : 32;
    const int rows =
        limits.processor == 0 && typical(Tile::count(contraction, 128, 64)) >= kManyLargeTiles ? 64 : columns;
    s = {.down = 2,
         .across = 2,
         .rows = rows / limits.mmaM,
         .vectors = columns / limits.mmaN,
         .width = 4,
         .depth = limits.processor != 0 || contraction.mmaType == DType::F32 ? 16 : 32,
         .buffers = 2,
         .unroll = 1,
         .mma = 1};
    if (limits.copies != 0 && machine.features.mostSharedBytes > 0 && liesReady(contraction)) {
      s.buffers = 4;
      if (typical(Tile::count(contraction, 128, 128)) >= kManyLargeTiles) s.vectors = 64 / limits.mmaN;
    }
  } else if (contraction.dtype != DType::F32) {
    const int each = limits.float64 != 0 ? 2 : 1;
    s = {.down = 8, .across = 8, .rows = each, .vectors = each, .width = 1, .depth = 8, .buffers = 1, .unroll = 1};
  } else if (limits.processor != 0 && limits.subgroup == 0) {
    // Its threads run one after another, so each takes as large a tile as the registers hold.
    const int width = powerOfTwoFor(typical(contraction.b.extent), limits.vector);
    s = {.down = 8,
         .across = 1,
         .rows = 8,
         .vectors = typical(contraction.b.extent) > width ? 2 : 1,
         .width = std::max(width, ir::kTexel),
         .depth = 64,
         .unroll = 4};
    s.pack = contraction.hasColumnVectors(s.width) ? 0 : 1;
  } else if (limits.processor != 0) {
    s = {.down = 8, .across = 8, .rows = 8, .vectors = 4, .width = 4, .depth = 16, .buffers = 1, .unroll = 1};
  } else if (contraction.writesTexture) {
    s = {.down = 16, .across = 8, .rows = 4, .vectors = 1, .width = 4, .depth = 16, .unroll = 4};
  } else if (typical(Tile::count(contraction, 128, 128)) >= kManyLargeTiles &&
             typical(min(contraction.a.extent, contraction.b.extent)) >= 128) {
    s = {.down = 16, .across = 16, .rows = 8, .vectors = 2, .width = 4, .depth = 8, .buffers = 2, .unroll = 4};
  }
  while (s.down * s.across * (mma ? limits.subgroup : 1) > limits.threads && s.down > 1) s.down /= 2;
  if (!mma) fit(s, contraction, s.rows, s.vectors * s.width);
  const auto panelBytes = [&] {
    return (s.down * s.rows + s.across * s.vectors * s.width + 8) * s.depth * s.buffers * bytesOf(contraction.dtype);
  };
  while (!mma && s.depth > 1 && (panelBytes() > limits.sharedBytes - 128 || s.depth >= 2 * typical(contraction.k())))
    s.depth /= 2;
  if (s.buffers == 2 && s.down * s.across < 64 && !mma) s.buffers = 1;
  s.split = limits.processor != 0 ? 0 : kEnoughGroups;
  s.team = teamFor(typical(contraction.b.extent) < kFewRows ? contraction.transposed() : contraction, limits);
  return s;
}

Schedule heuristic(const Site& site) {
  const Contraction contraction = contractionOf(site);
  const bool mma = contraction.mmaType.has_value();
  Schedule s = tilesFor(contraction, site.machine, mma);
  if (!mma && allowsWinograd(site)) {
    // The filters are transformed in every call, which takes many pixels to repay.
    const Node& node = site.node();
    const Shape& weights = site.kernel[node.operands[1]].type.shape;
    s.winograd =
        typical(min(weights[0], weights[1])) >= 32 && typical(node.type.shape[2] * node.type.shape[3]) >= 196 ? 1 : 0;
  }
  return s;
}

// Whether these sizes take the GEMV, which has teams and no tiles.
bool takesGemv(const Contraction& contraction, const ir::Search& search) {
  return !contraction.writesTexture && search.valueOf(min(contraction.a.extent, contraction.b.extent)) < kFewRows;
}

std::vector<Schedule> candidates(const Site& site, const Schedule& s, const ir::Search& search) {
  Neighbours near{s};
  if (site.machine.limits.library != 0) near.toggle(&Schedule::library);
  if (s.library != 0) return near.found;
  const Contraction contraction = contractionOf(site);
  const bool maySplit = search.valueOf(contraction.k()) >= 2 * kLeastSteps;
  if (takesGemv(contraction, search)) {
    near.varyTeam();
    if (maySplit) near.vary({&Schedule::split});
    return near.found;
  }
  if (s.buffers == 4) {  // Deeper panels need fewer barriers. They fit in three buffers, and fill a whole SM.
    for (const auto& [down, across] : {std::pair(1, 2), std::pair(2, 1), std::pair(1, 1)}) {
      Schedule& deep = near.found.emplace_back(s);
      std::tie(deep.down, deep.across, deep.depth, deep.buffers) =
          std::tuple(s.down * down, s.across * across, s.depth * 2, 3);
    }
  }
  if (allowsWinograd(site) && s.mma == 0) near.toggle(&Schedule::winograd);
  if (contraction.mmaType) near.found.push_back(tilesFor(contraction, site.machine, s.mma == 0));
  if (s.mma == 0 && s.winograd == 0) near.toggle(&Schedule::pack);
  if (maySplit) {
    for (const int split : {s.split / 4, s.split * 4}) near.with(&Schedule::split, split);
  }
  const int stages = site.machine.limits.copies != 0 ? 4 : 2;
  for (int buffers = std::max(s.buffers - 2, 0); buffers <= stages; ++buffers) near.with(&Schedule::buffers, buffers);
  near.vary({&Schedule::vectors, &Schedule::rows, &Schedule::down, &Schedule::across});
  if (s.buffers > 0) near.vary({&Schedule::depth});
  if (s.mma == 0) near.vary({&Schedule::unroll, &Schedule::width});
  if (s.mma == 0) near.with(&Schedule::rows, s.rows * 3 / 4);
  return near.found;
}

std::string traitsOf(const Site& site, const ir::Search& search) {
  const Contraction contraction = contractionOf(site);
  std::string traits;
  for (const Contraction::Side* side : {&contraction.a, &contraction.b})
    traits += side->liesAlongK ? " along" : " across";
  if (contraction.mmaType) traits += fmt::format(" in {}", nameOf(*contraction.mmaType));
  if (allowsWinograd(site)) traits += " transformable";
  return takesGemv(contraction, search) ? traits + " few" : traits;
}

void lower(Lowering& out) {
  if (out.schedule.winograd != 0) return lowerWinograd(out);
  lowerContraction(out, contractionOf(out));
}

constexpr std::array kRequired{&Schedule::down,  &Schedule::across, &Schedule::rows,   &Schedule::vectors,
                               &Schedule::width, &Schedule::depth,  &Schedule::unroll, &Schedule::team};

}  // namespace

void lowerContraction(Lowering& out, const Contraction& contraction) {
  const Schedule& s = out.schedule;
  const auto tiled = [&] {
    const auto lower = s.mma != 0 ? lowerMma : s.pack != 0 ? lowerPacked : lowerTiles;
    if (contraction.writesTexture) return lower(out, contraction);
    const int rows = s.down * s.rows * (s.mma != 0 ? std::max(out.limits.mmaM, 1) : 1);
    const int columns = s.across * s.vectors * (s.mma != 0 ? std::max(out.limits.mmaN, 1) : s.width);
    withSplitK(out, contraction, Tile::count(contraction, rows, columns),
               s.buffers == 0 ? 1 : 2 + (rows + columns) / (s.down * s.across), lower);
  };
  const auto streamed = [&](const Contraction& thin) {
    withSplitK(out, thin, ceilDiv(thin.batches * thin.b.extent * s.team, 128), 1, lowerGemv);
  };
  const auto own = [&] {
    if (contraction.writesTexture) return tiled();
    out.either(
        contraction.a.extent, kFewRows, [&] { streamed(contraction); },
        [&] { out.either(contraction.b.extent, kFewRows, [&] { streamed(contraction.transposed()); }, tiled); });
  };
  if (s.library == 0) return own();
  out.either(contraction.k(), kLongestInLibrary + 1, [&] { lowerForLibrary(out, contraction); }, own);
}

extern constexpr KernelKind kGemm{
    [](const Site& site) { return isContraction(site.node()); }, lower, kRequired, heuristic, candidates, traitsOf};

}  // namespace sol::gpu
