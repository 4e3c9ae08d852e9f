#pragma once

#include <set>

#include "cache/remote/link.h"
#include "cache/transfer/exported_entry.h"

namespace sol::cache {

struct RemoteSettings {
  Address address;
  bool readOnly = false;
  double timeoutSeconds = 2;
  double retrySeconds = 30;
  double leaseSeconds = 15;
  double longestWaitSeconds = 600;
};

// An entry's key in the remote tier.
struct Slot {
  std::string id;
  std::string tunedOn;

  std::string name(std::string_view space) const;
};

// The cache tier that machines share, on an untrusted server. Thread-safe.
//
// No call throws, or takes longer than the timeout. A failure is a miss, and its cause goes into `trouble` if that is
// still empty. After the server has failed to answer, calls skip it for `retrySeconds`.
class RemoteTier {
 public:
  struct Status {
    uint64_t hits = 0;
    uint64_t misses = 0;
    uint64_t errors = 0;   // Round trips that failed, and entries that were refused.
    uint64_t refused = 0;  // Entries that were refused.
    uint64_t published = 0;
    uint64_t bytesRead = 0;
    uint64_t bytesWritten = 0;
    std::string problem;  // The latest.
  };

  // `warn` is called once for each cause, and again if the server has recovered in between.
  RemoteTier(RemoteSettings settings, const Keyring& keyring, std::function<void(const std::string&)> warn)
      : settings_(std::move(settings)), keyring_(keyring), warn_(std::move(warn)) {}

  bool enabled() const { return !settings_.address.empty(); }
  bool writes() const { return enabled() && keyring_.own && !settings_.readOnly; }

  // For each slot, an entry that a trusted key has signed for that very slot, or nothing.
  std::vector<std::optional<ExportedEntry>> fetch(const std::vector<Slot>& slots, std::string& trouble);
  // Uploads the entries in order. Only for a tier that writes(). False unless all have arrived.
  bool publish(const std::vector<ExportedEntry>& exports, std::string& trouble, bool insists);
  // Sends commands, and returns nothing if the server is unreachable or refuses any of them. With `insists`, it tries
  // even a server that is being skipped. A lease's owner does so, because others are waiting for it.
  std::optional<std::vector<Link::Answer>> ask(const std::vector<Link::Command>& commands, std::string& trouble,
                                               bool insists = false);

  // Tries the server at once, even during an outage. Returns the problem, or an empty string.
  std::string probe();

  Status status() const;
  const RemoteSettings& settings() const { return settings_; }
  const Keyring& keyring() const { return keyring_; }

 private:
  std::vector<Link::Answer> roundTrip(const std::vector<Link::Command>& commands);
  std::optional<ExportedEntry> open(const Slot& slot, std::string_view bytes, std::string& trouble);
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
