// `poll` and `select`, on carried sockets and the kernel's descriptors together.

#include <poll.h>
#include <sys/select.h>

#include <array>
#include <fstream>
#include <string>
#include <vector>

#include "call.hpp"

extern "C" [[noreturn]] void __chk_fail();

namespace preload {
namespace {

bool is_carried(int descriptor) noexcept {
  const mark what = marks::of_socket(descriptor);
  if (what == mark::inherited) refuse_inherited();  // The kernel will report it as hung up.
  return what == mark::carried;
}

bool any_carried(std::span<const pollfd> entries) noexcept {
  return std::ranges::any_of(entries, [](const pollfd& each) { return is_carried(each.fd); });
}

ssize_t poll_all(call& current, std::span<pollfd> entries, clock::time_point deadline,
                 const sigset_t* mask) {
  for (bool is_last = false;;) {
    std::vector<pollfd> others(entries.begin(), entries.end());
    std::vector<interest> sockets;
    current.locked([&](runtime& shared) {
      for (std::size_t index = 0; index < entries.size(); ++index) {
        pollfd& each = entries[index];
        each.revents = 0;
        if (marks::of_socket(each.fd) != mark::carried) continue;
        const interest& wanted = sockets.emplace_back(interest{shared.find(each.fd), each.events});
        each.revents =
            static_cast<short>(wanted.socket->events() & (each.events | carried_socket::always));
        others[index].fd = -1;
      }
    });
    const bool has_others = std::ranges::any_of(others, [](pollfd each) { return each.fd >= 0; });
    if (has_others && ORIGINAL(poll)(others.data(), others.size(), 0) < 0) return -errno;
    ssize_t ready = 0;
    for (std::size_t index = 0; index < entries.size(); ++index) {
      if (others[index].fd >= 0) entries[index].revents = others[index].revents;
      if (entries[index].revents != 0) ++ready;
    }
    if (ready > 0) return ready;
    if (is_last) return mask != nullptr && current.takes_signal(mask) ? -EINTR : 0;

    is_last = clock::now() >= deadline;
    if (is_last) {
      current.make_progress();
      continue;
    }
    std::erase_if(others, [](pollfd each) { return each.fd < 0; });
    const wait_result result =
        current.wait({.sockets = sockets, .others = others, .deadline = deadline, .mask = mask});
    if (result == wait_result::interrupted) return -EINTR;
  }
}

template <std::invocable Original>
int poll_with(std::span<pollfd> entries, const timespec* timeout, const sigset_t* mask,
              Original original) {
  if (marks::end() == 0 || !any_carried(entries)) return original();
  const std::optional<clock::time_point> deadline = deadline_of(timeout);
  if (!deadline) return fail(EINVAL);
  return make_call([&](call& current) { return poll_all(current, entries, *deadline, mask); },
                   original);
}

/// The three sets of a `select`, which may be larger than an `fd_set`.
class select_sets {
 public:
  select_sets(int count, fd_set* reads, fd_set* writes, fd_set* exceptions) noexcept
      : count_(count),
        sets_{{{reads, POLLIN, readable | POLLHUP | POLLERR},
               {writes, POLLOUT, writable | POLLERR},
               {exceptions, POLLPRI, POLLPRI}}} {}

  bool any_carried() const noexcept {
    for (int descriptor = 0; descriptor < std::min(count_, marks::end()); ++descriptor) {
      if (asked_of(descriptor) != 0 && is_carried(descriptor)) return true;
    }
    return false;
  }

  ssize_t select(call& current, clock::time_point deadline, const sigset_t* mask) {
    std::vector<pollfd> entries;
    const int count = count_to_read();
    for (int descriptor = 0; descriptor < count; ++descriptor) {
      if (const short events = asked_of(descriptor)) entries.push_back({descriptor, events, 0});
    }
    for (;;) {
      const ssize_t polled = poll_all(current, entries, deadline, mask);
      if (polled < 0) return polled;
      const auto is_closed = [](const pollfd& each) { return (each.revents & POLLNVAL) != 0; };
      if (std::ranges::any_of(entries, is_closed)) return -EBADF;
      if (polled == 0 ||
          std::ranges::any_of(entries, [this](pollfd each) { return counts(each); })) {
        return store(entries);
      }
      // `poll` reports a hang-up that `select` was not asked about, and would go on doing so.
      for (pollfd& each : entries) {
        if (each.revents != 0) each.fd = ~each.fd;
      }
    }
  }

 private:
  struct set {
    fd_mask& word(int descriptor) const noexcept {
      return reinterpret_cast<fd_mask*>(bits)[descriptor / NFDBITS];
    }

    fd_set* bits;
    short asks;
    int means;
  };

