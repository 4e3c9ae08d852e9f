// The vendors' instructions, after NVIDIA's PTX ISA, AMD's CDNA and RDNA 3 ISA guides, and cl_intel_subgroups.
//
// Matrices are given as "which lane and register hold element (i, k)", where the plugins' tables say the reverse.
#include <algorithm>
#include <bit>
#include <cmath>

#include "ir/core/scalar.h"
#include "sdk/error.h"
#include "tests/fakes/drivers/emulator.h"

namespace sol::testing {
namespace {

using Lanes = std::span<Lane>;
using enum Meaning::Scope;

float widened(uint16_t bits, DType dtype) {
  static const std::vector<float> kHalves = [] {
    std::vector<float> all;
    while (all.size() <= UINT16_MAX) all.push_back(static_cast<float>(ir::Scalar::ofBits(DType::F16, all.size()).real));
    return all;
  }();
  return dtype == DType::F16 ? kHalves[bits] : std::bit_cast<float>(uint32_t{bits} << 16U);
}

template <int kRows, int kColumns, int kDepth>
void multiply(const auto& left, const auto& right, const auto& addTo) {
  std::array<std::array<float, kDepth>, kColumns> columns{};
  for (int k = 0; k < kDepth * kColumns; ++k) columns[k / kDepth][k % kDepth] = right(k % kDepth, k / kDepth);
  for (int i = 0; i < kRows; ++i) {
    std::array<float, kDepth> row{};
    for (int k = 0; k < kDepth; ++k) row[k] = left(i, k);
    for (int j = 0; j < kColumns; ++j) {
      float sum = 0;
      for (int k = 0; k < kDepth; ++k) sum += row[k] * columns[j][k];
      addTo(i, j, sum);
    }
  }
}

// Its operands are A's registers, B's and C's. A register has two 16-bit elements, or one TF32 whose low bits are
// unread.
template <DType kType, int kDepth>
void mma(Lanes lanes) {
  constexpr int kPacked = kType == DType::F32 ? 1 : 2;
  constexpr int kPieces = kDepth / (4 * kPacked);
  const auto element = [&](int group, int k, int position) {
    const Lane& lane = lanes[4 * group + k / kPacked % 4];
    return kPacked == 1 ? std::bit_cast<float>(lane.operand<uint32_t>(position) & 0xffffe000U)
                        : widened(lane.operand<uint16_t>(position, k % 2), kType);
  };
  multiply<16, 8, kDepth>([&](int i, int k) { return element(i % 8, k, i / 8 + 2 * (k / (4 * kPacked))); },
                          [&](int k, int j) { return element(j, k, 2 * kPieces + k / (4 * kPacked)); },
                          [&](int i, int j, float sum) {
                            const Lane& lane = lanes[4 * (i % 8) + j / 2];
                            const int own = 2 * (i / 8) + j % 2;
                            lane.give(lane.operand<float>(3 * kPieces + own) + sum, own);
                          });
}

// Lanes 8 m to 8 m + 7 give the addresses of matrix m's rows. Four lanes in a row then get one row, or one column.
template <int kMatrices, bool kTransposed>
void ldmatrix(Lanes lanes) {
  for (int row = 0; row < 8 * kMatrices; ++row) {
    const auto* const start = lanes[row].operand<const uint16_t*>(0);
    if (std::bit_cast<uintptr_t>(start) % 16 != 0) fail(SOL_INTERNAL, "ldmatrix has a misaligned row");
    for (int column = 0; column < 8; ++column) {
      const auto [major, minor] = kTransposed ? std::pair(column, row % 8) : std::pair(row % 8, column);
      lanes[4 * major + minor / 2].give(start[column], 2 * (row / 8) + minor % 2);
    }
  }
}

// To the nearest, with ties away from zero.
void toTf32(Lanes lanes) {
  const auto bits = lanes[0].operand<uint32_t>(0);
  lanes[0].give(std::isfinite(std::bit_cast<float>(bits)) ? (bits + 0x1000U) & 0xffffe000U : bits);
}

template <size_t kBytes>
void startCopy(Lanes lanes) {
  Lane& lane = lanes[0];
  const Copy copy{lane.operand<char*>(0), lane.operand<const char*>(1), kBytes, lane.operand<uint32_t>(2)};
  if ((std::bit_cast<uintptr_t>(copy.to) | std::bit_cast<uintptr_t>(copy.from)) % kBytes != 0 || copy.filled > kBytes)
    std::abort();
  std::memset(copy.to, 0xff, kBytes);
  lane.copies.push_back(copy);
}

void finishCopies(Lane& lane, size_t count) {
  for (const Copy& copy : std::span(lane.copies).first(count)) {
    if (copy.bytes == 0) continue;
    std::memset(copy.to, 0, copy.bytes);
    std::memcpy(copy.to, copy.from, copy.filled);
  }
  lane.copies.erase(lane.copies.begin(), lane.copies.begin() + static_cast<ptrdiff_t>(count));
}

void awaitCopies(Lanes lanes) { finishCopies(lanes[0], lanes[0].copies.size()); }

// A copy of no bytes marks the end of a group.
void commitCopies(Lanes lanes) { lanes[0].copies.push_back({}); }

void awaitGroups(Lanes lanes) {
  Lane& lane = lanes[0];
  size_t count = lane.copies.size();
  for (uint32_t ends = 0; count > 0; --count) {
    if (lane.copies[count - 1].bytes == 0 && ends++ == lane.operand<uint32_t>(0)) break;
  }
  finishCopies(lane, count);
}

float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0F, x) : x; }
void powerOfTwo(Lanes lanes) { lanes[0].give(flushed(std::exp2(flushed(lanes[0].operand<float>(0))))); }
void reciprocal(Lanes lanes) { lanes[0].give(flushed(1 / flushed(lanes[0].operand<float>(0)))); }

