// The channel options of the ways into an inference engine.
#pragma once

#include <chrono>
#include <cstdlib>

#include <usbrdma/auth/shared_key.hpp>

/// A peer's exit is noticed at once whatever the timeout. A long one keeps a switch that reboots
/// from aborting a model that took minutes to load. `no_key` passes over the default key.
inline usbrdma::channel_options engine_options(bool no_key = false) {
  usbrdma::channel_options options;
  options.authenticator =
      no_key ? usbrdma::auth::key_from_environment() : usbrdma::auth::find_key();
  const char* chosen = std::getenv("USBRDMA_PEER_TIMEOUT_MS");
  if (chosen == nullptr || *chosen == '\0') options.peer_timeout = std::chrono::minutes(2);
  return options;
}
