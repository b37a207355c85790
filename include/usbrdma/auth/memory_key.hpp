#pragma once

// Keys that are never in a file, as for one run of a job. Link with -lsodium.

#include <sodium.h>

#include <memory>
#include <string>
#include <string_view>

#include <usbrdma/auth/shared_key.hpp>

namespace usbrdma::inline USBRDMA_ABI::auth {

/// A new random key, as the text that a key file would hold. The caller keeps it secret.
inline std::string make_key_text() {
  detail::start_sodium();
  detail::secret_key key{};
  ::crypto_auth_keygen(key.data());
  detail::wiped<char, (2 * crypto_auth_KEYBYTES) + 1> digits{};
  ::sodium_bin2hex(digits.data(), digits.size(), key.data(), key.size());
  return detail::concat(detail::key_file_heading, digits.data());
}

/// As `load_key`, for the text of a key.
inline std::shared_ptr<const authenticator> key_from_text(std::string_view text) {
  detail::start_sodium();
  return std::make_shared<detail::shared_key>(detail::parse_key(text, "the key's text"));
}

}  // namespace usbrdma::inline USBRDMA_ABI::auth
