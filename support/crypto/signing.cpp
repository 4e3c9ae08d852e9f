#include "support/crypto/signing.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "sdk/error.h"
#include "support/crypto/libsodium.h"
#include "support/os/descriptor.h"
#include "support/text/ascii.h"

namespace sol {
namespace {

namespace fs = std::filesystem;

using Bytes = std::array<unsigned char, 32>;

constexpr std::string_view kPublicPrefix = "ed25519:";
constexpr std::string_view kSecretPrefix = "SOL-SECRET-KEY:";
constexpr off_t kLargestSecret = 4096;

const unsigned char* bytesOf(std::string_view text) { return reinterpret_cast<const unsigned char*>(text.data()); }

std::string spelt(std::string_view prefix, const Bytes& bytes) {
  return fmt::format("{}{:02x}", prefix, fmt::join(bytes, ""));
}

bool unspell(std::string_view text, std::string_view prefix, Bytes& bytes) {
  if (!text.starts_with(prefix) || text.size() != prefix.size() + 2 * bytes.size()) return false;
  text.remove_prefix(prefix.size());
  return sodium_hex2bin(bytes.data(), bytes.size(), text.data(), text.size(), nullptr, nullptr, nullptr) == 0;
}

// Strips what an editor may add: a byte order mark and surrounding whitespace.
std::string_view bare(std::string_view text) { return trimmed(text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0)); }

}  // namespace

PublicKey PublicKey::parse(std::string_view text) {
  if (holdsSecretKey(text)) fail(SOL_INVALID, "that is a secret key; `solctl keys show FILE` prints its public one");
  PublicKey key;
  if (!unspell(bare(text), kPublicPrefix, key.bytes))
    fail(SOL_INVALID, "a public key is \"{}\" and 64 hex digits, as `solctl keys show FILE` prints it", kPublicPrefix);
  return key;
}

std::string PublicKey::text() const { return spelt(kPublicPrefix, bytes); }

bool PublicKey::hasSigned(std::string_view message, std::string_view signature) const {
  startSodium();
  return signature.size() == crypto_sign_BYTES &&
         crypto_sign_verify_detached(bytesOf(signature), bytesOf(message), message.size(), bytes.data()) == 0;
}

SigningKey::SigningKey(const Seed& seed) {
  startSodium();
  crypto_sign_seed_keypair(public_.bytes.data(), secret_.data(), seed.data());
}

SigningKey SigningKey::generate(const fs::path& file) {
  startSodium();
  Seed seed{};
  randombytes_buf(seed.data(), seed.size());
  const Descriptor out(open(file.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!out && errno == EEXIST) fail(SOL_INVALID, "{} exists already, and a key replaces no file", file.string());
  if (!out) failSystem("cannot write " + file.string());
  if (!writeWhole(out, spelt(kSecretPrefix, seed) + "\n") || fsync(out.get()) != 0) {
    const int cause = errno;
    unlink(file.c_str());
    errno = cause;
    failSystem("cannot write " + file.string());
  }
  return SigningKey(seed);
}

SigningKey SigningKey::read(const fs::path& file) {
  Seed seed{};
  if (!unspell(readSecret(file), kSecretPrefix, seed))
    fail(SOL_INVALID, "{} is not a key from `solctl keys generate`", file.string());
  return SigningKey(seed);
}

std::string SigningKey::sign(std::string_view message) const {
  std::string signature(crypto_sign_BYTES, '\0');
  crypto_sign_detached(reinterpret_cast<unsigned char*>(signature.data()), nullptr, bytesOf(message), message.size(),
                       secret_.data());
  return signature;
}

bool holdsSecretKey(std::string_view text) { return text.find(kSecretPrefix) != std::string_view::npos; }

std::string readSecret(const fs::path& file) {
  if (holdsSecretKey(file.native())) fail(SOL_INVALID, "it takes the name of a file, and not the key itself");
  const Descriptor source(open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (!source || fstat(source.get(), &status) != 0) failSystem("cannot read " + file.string());
  if (!S_ISREG(status.st_mode) || status.st_size > kLargestSecret)
    fail(SOL_INVALID, "{} must be a plain file of {} bytes at most", file.string(), kLargestSecret);
  if ((status.st_mode & S_IROTH) != 0)
    fail(SOL_INVALID, "every user can read {}, which is meant to be secret: run chmod o-r on it", file.string());
  return std::string(bare(readWhole(source)));
}

}  // namespace sol
