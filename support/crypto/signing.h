// Ed25519 keys, in the text format of docs/formats.md. No error message here quotes anything that may be a secret.
#pragma once

#include <array>
#include <filesystem>
#include <string>
#include <string_view>

namespace sol {

struct PublicKey {
  std::array<unsigned char, 32> bytes{};

  // Fails for anything but what text() gives.
  static PublicKey parse(std::string_view text);
  std::string text() const;

  bool hasSigned(std::string_view message, std::string_view signature) const;

  friend bool operator==(const PublicKey&, const PublicKey&) = default;
};

class SigningKey {
 public:
  // Writes a new key to a file that only its owner can read. It replaces no file.
  static SigningKey generate(const std::filesystem::path& file);
  static SigningKey read(const std::filesystem::path& file);

  const PublicKey& publicKey() const { return public_; }
  std::string sign(std::string_view message) const;

 private:
  using Seed = std::array<unsigned char, 32>;

  explicit SigningKey(const Seed& seed);

  PublicKey public_;
  std::array<unsigned char, 64> secret_{};
};

// Whether the text contains a secret key, as when it was pasted in place of a file name or a public key.
bool holdsSecretKey(std::string_view text);

// A small file's text, without the space around it. Fails if every user can read the file.
std::string readSecret(const std::filesystem::path& file);

}  // namespace sol
