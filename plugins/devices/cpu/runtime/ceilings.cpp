// This file is built with -ffp-contract=fast, so that a multiplication and an addition become an FMA where there is
// one.
#include "plugins/devices/cpu/runtime/ceilings.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <fstream>
#include <functional>
#include <memory>

#include "plugins/devices/cpu/runtime/memory.h"
#include "plugins/devices/cpu/runtime/team.h"

namespace sol::cpu {
namespace {

constexpr int kChains = 12;  // Enough to hide the latency, and few enough for 16 registers.
constexpr int kStreams = 8;
constexpr int kTurns = 25;
constexpr int64_t kRounds = 2'000'000;
constexpr size_t kCachedBytes = 128U << 10U;

// Each returns a number that depends on all of its work.
template <class Vector>
[[gnu::always_inline]] inline float multiplyAndAdd(float seed) {
  Vector sums[kChains];  // NOLINT(modernize-avoid-c-arrays): std::array would drop the vector's attributes.
  for (int i = 0; i < kChains; ++i) sums[i] = Vector{} + seed * static_cast<float>(i + 1);
  const Vector factor = Vector{} + seed * 0.9991F;
  const Vector term = Vector{} + seed * 0.123F;
  for (int64_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (Vector& sum : sums) sum = sum * factor + term;
  }
  for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
  float total = 0;
  for (size_t lane = 0; lane < sizeof(Vector) / sizeof(float); ++lane) total += sums[0][lane];
  return total;
}

template <class Vector>
[[gnu::always_inline]] inline float readThrough(const void* memory, size_t bytes) {
  const auto* vectors = static_cast<const Vector*>(memory);
  const size_t length = bytes / sizeof(Vector) / kStreams;
  Vector sums[kStreams]{};  // NOLINT(modernize-avoid-c-arrays)
  for (size_t i = 0; i < length; ++i) {
#pragma GCC unroll 8
    for (int stream = 0; stream < kStreams; ++stream) sums[stream] += vectors[stream * length + i];
  }
  for (int i = 1; i < kStreams; ++i) sums[0] += sums[i];
  float total = 0;
  for (size_t lane = 0; lane < sizeof(Vector) / sizeof(float); ++lane) total += sums[0][lane];
  return total;
}

struct Loops {
  int lanes;
  float (*compute)(float);
  float (*read)(const void*, size_t);
};

using Floats4 = float __attribute__((vector_size(16)));
#ifdef __x86_64__
using Floats8 = float __attribute__((vector_size(32)));
using Floats16 = float __attribute__((vector_size(64)));
[[gnu::target("avx512f")]] float compute16(float seed) { return multiplyAndAdd<Floats16>(seed); }
[[gnu::target("avx512f")]] float read16(const void* memory, size_t bytes) {
  return readThrough<Floats16>(memory, bytes);
}
[[gnu::target("avx2,fma")]] float compute8(float seed) { return multiplyAndAdd<Floats8>(seed); }
[[gnu::target("avx2,fma")]] float read8(const void* memory, size_t bytes) {
  return readThrough<Floats8>(memory, bytes);
}
#endif

Loops widestLoops() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("x86-64-v4") != 0) return {16, compute16, read16};
  if (__builtin_cpu_supports("x86-64-v3") != 0) return {8, compute8, read8};
#endif
  return {4, [](float seed) { return multiplyAndAdd<Floats4>(seed); },
          [](const void* memory, size_t bytes) { return readThrough<Floats4>(memory, bytes); }};
}

// The size of the last-level cache that one core can use. sysconf adds up those of all chiplets.
size_t lastCacheBytes() {
  size_t largest = 1024;
  for (size_t i = 0, kib = 0; std::ifstream(fmt::format("/sys/devices/system/cpu/cpu0/cache/index{}/size", i)) >> kib;
       ++i) {
    largest = std::max(largest, kib);
  }
  return largest << 10U;
}

// Units a second, if `job` is one unit and each thread has one.
double bestRate(int threads, int runs, const std::function<float(int part)>& job) {
  double best = 0;
  std::atomic<float> sink = 0;
  for (int run = 0; run < runs; ++run) {
    std::atomic<int> next = 0;
    const auto start = std::chrono::steady_clock::now();
    runTeam(threads, [&](int) {
      for (int part = next++; part < threads; part = next++) sink = job(part);
    });
    best = std::max(best, threads / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

}  // namespace

SolCeilings measureCeilings(int threads) {
  const Loops loops = widestLoops();
  const size_t cache = lastCacheBytes();
  const size_t each =
      (std::clamp<size_t>(8 * cache, 256U << 20U, 512U << 20U) / threads / kCachedBytes + 1) * kCachedBytes;
  const std::unique_ptr<char, void (*)(void*)> memory(static_cast<char*>(allocateAligned(each * threads)), std::free);
  bestRate(threads, 1, [&](int part) { return std::memset(memory.get() + each * part, 0, each), 0.0F; });
  constexpr int kRepeats = 2000;
  const auto fromCache = [&](int part) {
    float sum = 0;
    for (int i = 0; i < kRepeats; ++i) sum += loops.read(memory.get() + each * part, kCachedBytes);
    return sum;
  };
  const auto compute = [&](int part) { return loops.compute(1 / static_cast<float>(part + 1)); };
  const auto fromMemory = [&](int part) { return loops.read(memory.get() + each * part, each); };
  // The three are interleaved, so that each samples the whole time. For a part of it, virtual cores may share a real
  // one.
  SolCeilings best{sizeof(SolCeilings), 0, 0, 0, cache};
  const auto raise = [](double& ceiling, double rate) { ceiling = std::max(ceiling, rate); };
  for (int turn = 0; turn < kTurns; ++turn) {
    raise(best.operations_per_second, bestRate(threads, 4, compute) * 2 * kRounds * kChains * loops.lanes);
    raise(best.memory_bytes_per_second, bestRate(threads, 1, fromMemory) * static_cast<double>(each));
    raise(best.cache_bytes_per_second, bestRate(threads, 1, fromCache) * kRepeats * kCachedBytes);
  }
  return best;
}

}  // namespace sol::cpu
