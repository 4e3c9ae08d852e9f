#include "sdk/digest.h"

#include <sodium.h>

#include <array>

#include "sdk/error.h"

namespace sol {

std::string digest(std::string_view bytes) {
  static const bool ready = sodium_init() >= 0;
  if (!ready) fail(SOL_UNAVAILABLE, "libsodium cannot start");
  std::array<unsigned char, 32> hash{};
  crypto_generichash(hash.data(), hash.size(), reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(),
                     nullptr, 0);
  return fmt::format("{:02x}", fmt::join(hash, ""));
}

}  // namespace sol
