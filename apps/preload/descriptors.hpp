// Keeps up with the program as it closes and copies descriptors.
#pragma once

#include "process.hpp"

namespace preload {

/// The kernel is about to close `descriptor`.
inline void forget(int descriptor) noexcept {
  const mark what = marks::hint(descriptor);
  if (what == mark::none || !process::owns_marks()) return;
  if (what != mark::carried) return marks::clear(descriptor);
  // A stale mark may be on a socket of the channels', which is closed under the lock.
  if (marks::of_socket(descriptor) != mark::carried) return marks::clear(descriptor);
  const auto body = [descriptor](call& current) {
    const bool reset = placeholder::resets_on_close(descriptor);
    const std::shared_ptr<carried_socket> closed =
        current.locked([&](runtime& shared) { return shared.remove(descriptor, reset); });
    if (closed) closed->await_closed();
    return 0;
  };
  make_call(body, [] { return 0; });
}

/// Takes the result of a call that has copied `original`, and returns it.
inline int note_copy(int original, int copy) noexcept {
  if (copy < 0 || marks::hint(original) == mark::none || !process::owns_marks()) return copy;
  const mark what = marks::hint(original) == mark::epoll ? mark::epoll : marks::of_socket(original);
  if (what == mark::none) return copy;
  // The loop copies an epoll to wait for it, under the lock, where no `call` may begin.
  if (what != mark::carried && copy < marks::limit) marks::set(copy, what);
  if (what != mark::carried) return copy;
  const auto body = [&](call& current) {
    current.locked([&](runtime& shared) {
      if (const auto socket = shared.find(original)) shared.add(copy, socket);
    });
    return copy;
  };
  if (make_call(body, [] { return 0; }) >= 0) return copy;
  const int error = errno;
  ORIGINAL(close)(copy);
  return fail(error);
}

}  // namespace preload
