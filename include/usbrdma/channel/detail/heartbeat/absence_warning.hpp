#pragma once

// Warns of a peer that lives but does not run its loop, since a wait for it has no limit.

#include <chrono>
#include <string_view>

#include <usbrdma/core/log.hpp>
#include <usbrdma/protocol/engine.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Warns when the absence has lasted for the peer timeout, and again each time that it has doubled,
/// but only while an operation waits on the channel.
class absence_warning {
 public:
  explicit absence_warning(duration peer_timeout) : first_(peer_timeout), next_(peer_timeout) {}

  void check(engine& protocol, std::string_view peer_name) {
    const duration absence = protocol.peer_absence();
    if (absence < first_) next_ = first_;
    if (absence < next_ || !protocol.has_requests()) return;
    next_ = 2 * absence;
    using tenths = std::chrono::duration<std::int64_t, std::deci>;
    log(log_level::warn, "still waiting for ", peer_name,
        ": its process lives, but has not run its loop for ",
        duration(std::chrono::floor<tenths>(absence)), ". It is computing, or it is stuck");
  }

 private:
  duration first_;
  duration next_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
