#pragma once

#include <usbrdma/auth/shared_key.hpp>
#include <usbrdma/usbrdma.hpp>

namespace ur = usbrdma;

namespace cli {

/// Whether the command line has --no-key.
inline bool no_key_given = false;

/// What every command listens, connects and joins with: the defaults, and the user's key.
inline ur::channel_options channel_options() {
  ur::channel_options options;
  options.authenticator = no_key_given ? ur::auth::key_from_environment() : ur::auth::find_key();
  return options;
}

}  // namespace cli
