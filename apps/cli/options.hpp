#pragma once

#include <usbrdma/auth/shared_key.hpp>
#include <usbrdma/usbrdma.hpp>

namespace ur = usbrdma;

namespace cli {

/// What every command listens, connects and joins with: the defaults, and USBRDMA_KEY_FILE's key.
inline ur::channel_options channel_options() {
  ur::channel_options options;
  options.authenticator = ur::auth::key_from_environment();
  return options;
}

}  // namespace cli
