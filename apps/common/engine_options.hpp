// The channel options of the ways into an inference engine.
#pragma once

#include <chrono>
#include <cstdlib>

#include <usbrdma/auth/shared_key.hpp>

/// A peer's exit is noticed at once whatever the timeout. A long one keeps a switch that reboots
/// from aborting a model that took minutes to load.
inline usbrdma::channel_options engine_options() {
  usbrdma::channel_options options;
  options.authenticator = usbrdma::auth::key_from_environment();
  const char* chosen = std::getenv("USBRDMA_PEER_TIMEOUT_MS");
  if (chosen == nullptr || *chosen == '\0') options.peer_timeout = std::chrono::minutes(2);
  return options;
}
