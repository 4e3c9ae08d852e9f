#pragma once

#include <thread>

#include "cache/remote/tier.h"

namespace sol::cache {

// A cluster-wide lock on making one entry. It expires unless its owner renews it, so a machine that dies or hangs loses
// it. It only saves work: with two owners, the entry is merely made twice.
class Lease {
 public:
  Lease(RemoteTier& tier, const Slot& slot) : tier_(tier), name_(slot.name("lease")) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  // Takes the lease if it is free and the tier is writable. If another machine has it, and that machine's key is
  // trusted so that its entry is worth waiting for, returns that machine's token.
  std::optional<std::string> claim(std::string& trouble);
  // Whether the owner with that token still has the lease.
  bool isWith(const std::string& token, std::string& trouble) const;
  bool held() const { return renewing_.joinable(); }

 private:
  Link::Command taking() const;
  void renew(const std::stop_token& stop) const;

  RemoteTier& tier_;
  const std::string name_;
  std::string token_;
  std::jthread renewing_;
};

}  // namespace sol::cache
