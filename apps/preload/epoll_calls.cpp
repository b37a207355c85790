// `epoll_ctl` and the waits on an epoll.

#include <sys/epoll.h>

#include "call.hpp"

namespace preload {
namespace {

ssize_t translate(call& current, int epoll, std::span<epoll_event> events) {
  if (std::ranges::none_of(events, epoll_registry::is_token)) return std::ssize(events);
  return current.locked([&](runtime& shared) { return shared.epolls().translate(epoll, events); });
}

ssize_t wait_on(call& current, int epoll, epoll_event* events, int room, clock::time_point deadline,
                const sigset_t* mask) {
  const pollfd whole{epoll, POLLIN, 0};
  for (bool is_last = false;;) {
    const int count = ORIGINAL(epoll_wait)(epoll, events, room, 0);
    if (count < 0) return -errno;
    const ssize_t kept = translate(current, epoll, {events, static_cast<std::size_t>(count)});
    if (kept > 0) return kept;
    if (count == room) continue;  // Events that were dropped may have hidden others.
    if (is_last) return 0;
    is_last = clock::now() >= deadline;
    if (is_last) {
      current.make_progress();
    } else if (current.wait({.others = {&whole, 1}, .deadline = deadline, .mask = mask}) ==
               wait_result::interrupted) {
      return -EINTR;
    }
  }
}

template <std::invocable Original>
int wait_with(int epoll, epoll_event* events, int room, const timespec* timeout,
              const sigset_t* mask, Original original) {
  int count = 0;
  const bool is_marked = marks::hint(epoll) == mark::epoll;
  if (!is_marked) {
    count = original();
    // Another thread may have added a carried socket during the wait.
    if (count <= 0 || std::none_of(events, events + count, epoll_registry::is_token)) return count;
  }
  const std::optional<clock::time_point> deadline = deadline_of(timeout);
  if (!deadline) return fail(EINVAL);
  const auto body = [&](call& current) {
    const ssize_t kept = translate(current, epoll, {events, static_cast<std::size_t>(count)});
    return kept > 0 ? kept : wait_on(current, epoll, events, room, *deadline, mask);
  };
  return make_call(body, original);
}

}  // namespace

INTERPOSE(int, epoll_ctl, int epoll, int operation, int descriptor, epoll_event* event) {
  const auto body = [&](call& current) {
    return current.locked([&](runtime& shared) -> ssize_t {
      std::shared_ptr<carried_socket> socket = shared.find(descriptor);
      if (!socket) return not_carried;
      return -shared.epolls().control(epoll, operation, descriptor, std::move(socket), event);
    });
  };
  return on_socket(descriptor, body, [&] {
    const int result = ORIGINAL(epoll_ctl)(epoll, operation, descriptor, event);
    if (result == 0 && operation != EPOLL_CTL_DEL) marks::remember(descriptor, {epoll, *event});
    return result;
  });
}

INTERPOSE(int, epoll_wait, int epoll, epoll_event* events, int room, int milliseconds) {
  const timespec timeout = from_milliseconds(milliseconds);
  return wait_with(epoll, events, room, milliseconds < 0 ? nullptr : &timeout, nullptr,
                   [&] { return ORIGINAL(epoll_wait)(epoll, events, room, milliseconds); });
}

INTERPOSE(int, epoll_pwait, int epoll, epoll_event* events, int room, int milliseconds,
          const sigset_t* mask) {
  const timespec timeout = from_milliseconds(milliseconds);
  return wait_with(epoll, events, room, milliseconds < 0 ? nullptr : &timeout, mask,
                   [&] { return ORIGINAL(epoll_pwait)(epoll, events, room, milliseconds, mask); });
}

INTERPOSE(int, epoll_pwait2, int epoll, epoll_event* events, int room, const timespec* timeout,
          const sigset_t* mask) {
  return wait_with(epoll, events, room, timeout, mask,
                   [&] { return ORIGINAL(epoll_pwait2)(epoll, events, room, timeout, mask); });
}

}  // namespace preload
