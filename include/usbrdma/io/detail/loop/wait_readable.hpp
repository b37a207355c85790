#pragma once

// Blocks a thread until one of a few descriptors is readable.

#include <poll.h>

#include <array>
#include <cerrno>

#include <usbrdma/core/detail/assert.hpp>
#include <usbrdma/core/detail/time.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Negative descriptors are ignored. A signal ends the wait early.
inline void wait_readable(duration limit, int first, int second = -1) noexcept {
  // Unlike poll and epoll_wait, ppoll takes a timeout finer than a millisecond.
  const timespec timeout = to_timespec(limit);
  std::array<pollfd, 2> watched{{{first, POLLIN, 0}, {second, POLLIN, 0}}};
  const int ready = ::ppoll(watched.data(), watched.size(), &timeout, nullptr);
  ensure(ready >= 0 || errno == EINTR, "ppoll works");
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
