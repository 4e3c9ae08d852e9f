#include "support/crypto/digest.h"

#include <array>

#include "support/crypto/libsodium.h"

namespace sol {

std::string digest(std::string_view first, std::string_view second) {
  startSodium();
  std::array<unsigned char, kDigestDigits / 2> hash{};
  crypto_generichash_state state;
  crypto_generichash_init(&state, nullptr, 0, hash.size());
  for (const std::string_view part : {first, second}) {
    crypto_generichash_update(&state, reinterpret_cast<const unsigned char*>(part.data()), part.size());
  }
  crypto_generichash_final(&state, hash.data(), hash.size());
  std::array<char, kDigestDigits + 1> digits{};
  return sodium_bin2hex(digits.data(), digits.size(), hash.data(), hash.size());
}

}  // namespace sol
