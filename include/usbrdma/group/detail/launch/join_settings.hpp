#pragma once

// What `join` works from.

#include <cstdint>
#include <vector>

#include <usbrdma/channel/options.hpp>
#include <usbrdma/core/detail/compilation.hpp>
#include <usbrdma/core/detail/time.hpp>
#include <usbrdma/group/detail/launch/launch.hpp>

namespace usbrdma::inline USBRDMA_ABI {

struct join_options;

namespace detail {

/// The options and the environment, checked and put together.
struct join_settings : launch {
  /// Its body comes with group/options.hpp.
  USBRDMA_DECL explicit join_settings(const join_options& options);

  static constexpr std::size_t longest_job = 1024;

  /// The numbers of `ports`.
  std::vector<std::uint16_t> port_numbers() const {
    std::vector<std::uint16_t> numbers;
    for (const coordinator_port& each : ports) numbers.push_back(each.number);
    return numbers;
  }

  duration timeout;
  duration collective_timeout;
  duration probe_time;
  channel_options channel;
  bool local = true;                    ///< Whether everything stays on loopback.
  std::vector<coordinator_port> ports;  ///< The derived ones, or else the one that was given.
};

}  // namespace detail
}  // namespace usbrdma::inline USBRDMA_ABI
