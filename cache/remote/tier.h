#pragma once

#include <set>

#include "cache/parcel.h"
#include "cache/remote/link.h"

namespace sol::cache {

struct RemoteSettings {
  Address address;
  bool readOnly = false;
  double timeoutSeconds = 2;
  double retrySeconds = 30;
  double leaseSeconds = 15;
  double longestWaitSeconds = 600;
};

// Where an entry lies in the remote tier.
struct Slot {
  std::string id;
  std::string tunedOn;

  std::string name(std::string_view space) const;
};

// The entries that machines share, on a server that nobody trusts. Any thread may call it.
//
// No call fails, or takes longer than the timeout. What goes wrong makes a miss, and its cause goes into `trouble`
// unless that has one already. A server that has not answered is left alone for a while.
class RemoteTier {
 public:
  struct Status {
    uint64_t hits = 0;
    uint64_t misses = 0;
    uint64_t errors = 0;   // Round trips that failed, and entries that were refused.
    uint64_t refused = 0;  // Those entries.
    uint64_t published = 0;
    uint64_t bytesRead = 0;
    uint64_t bytesWritten = 0;
    std::string problem;  // The latest.
  };

  // `warn` hears of each cause once, and again if the server has been well in between.
  RemoteTier(RemoteSettings settings, const Keyring& keyring, std::function<void(const std::string&)> warn)
      : settings_(std::move(settings)), keyring_(keyring), warn_(std::move(warn)) {}

  bool enabled() const { return !settings_.address.empty(); }
  bool writes() const { return enabled() && keyring_.own && !settings_.readOnly; }

  // For each slot, an entry that a trusted key has signed for that very slot, or nothing.
  std::vector<std::optional<Parcel>> fetch(const std::vector<Slot>& slots, std::string& trouble);
  // In their order, for a tier that writes(). False if not all have arrived.
  bool publish(const std::vector<Parcel>& parcels, std::string& trouble, bool insists);
  // Nothing if the server cannot be reached, or refuses any of them. Whoever `insists` tries one that is being left
  // alone, as a lease's holder does, because others are waiting for it.
  std::optional<std::vector<Link::Answer>> ask(const std::vector<Link::Command>& commands, std::string& trouble,
                                               bool insists = false);

  // Tries the server at once. Returns what is wrong with it.
  std::string probe();

  Status status() const;
  const RemoteSettings& settings() const { return settings_; }
  const Keyring& keyring() const { return keyring_; }

 private:
  std::vector<Link::Answer> roundTrip(const std::vector<Link::Command>& commands);
  std::optional<Parcel> open(const Slot& slot, std::string_view bytes, std::string& trouble);
  void complain(const std::string& cause, std::string& trouble);

  const RemoteSettings settings_;
  const Keyring& keyring_;
  const std::function<void(const std::string&)> warn_;
  mutable std::mutex mutex_;
  Status status_;
  std::optional<Link> idle_;
  Deadline idleUntil_;
  std::string outage_;
  Deadline outageUntil_;
  std::set<std::string> warned_;
};

}  // namespace sol::cache