// The first operand goes to the upper half.
void toBFloats(Lanes lanes) {
  for (const size_t i : {0, 1}) {
    const ir::Scalar rounded = ir::Scalar::ofReal(DType::BF16, lanes[0].operand<float>(i));
    lanes[0].give(static_cast<uint16_t>(rounded.bits(DType::BF16)), 1 - i);
  }
}

template <DType kType, int kDepth>
void mfma(Lanes lanes) {
  constexpr int kEach = kDepth / 4;
  const auto element = [&](int operand, int position, int k) {
    const Lane& lane = lanes[16 * (k / kEach) + position];
    return kType == DType::F32 ? lane.operand<float>(operand)
                               : widened(lane.operand<uint16_t>(operand, k % kEach), kType);
  };
  multiply<16, 16, kDepth>([&](int i, int k) { return element(0, i, k); },
                           [&](int k, int j) { return element(1, j, k); },
                           [&](int i, int j, float sum) {
                             const Lane& lane = lanes[16 * (i / 4) + j];
                             lane.give(lane.operand<float>(2, i % 4) + sum, i % 4);
                           });
}

// The upper sixteen lanes must repeat the operands of the lower ones.
template <DType kType>
void wmma(Lanes lanes) {
  const auto element = [&](int operand, int position, int k) {
    const auto bits = lanes[position].operand<uint16_t>(operand, k);
    if (bits != lanes[position + 16].operand<uint16_t>(operand, k))
      fail(SOL_INTERNAL, "WMMA's halves have different operands");
    return widened(bits, kType);
  };
  multiply<16, 16, 16>([&](int i, int k) { return element(0, i, k); }, [&](int k, int j) { return element(1, j, k); },
                       [&](int i, int j, float sum) {
                         const Lane& lane = lanes[16 * (i % 2) + j];
                         lane.give(lane.operand<float>(2, i / 2) + sum, i / 2);
                       });
}

void exchange(Lanes lanes, size_t value, size_t (*sourceOf)(const Lane& lane, size_t own)) {
  for (size_t own = 0; own < lanes.size(); ++own) {
    const size_t source = sourceOf(lanes[own], own);
    if (source >= lanes.size()) fail(SOL_INTERNAL, "a shuffle reads lane {} of {}", source, lanes.size());
    lanes[own].give(lanes[source].operand<uint32_t>(value));
  }
}

// A lane whose source lies past the clamp keeps its own value.
void butterfly(Lanes lanes) {
  exchange(lanes, 1, [](const Lane& lane, size_t own) {
    const size_t source = own ^ (lane.operand<uint32_t>(2) & 31U);
    if ((lane.operand<uint32_t>(0) >> own & 1U) == 0) fail(SOL_INTERNAL, "a lane is missing from its shuffle's mask");
    return source <= (lane.operand<uint32_t>(3) & 31U) ? source : own;
  });
}

void permute(Lanes lanes) {
  exchange(lanes, 1, [](const Lane& lane, size_t) -> size_t { return lane.operand<uint32_t>(0) / 4; });
}

void shuffleXor(Lanes lanes) {
  exchange(lanes, 0, [](const Lane& lane, size_t own) { return own ^ lane.operand<uint32_t>(1); });
}

