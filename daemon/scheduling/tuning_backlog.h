#pragma once

#include <algorithm>
#include <deque>
#include <mutex>

#include "cache/store/entry.h"

namespace sol::daemon {

// The plans in use whose tuning is unfinished. It is not stored: each use of such a plan adds it again.
class TuningBacklog {
 public:
  struct Item {
    cache::User user;
    std::string plan;  // Its id.
    std::string gpu;   // As in RequestPolicy.
  };

  void add(Item item) {
    const std::scoped_lock lock(mutex_);
    if (std::ranges::find(items_, item.plan, &Item::plan) != items_.end()) return;
    items_.push_back(std::move(item));
    if (items_.size() > kMostItems) items_.pop_front();
  }

  std::optional<Item> take() {
    const std::scoped_lock lock(mutex_);
    if (items_.empty()) return std::nullopt;
    Item item = std::move(items_.front());
    items_.pop_front();
    return item;
  }

  bool empty() const {
    const std::scoped_lock lock(mutex_);
    return items_.empty();
  }

 private:
  static constexpr size_t kMostItems = 256;

  mutable std::mutex mutex_;
  std::deque<Item> items_;
};

}  // namespace sol::daemon
