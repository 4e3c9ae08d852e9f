#include "client/execution/heap.h"

#include <algorithm>

namespace sol::client {
namespace {

constexpr size_t kBlockBytes = 64U << 20U;
constexpr size_t kAlignment = 256;

}  // namespace

std::shared_ptr<char> Heap::take(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  for (Block& block : blocks_) {
    // A small tensor must not pin an oversized block.
    if (block.bytes > kBlockBytes && bytes < block.bytes / 2) continue;
    const auto gap =
        std::ranges::find_if(block.gaps, [&](const auto& each) { return each.second - each.first >= bytes; });
    if (gap == block.gaps.end()) continue;
    const auto [start, end] = *gap;
    block.gaps.erase(gap);
    if (start + bytes < end) block.gaps[start + bytes] = end;
    return {static_cast<char*>(block.memory.get()) + start,
            [this, &block, start = start, bytes](char*) { giveBack(block, start, start + bytes); }};
  }
  return nullptr;
}

void Heap::giveBack(Block& block, size_t start, size_t end) {
  const std::scoped_lock lock(mutex_);
  if (const auto after = block.gaps.extract(end)) end = after.mapped();
  const auto next = block.gaps.lower_bound(start);
  if (next != block.gaps.begin() && std::prev(next)->second == start) start = std::prev(next)->first;
  block.gaps[start] = end;
}

std::shared_ptr<char> Heap::allocate(size_t bytes) {
  bytes = (std::max<size_t>(bytes, 1) + kAlignment - 1) / kAlignment * kAlignment;
  if (std::shared_ptr<char> memory = take(bytes)) return memory;
  trim();
  Block block{nullptr, std::max(bytes, kBlockBytes)};
  try {
    block.memory = queue_.allocate(block.bytes);
  } catch (const Error&) {  // There may still be enough memory for the exact size.
    if (block.bytes == bytes) throw;
    block = {queue_.allocate(bytes), bytes};
  }
  block.gaps[0] = block.bytes;
  std::unique_lock lock(mutex_);
  blocks_.push_back(std::move(block));
  lock.unlock();
  return take(bytes);
}

void Heap::trim() {
  std::list<Block> unused;
  const std::scoped_lock lock(mutex_);
  for (auto next = blocks_.begin(); next != blocks_.end();) {
    const auto block = next++;
    if (block->gaps.contains(0) && block->gaps[0] == block->bytes) unused.splice(unused.end(), blocks_, block);
  }
}

}  // namespace sol::client