  /// The kernel reads no further than its table of descriptors reaches. Some programs rely on that,
  /// and pass their limit on descriptors with sets of the usual size.
  int count_to_read() const {
    if (count_ <= FD_SETSIZE || ORIGINAL(fcntl)(count_ - 1, F_GETFD) >= 0) return count_;
    std::ifstream status("/proc/self/status");
    int table_size = 0;
    for (std::string word; status >> word;) {
      if (word == "FDSize:" && status >> table_size) return std::min(count_, table_size);
    }
    // There is no /proc, or no descriptor left to read it with. The table holds at least these.
    table_size = std::max(FD_SETSIZE, marks::end());
    while (table_size < count_ && ORIGINAL(fcntl)(table_size, F_GETFD) >= 0) ++table_size;
    return std::min(count_, table_size);
  }

  static fd_mask bit(int descriptor) noexcept {
    return static_cast<fd_mask>(1UL << (descriptor % NFDBITS));
  }

  short asked_of(int descriptor) const noexcept {
    short events = 0;
    for (const set& each : sets_) {
      if (each.bits != nullptr && (each.word(descriptor) & bit(descriptor)) != 0)
        events |= each.asks;
    }
    return events;
  }

  bool counts(const pollfd& entry) const noexcept {
    return std::ranges::any_of(sets_, [&](const set& each) {
      return (entry.events & each.asks) != 0 && (entry.revents & each.means) != 0;
    });
  }

  ssize_t store(std::span<const pollfd> entries) const noexcept {
    ssize_t ready = 0;
    for (const pollfd& entry : entries) {
      const int descriptor = entry.fd < 0 ? ~entry.fd : entry.fd;
      for (const set& each : sets_) {
        if ((entry.events & each.asks) == 0) continue;
        if ((entry.revents & each.means) == 0) each.word(descriptor) &= ~bit(descriptor);
        if ((entry.revents & each.means) != 0) ++ready;
      }
    }
    return ready;
  }

  int count_;
  std::array<set, 3> sets_;
};

}  // namespace

INTERPOSE(int, poll, pollfd* entries, nfds_t count, int milliseconds) {
  const timespec timeout = from_milliseconds(milliseconds);
  return poll_with({entries, count}, milliseconds < 0 ? nullptr : &timeout, nullptr,
                   [&] { return ORIGINAL(poll)(entries, count, milliseconds); });
}

INTERPOSE(int, ppoll, pollfd* entries, nfds_t count, const timespec* timeout,
          const sigset_t* mask) {
  return poll_with({entries, count}, timeout, mask,
                   [&] { return ORIGINAL(ppoll)(entries, count, timeout, mask); });
}

INTERPOSE(int, __poll_chk, pollfd* entries, nfds_t count, int milliseconds, size_t capacity) {
  if (count > capacity / sizeof(pollfd)) __chk_fail();
  return interposed_poll(entries, count, milliseconds);
}

INTERPOSE(int, __ppoll_chk, pollfd* entries, nfds_t count, const timespec* timeout,
          const sigset_t* mask, size_t capacity) {
  if (count > capacity / sizeof(pollfd)) __chk_fail();
  return interposed_ppoll(entries, count, timeout, mask);
}

INTERPOSE(int, select, int count, fd_set* reads, fd_set* writes, fd_set* exceptions,
          timeval* timeout) {
  const auto original = [&] { return ORIGINAL(select)(count, reads, writes, exceptions, timeout); };
  select_sets sets(count, reads, writes, exceptions);
  if (!sets.any_carried()) return original();
  if (timeout != nullptr && (timeout->tv_sec < 0 || timeout->tv_usec < 0)) return fail(EINVAL);
  const clock::time_point deadline =
      timeout == nullptr
          ? never
          : deadline_after(seconds(timeout->tv_sec) + std::chrono::microseconds(timeout->tv_usec));
  const int result =
      make_call([&](call& current) { return sets.select(current, deadline, nullptr); }, original);
  if (deadline != never) {
    const timespec left = time_until(deadline);
    *timeout = {left.tv_sec, left.tv_nsec / 1000};
  }
  return result;
}

INTERPOSE(int, pselect, int count, fd_set* reads, fd_set* writes, fd_set* exceptions,
          const timespec* timeout, const sigset_t* mask) {
  const auto original = [&] {
    return ORIGINAL(pselect)(count, reads, writes, exceptions, timeout, mask);
  };
  select_sets sets(count, reads, writes, exceptions);
  if (!sets.any_carried()) return original();
  const std::optional<clock::time_point> deadline = deadline_of(timeout);
  if (!deadline) return fail(EINVAL);
  return make_call([&](call& current) { return sets.select(current, *deadline, mask); }, original);
}

}  // namespace preload
