#pragma once

// Awaits the readiness of a descriptor that is not the library's own.

#include <fcntl.h>
#include <poll.h>

#include <usbrdma/io/detail/loop/pollable.hpp>
#include <usbrdma/io/detail/loop/sleep.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Whether a call on `number` would not block, if only because it would fail.
inline bool is_ready(int number, direction way, const char* step) {
  const short events = way == direction::in ? POLLIN : POLLOUT;
  pollfd asked{.fd = number, .events = events, .revents = 0};
  while (::poll(&asked, 1, 0) < 0) {
    if (errno != EINTR) throw system_failure(errno, step);
  }
  if (number < 0 || (asked.revents & POLLNVAL) != 0) {
    throw error(errc::invalid_argument, concat(step, ": descriptor ", number, " is not open"));
  }
  return asked.revents != 0;
}

inline task<> await_readiness(int number, direction way) {
  const char* step = way == direction::in ? "readable" : "writable";
  const environment* env = co_await this_environment{};
  event_loop& loop = event_loop::of(*env->loop);
  if (number == loop.kernel().native_handle()) {
    throw error(errc::invalid_argument,
                concat(step, ": a context cannot await its own descriptor"));
  }
  // Regular files end here, being always ready: epoll would refuse them. The loop still gets a
  // pass.
  if (is_ready(number, way, step)) co_return co_await sleep(duration::zero());

  // A descriptor has one watch at a time, and must not be closed under it, so this watches a copy.
  pollable copy(loop, descriptor::closed_on_fork([number, step] {
                  return check(::fcntl(number, F_DUPFD_CLOEXEC, 0), step);
                }));
  do {
    co_await copy.ready(way, step);
  } while (!is_ready(copy.get(step), way, step));
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
