#pragma once

// What `join` works from.

#include <cstdint>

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

  duration timeout;
  duration collective_timeout;
  duration probe_time;
  channel_options channel;
  bool local = true;  ///< Whether everything stays on loopback.
  std::uint16_t port = 0;
};

}  // namespace detail
}  // namespace usbrdma::inline USBRDMA_ABI