void thread(Lanes lanes) { lanes[0].give<uint64_t>(lanes[0].thread); }
template <int kAxis>
void group(Lanes lanes) {
  lanes[0].give<uint64_t>(lanes[0].group[kAxis]);
}
void groupAlong(Lanes lanes) { lanes[0].give<uint64_t>(lanes[0].group.at(lanes[0].operand<uint32_t>(0))); }

constexpr auto kMeanings = std::to_array<Meaning>({
    {"llvm.nvvm.read.ptx.sreg.tid.x", Thread, 0, thread},
    {"llvm.nvvm.read.ptx.sreg.ctaid.x", Thread, 0, group<0>},
    {"llvm.nvvm.read.ptx.sreg.ctaid.y", Thread, 0, group<1>},
    {"llvm.nvvm.barrier.cta.sync.aligned.all", Workgroup},
    {"llvm.nvvm.shfl.sync.bfly.i32", Warp, 0, butterfly},
    {"llvm.nvvm.cp.async.ca.shared.global.4.s", Thread, 0, startCopy<4>},
    {"llvm.nvvm.cp.async.ca.shared.global.8.s", Thread, 0, startCopy<8>},
    {"llvm.nvvm.cp.async.cg.shared.global.16.s", Thread, 0, startCopy<16>},
    {"llvm.nvvm.cp.async.wait.all", Thread, 0, awaitCopies},
    {"llvm.nvvm.cp.async.commit.group", Thread, 0, commitCopies},
    {"llvm.nvvm.cp.async.wait.group", Thread, 0, awaitGroups},
    {"llvm.nvvm.ex2.approx.ftz", Thread, 0, powerOfTwo},
    {"llvm.nvvm.rcp.approx.ftz", Thread, 0, reciprocal},
    {"llvm.nvvm.ff2bf16x2.rn", Thread, 0, toBFloats},
    {"llvm.nvvm.f2tf32.rna", Thread, 0, toTf32},
    {"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x2.b16", Warp, 32, ldmatrix<2, false>},
    {"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4.b16", Warp, 32, ldmatrix<4, false>},
    {"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x2.trans.b16", Warp, 32, ldmatrix<2, true>},
    {"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4.trans.b16", Warp, 32, ldmatrix<4, true>},
    {"llvm.nvvm.mma.m16n8k8.row.col.f32.f32", Warp, 32, mma<DType::F16, 8>},
    {"llvm.nvvm.mma.m16n8k16.row.col.f32.f32", Warp, 32, mma<DType::F16, 16>},
    {"llvm.nvvm.mma.m16n8k16.row.col.bf16", Warp, 32, mma<DType::BF16, 16>},
    {"llvm.nvvm.mma.m16n8k8.row.col.tf32", Warp, 32, mma<DType::F32, 8>},
    {"llvm.amdgcn.workitem.id.x", Thread, 0, thread},
    {"llvm.amdgcn.workgroup.id.x", Thread, 0, group<0>},
    {"llvm.amdgcn.workgroup.id.y", Thread, 0, group<1>},
    {"llvm.amdgcn.s.barrier", Workgroup},
    {"llvm.amdgcn.ds.bpermute", Warp, 0, permute},
    {"llvm.amdgcn.mfma.f32.16x16x16f16", Warp, 64, mfma<DType::F16, 16>},
    {"llvm.amdgcn.mfma.f32.16x16x16bf16.1k", Warp, 64, mfma<DType::BF16, 16>},
    {"llvm.amdgcn.mfma.f32.16x16x4f32", Warp, 64, mfma<DType::F32, 4>},
    {"llvm.amdgcn.wmma.f32.16x16x16.f16", Warp, 32, wmma<DType::F16>},
    {"llvm.amdgcn.wmma.f32.16x16x16.bf16", Warp, 32, wmma<DType::BF16>},
    {"_Z12get_local_idj", Thread, 0, thread},
    {"_Z12get_group_idj", Thread, 0, groupAlong},
    {"_Z7barrierj", Workgroup},
    {"_Z27intel_sub_group_shuffle_xorjj", Warp, 0, shuffleXor},
});

}  // namespace

const Meaning& meaningOf(std::string_view name) {
  const auto* const found =
      std::ranges::find_if(kMeanings, [&](const Meaning& each) { return name.starts_with(each.name); });
  if (found == kMeanings.end()) fail(SOL_UNSUPPORTED, "the emulator lacks {}", name);
  return *found;
}

}  // namespace sol::testing
