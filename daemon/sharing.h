#pragma once

#include "cache/remote/lease.h"
#include "daemon/services.h"

namespace sol::daemon {

// One plan's dealings with the remote tier. What it fetches goes into the store, as the ticket's user's. Without a
// remote tier, and for a device that only the client vouches for, it does nothing.
class Sharing {
 public:
  // A tuned plan is shared only between devices of one model, and its kernels between all of one architecture.
  Sharing(Services& services, const Ticket& ticket, const cache::Key& plan, const Device& device, bool tuned);

  struct Wish {
    cache::Label label;
    bool finished = false;  // Whether only a plan whose tuning is finished will do.
    // For a caller that has a plan already: how long it waits for a better one, which is then no trouble.
    std::optional<double> seconds;
    std::function<void()> waiting;  // Called once, if there is a wait.
  };

  struct Awaited {
    std::optional<cache::Parcel> plan;
    bool taken = false;    // There is none yet, and another machine is still at it.
    bool cleared = false;  // The cluster's is from before the user cleared the cache.
  };

  // For a caller that cannot compile afresh, so even one from before it cleared the cache.
  std::optional<cache::Parcel> fetchPlan(const cache::Label& label);
  // It waits while another machine is making the plan. After nothing, the plan is this machine's to make, and others
  // wait for as long as this object lasts.
  Awaited awaitPlan(const Wish& wish);

  // Those that the store lacks.
  void fetchKernels(const std::vector<cache::Key>& keys);
  // Those that are better than the store's.
  void fetchRecords(const std::vector<cache::Key>& keys);
  // The plan, with those of its kernels and records that the remote tier is not known to have.
  void publish(cache::Parcel plan);

  // For the client. Empty if all went well.
  std::string warning() const;

 private:
  using Worth = std::pair<int, size_t>;

  static Worth worthOf(std::string_view record);
  std::optional<cache::Parcel> theirPlan();
  Awaited look(const Wish& wish);
  void keep(cache::Parcel& plan, const cache::Label& label, bool replaces);
  bool improvesOnTheirs(const cache::Parcel& plan);
  bool isCleared(const cache::Parcel& parcel) const;

  cache::Store& store_;
  cache::RemoteTier& tier_;
  const Ticket& ticket_;
  const bool enabled_;
  const cache::Slot slot_;
  cache::Lease lease_;
  std::string trouble_;
  std::map<std::string, Worth> theirs_;  // The entries that the remote tier has.
};

// The kernel, if it is part of one of the scope's plans that came without it.
std::optional<cache::Parcel> fetchKernelOfPlan(Services& services, cache::Scope scope, const std::string& id);

}  // namespace sol::daemon
