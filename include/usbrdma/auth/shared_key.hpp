#pragma once

// Admits only peers that hold the same key. Link with -lsodium. See docs/security.md.

#include <sodium.h>

#include <cstdlib>
#include <memory>
#include <span>
#include <string>

#include <usbrdma/auth/detail/default_key.hpp>
#include <usbrdma/auth/detail/key_file.hpp>
#include <usbrdma/channel/options.hpp>
#include <usbrdma/core/detail/assert.hpp>

namespace usbrdma::inline USBRDMA_ABI {
namespace detail {

/// Signs with libsodium's `crypto_auth`, which is HMAC-SHA-512-256.
class shared_key final : public authenticator {
 public:
  explicit shared_key(const secret_key& key) : key_(key) {}

  proof sign(std::span<const std::byte> transcript) const override {
    proof result{};
    const int status = ::crypto_auth(reinterpret_cast<unsigned char*>(result.data()),
                                     as_chars(transcript), transcript.size(), key_.data());
    ensure(status == 0, "crypto_auth cannot fail");
    return result;
  }

  bool verify(std::span<const std::byte> transcript, const proof& claim) const override {
    return ::crypto_auth_verify(as_chars(claim), as_chars(transcript), transcript.size(),
                                key_.data()) == 0;
  }

 private:
  static_assert(std::tuple_size_v<proof> == crypto_auth_BYTES);

  static const unsigned char* as_chars(std::span<const std::byte> data) {
    return reinterpret_cast<const unsigned char*>(data.data());
  }

  secret_key key_;
};

}  // namespace detail

namespace auth {

/// Writes a new random key to `path`, which only its owner can read. Never replaces a file.
inline void generate_key(const std::string& path) {
  detail::start_sodium();
  detail::secret_key key{};
  ::crypto_auth_keygen(key.data());
  detail::write_key_file(path, key);
}

/// The key in `path`, for `channel_options::authenticator`. Any thread may use it.
///
/// Throws `errc::invalid_argument` if the file holds no key or is open to every user, and
/// `errc::version_mismatch` if its format is newer.
inline std::shared_ptr<const authenticator> load_key(const std::string& path) {
  detail::start_sodium();
  return std::make_shared<detail::shared_key>(detail::read_key_file(path));
}

/// The key that USBRDMA_KEY_FILE names, or null if that is not set. An empty value is an error, so
/// that a slip in a script cannot turn the check off.
inline std::shared_ptr<const authenticator> key_from_environment() {
  const char* path = std::getenv("USBRDMA_KEY_FILE");
  if (path == nullptr) return nullptr;
  try {
    return load_key(path);
  } catch (const error& failure) {
    throw error(failure.code(), detail::concat("USBRDMA_KEY_FILE: ", failure.what()));
  }
}

/// Where `usbrdma keygen` writes by default: "usbrdma/key" in $XDG_CONFIG_HOME, or else in
/// ~/.config. Empty if the user has no home.
inline std::string default_key_path() {
  const std::string folder = detail::config_folder();
  return folder.empty() ? folder : folder + "/usbrdma/key";
}

/// The key that the tool uses: that of USBRDMA_KEY_FILE, or else the one at `default_key_path`, or
/// null if there is neither. A file that is there and cannot be used throws, as in `load_key`.
inline std::shared_ptr<const authenticator> find_key() {
  if (auto named = key_from_environment()) return named;
  const std::string path = default_key_path();
  return detail::default_key_exists(path) ? load_key(path) : nullptr;
}

}  // namespace auth
}  // namespace usbrdma::inline USBRDMA_ABI
