#pragma once

// Warns of a silent peer, where the peer timeout is so long that a wait would look like a hang.

#include <chrono>
#include <string_view>
#include <utility>

#include <usbrdma/core/detail/time.hpp>
#include <usbrdma/core/log.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class silence_warning {
 public:
  void check(duration silence, duration peer_timeout, std::string_view peer_name) {
    const bool is_long = silence >= patience && peer_timeout > 2 * patience;
    if (std::exchange(has_warned_, is_long) == is_long) return;
    if (!is_long) return log(log_level::warn, peer_name, " answers again");
    log(log_level::warn, "nothing has been heard from ", peer_name, " for ", patience,
        ". It counts as lost after ", peer_timeout);
  }

 private:
  static constexpr duration patience = std::chrono::seconds(5);

  bool has_warned_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
