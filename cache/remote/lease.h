#pragma once

#include <thread>

#include "cache/remote/tier.h"

namespace sol::cache {

// The right to make one entry for the cluster. The server drops it unless its holder renews it, so it ends with a
// machine that dies or hangs. It only saves work: with two holders, an entry is made twice.
class Lease {
 public:
  Lease(RemoteTier& tier, const Slot& slot) : tier_(tier), name_(slot.name("lease")) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  // Takes it if it is free and the tier writes. Returns the token of another holder, if that one's entries would be
  // accepted, and so are worth waiting for.
  std::optional<std::string> claim(std::string& trouble);
  // Whether that holder has it still.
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
