#include "plugins/devices/cpu/runtime/batch.h"

#include <algorithm>
#include <array>

#include "plugins/devices/cpu/runtime/team.h"

namespace sol::cpu {
namespace {

constexpr size_t kMostLaunches = 2048;
constexpr unsigned kCountBits = 40;

}  // namespace

void Batch::add(Entry task, Entry grid, std::span<void* const> buffers, std::span<const int64_t> sizes) {
  std::array<int64_t, 2> answer{};
  void* const address = answer.data();
  grid(&address, sizes.data(), 0, nullptr);
  const auto [tasks, scratch] = answer;
  if (tasks < 1) return;
  if (launches_.size() == kMostLaunches) run();
  scratchEach_ = std::max(scratchEach_, (scratch / kCacheLine + 1) * kCacheLine);
  if (tasks > 1 || phases_.empty() || phases_.back().tasks > 1) phases_.push_back({launches_.size(), 0, tasks});
  launches_.push_back({task, buffers_.size(), sizes_.size()});
  phases_.back().end = launches_.size();
  buffers_.insert(buffers_.end(), buffers.begin(), buffers.end());
  sizes_.insert(sizes_.end(), sizes.begin(), sizes.end());
}

int64_t Batch::claim(size_t phase, size_t share) {
  const auto threads = std::ssize(claims_);
  const auto start = [&](size_t i) { return (phases_[phase].tasks * static_cast<int64_t>(i) + threads - 1) / threads; };
  const uint64_t first = phase << kCountBits;
  const uint64_t end = first + start(share + 1) - start(share);
  std::atomic<uint64_t>& state = claims_[share].state;
  for (uint64_t seen = state.load(std::memory_order_relaxed); std::max(seen, first) < end;) {
    const uint64_t own = std::max(seen, first);
    if (state.compare_exchange_weak(seen, own + 1, std::memory_order_relaxed))
      return start(share) + static_cast<int64_t>(own - first);
  }
  return -1;
}

void Batch::work(size_t thread, void* scratch) {
  int64_t due = 0;
  for (size_t number = 0; number < phases_.size(); ++number) {
    const Phase& phase = phases_[number];
    due += phase.tasks;
    const auto finished = [&] { return done_.load(std::memory_order_acquire) >= due; };
    for (size_t i = 0; i < claims_.size() && !finished(); ++i) {
      const size_t share = (thread + i) % claims_.size();
      for (int64_t task = claim(number, share); task >= 0; task = claim(number, share)) {
        for (const Launch& launch : std::span(launches_).first(phase.end).subspan(phase.begin)) {
          launch.task(firstBuffer_ + launch.buffers, firstSize_ + launch.sizes, task, scratch);
        }
        done_.fetch_add(1, std::memory_order_release);
      }
    }
    spinUntil(finished);
  }
}

void Batch::runNow(Entry task, Entry grid, void* const* buffers, const int64_t* sizes) {
  run();
  add(task, grid, {}, {sizes, 0});
  run(buffers, sizes);
}

void Batch::run() { run(buffers_.data(), sizes_.data()); }

void Batch::run(void* const* buffers, const int64_t* sizes) {
  if (phases_.empty()) return;
  firstBuffer_ = buffers;
  firstSize_ = sizes;
  const auto forget = [](Batch* batch) {
    batch->launches_.clear();
    batch->phases_.clear();
    batch->buffers_.clear();
    batch->sizes_.clear();
    batch->scratchEach_ = 0;
  };
  const std::unique_ptr<Batch, decltype(forget)> atExit(this, forget);
  // All threads or one: an OpenMP runtime ends the threads that a smaller team leaves out.
  const size_t threads = phases_.size() > 1 || phases_.front().tasks > 1 ? claims_.size() : 1;
  if (scratchEach_ * threads > scratchBytes_) {
    scratch_.reset(allocateAligned(scratchEach_ * threads));
    scratchBytes_ = scratchEach_ * threads;
  }
  for (Claim& claim : claims_) claim.state.store(0, std::memory_order_relaxed);
  done_.store(0, std::memory_order_relaxed);
  const auto member = [&](int thread) { work(thread, static_cast<char*>(scratch_.get()) + scratchEach_ * thread); };
  runTeam(static_cast<int>(threads), std::ref(member));
}

}  // namespace sol::cpu
