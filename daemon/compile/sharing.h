#pragma once

#include "cache/remote/lease.h"
#include "daemon/pool/plugins.h"

namespace sol::daemon {

inline std::string remoteWarning(const cache::RemoteSettings& settings, std::string_view cause) {
  return fmt::format("this machine may compile by itself what the remote cache at {} should share: {}",
                     settings.address.text(), cause);
}

// One plan's traffic with the remote tier. What it fetches goes into the local store, owned by the request's user. It
// does nothing if there is no remote tier, or if the device is a client's remote one.
class Sharing {
 public:
  // A tuned plan is shared only between devices of one model, and its kernels between all of one architecture.
  Sharing(cache::Store& store, cache::RemoteTier& tier, const RequestContext& context, const cache::Key& plan,
          const Device& device, bool tuned);

  struct Wish {
    cache::Label label;
    bool finished = false;  // Whether only a plan whose tuning is finished will do.
    // For a caller that already has a plan: how long to wait for a better one. Timing out gives no warning.
    std::optional<double> seconds;
    std::function<void()> waiting;  // Called once, if there is a wait.
  };

  struct Awaited {
    std::optional<cache::ExportedEntry> plan;
    bool taken = false;    // There is no plan yet, and another machine is still making it.
    bool cleared = false;  // The remote plan is from before the user cleared the cache.
  };

  // For a caller that may not compile. It therefore accepts a plan from before the user cleared the cache.
  std::optional<cache::ExportedEntry> fetchPlan(const cache::Label& label);
  // Waits while another machine is making the plan. If no plan comes, the caller makes it. Other machines then wait for
  // as long as this object holds the lease.
  Awaited awaitPlan(const Wish& wish);

  // Fetches the kernels that the local store lacks.
  void fetchKernels(const std::vector<cache::Key>& keys);
  // Fetches the tuning records that are better than the local ones.
  void fetchRecords(const std::vector<cache::Key>& keys);
  // The plan, with those of its kernels and records that the remote tier is not known to have.
  void publish(cache::ExportedEntry plan);

  // A warning for the client. Empty if all went well.
  std::string warning() const;

 private:
  using Worth = std::pair<int, size_t>;

  static Worth worthOf(std::string_view record);
  std::optional<cache::ExportedEntry> theirPlan();
  Awaited look(const Wish& wish);
  void keep(cache::ExportedEntry& plan, const cache::Label& label, bool replaces);
  bool improvesOnTheirs(const cache::ExportedEntry& plan);
  bool isCleared(const cache::ExportedEntry& exported) const;

  cache::Store& store_;
  cache::RemoteTier& tier_;
  const RequestContext& context_;
  const bool enabled_;
  const cache::Slot slot_;
  cache::Lease lease_;
  std::string trouble_;
  std::map<std::string, Worth> theirs_;  // The entries that the remote tier has.
};

// Fetches a kernel from the remote tier, if it is part of one of the scope's plans.
std::optional<cache::ExportedEntry> fetchKernelOfPlan(cache::Store& store, cache::RemoteTier& tier, cache::Scope scope,
                                                      const std::string& id);

}  // namespace sol::daemon
