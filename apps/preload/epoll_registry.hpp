// Carried sockets in the program's epolls.
//
// An eventfd takes each socket's place in the kernel's epoll, and is readable while the socket may
// be ready. So the kernel does the rest: level and edge triggering, EPOLLONESHOT, fairness, and
// waking any thread or outer epoll that waits.
#pragma once

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>

#include "carried_socket.hpp"
#include "marks.hpp"

namespace preload {

class epoll_registry {
 public:
  /// Whether the kernel has reported one of the eventfds. No pointer has such top bits.
  static bool is_token(const epoll_event& event) noexcept {
    return event.data.u64 >> 32 == token_prefix;
  }

  /// Does what `epoll_ctl` does, and returns zero or an error number.
  int control(int epoll, int operation, int descriptor, std::shared_ptr<carried_socket> socket,
              const epoll_event* event) {
    if (event == nullptr && operation != EPOLL_CTL_DEL) return EFAULT;
    auto found = std::ranges::find_if(entries_, [&](const auto& each) {
      return each.second.epoll == epoll && each.second.descriptor == descriptor &&
             &each.second.interest->socket() == socket.get();
    });
    const bool is_new = found == entries_.end();
    if (is_new) {
      own_descriptor signal(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd");
      found = entries_.try_emplace(signal.get(), std::move(signal), epoll, descriptor).first;
    }
    entry& changed = found->second;
    const epoll_event wanted = event != nullptr ? *event : epoll_event{};
    const int error = changed.tell_kernel(epoll, operation, wanted);
    if (error != 0 ? is_new : operation == EPOLL_CTL_DEL) {
      entries_.erase(found);
    } else if (error == 0) {
      changed.wanted = wanted;
      changed.interest.emplace(std::move(socket), wanted.events & ~modes, [&changed] {
        check(::eventfd_write(changed.signal.get(), 1), "eventfd_write");
      });
      marks::set(epoll, mark::epoll);
    }
    return error;
  }

  /// Turns the eventfds among `events` into their sockets, and returns how many events remain.
  int translate(int epoll, std::span<epoll_event> events) {
    int kept = 0;
    for (const epoll_event event : events) {
      const std::optional<epoll_event> real = is_token(event) ? resolve(epoll, event) : event;
      if (real) events[static_cast<std::size_t>(kept++)] = *real;
    }
    std::ranges::fill(events.subspan(static_cast<std::size_t>(kept)), epoll_event{});
    return kept;
  }

  /// Takes over the registration that `descriptor` had before it was carried, if any.
  void adopt(int descriptor, const std::shared_ptr<carried_socket>& socket) {
    const marks::registration old = marks::recall(descriptor);
    if (old.epoll < 0 || ORIGINAL(epoll_ctl)(old.epoll, EPOLL_CTL_DEL, descriptor, nullptr) != 0) {
      return;
    }
    errno = control(old.epoll, EPOLL_CTL_ADD, descriptor, socket, &old.event);
    check(-errno, "epoll_ctl");
  }

  /// Drops the registrations of a socket that has closed, or gives them to the kernel's socket.
  void remove(const carried_socket& socket, bool hand_back) {
    std::erase_if(entries_, [&](auto& each) {
      const entry& old = each.second;
      if (&old.interest->socket() != &socket) return false;
      // This fails if the program has closed the epoll.
      const bool was_there = old.tell_kernel(old.epoll, EPOLL_CTL_DEL, {}) == 0;
      if (was_there && hand_back && marks::hint(old.descriptor) == mark::carried) {
        epoll_event wanted = old.wanted;
        check(ORIGINAL(epoll_ctl)(old.epoll, EPOLL_CTL_ADD, old.descriptor, &wanted), "epoll_ctl");
      }
      return true;
    });
  }

 private:
  static constexpr std::uint64_t token_prefix = 0xb5d3'a7e1;
  static constexpr std::uint32_t modes = EPOLLET | EPOLLONESHOT | EPOLLEXCLUSIVE | EPOLLWAKEUP;

  struct entry {
    entry(own_descriptor eventfd, int epoll, int descriptor)
        : signal(std::move(eventfd)), epoll(epoll), descriptor(descriptor) {}

    int tell_kernel(int kernel_epoll, int operation, const epoll_event& event) const noexcept {
      const std::uint64_t token = (token_prefix << 32) | static_cast<std::uint32_t>(signal.get());
      epoll_event proxy{.events = EPOLLIN | (event.events & modes), .data = {.u64 = token}};
      return ORIGINAL(epoll_ctl)(kernel_epoll, operation, signal.get(), &proxy) == 0 ? 0 : errno;
    }

    own_descriptor signal;
    int epoll;
    int descriptor;
    epoll_event wanted{};
    std::optional<subscription> interest;
  };

  std::optional<epoll_event> resolve(int epoll, const epoll_event& token) {
    const auto found = entries_.find(static_cast<int>(token.data.u64 & 0xffff'ffff));
    if (found == entries_.end()) return std::nullopt;  // Another thread has just removed it.
    const entry& hit = found->second;
    if (const int ready = hit.interest->ready(); ready != 0) {
      return epoll_event{.events = static_cast<std::uint32_t>(ready), .data = hit.wanted.data};
    }
    eventfd_t count = 0;
    if (::eventfd_read(hit.signal.get(), &count) != 0 && errno != EAGAIN) check(-1, "eventfd_read");
    if ((hit.wanted.events & EPOLLONESHOT) != 0) {
      errno = hit.tell_kernel(epoll, EPOLL_CTL_MOD, hit.wanted);
      check(-errno, "epoll_ctl");
    }
    return std::nullopt;
  }

  std::map<int, entry> entries_;  // By eventfd.
};

}  // namespace preload
