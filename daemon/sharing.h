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

  // With `finished`, only one whose tuning is.
  std::optional<cache::Parcel> fetchPlan(const cache::Label& label, bool finished = false);
  // The same, but while another machine is making the plan, it calls `waiting` once and waits. After nothing, the plan
  // is this machine's to make, and others wait for as long as this object lasts.
  std::optional<cache::Parcel> awaitPlan(const cache::Label& label, bool finished,
                                         const std::function<void()>& waiting);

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
  bool isCleared(const cache::Parcel& parcel) const;

  cache::Store& store_;
  cache::RemoteTier& tier_;
  const Ticket& ticket_;
  const bool enabled_;
  const cache::Slot slot_;
  cache::Lease lease_;
  std::string trouble_;
  bool cleared_ = false;                 // Whether the cluster has the plan, and the user has asked for a fresh one.
  std::map<std::string, Worth> theirs_;  // The entries that the remote tier has.
};

// The kernel, if it is part of one of the scope's plans that came without it.
std::optional<cache::Parcel> fetchKernelOfPlan(Services& services, cache::Scope scope, const std::string& id);

}  // namespace sol::daemon
