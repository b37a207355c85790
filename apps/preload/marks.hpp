// Says which descriptors concern this library. Every interposed call asks, from any thread or
// signal handler, so it takes no lock.
#pragma once

#include <sys/epoll.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <utility>

#include "endpoint.hpp"

namespace preload {

enum class mark : std::uint8_t {
  none,
  carried,    ///< A connection or listener of the program's that uses a channel.
  inherited,  ///< One that a parent process carried. It cannot be used here.
  epoll,      ///< An epoll of the program's that has watched a carried socket.
  own,        ///< This library's, which a forked child must close.
};

class marks {
 public:
  /// The kernel's default for fs.nr_open. Pages of the table that are never touched cost nothing.
  static constexpr int limit = 1 << 20;

  /// The mark as it was set, which is stale if the C library has closed the descriptor internally.
  static mark hint(int descriptor) noexcept {
    return fits(descriptor) ? entry_of(descriptor).what.load(std::memory_order_acquire)
                            : mark::none;
  }

  /// `carried` or `inherited` if the descriptor is still that socket, and otherwise `none`.
  static mark of_socket(int descriptor) noexcept {
    const mark what = hint(descriptor);
    if (what != mark::carried && what != mark::inherited) return mark::none;
    const int saved = errno;
    const bool is_same = cookie_of(descriptor) == entry_of(descriptor).cookie;
    errno = saved;
    return is_same ? what : mark::none;
  }

  static void set(int descriptor, mark what) {
    if (!fits(descriptor)) {
      throw std::system_error(EMFILE, std::system_category(),
                              "descriptors above 1048575 cannot be carried");
    }
    if (what == mark::carried || what == mark::inherited) {
      entry_of(descriptor).cookie = cookie_of(descriptor);
    }
    entry_of(descriptor).what.store(what, std::memory_order_release);
    for (int seen = end_; seen <= descriptor;) end_.compare_exchange_weak(seen, descriptor + 1);
  }

  static void clear(int descriptor) noexcept {
    if (fits(descriptor)) entry_of(descriptor).what.store(mark::none, std::memory_order_release);
  }

  /// No descriptor from this one on has a mark.
  static int end() noexcept { return end_; }

  /// A socket may be given to epoll before it connects or listens. This keeps its last
  /// registration.
  struct registration {
    int epoll;
    epoll_event event;
  };

  static void remember(int descriptor, const registration& latest) noexcept {
    if (!fits(descriptor)) return;
    entry& kept = entry_of(descriptor);
    kept.events.store(latest.event.events, std::memory_order_relaxed);
    kept.data.store(latest.event.data.u64, std::memory_order_relaxed);
    kept.epoll_plus_one.store(latest.epoll + 1, std::memory_order_relaxed);
  }

  /// Its `epoll` is -1 if there has been none. It may have been removed since.
  static registration recall(int descriptor) noexcept {
    const entry& kept = entry_of(descriptor);
    return {kept.epoll_plus_one - 1, {.events = kept.events, .data = {.u64 = kept.data}}};
  }

 private:
  struct entry {
    std::atomic<mark> what;
    std::atomic<std::uint64_t> cookie;
    std::atomic<int> epoll_plus_one;
    std::atomic<std::uint32_t> events;
    std::atomic<std::uint64_t> data;
  };

  static bool fits(int descriptor) noexcept { return descriptor >= 0 && descriptor < limit; }

  static entry& entry_of(int descriptor) noexcept {
    // Not an array of `entry`, whose million constructors the compiler would have to evaluate.
    alignas(entry) static std::byte table[limit][sizeof(entry)];
    return *reinterpret_cast<entry*>(table[descriptor]);
  }

  /// The kernel's number for a socket, which it never reuses. Zero for anything else.
  static std::uint64_t cookie_of(int descriptor) noexcept {
    return option_of<std::uint64_t>(descriptor, SOL_SOCKET, SO_COOKIE).value_or(0);
  }

  static constinit inline std::atomic<int> end_ = 0;
};

/// Owns a descriptor that this library has opened.
class own_descriptor {
 public:
  /// Takes the result of the system call `step`, and throws if that has failed.
  own_descriptor(int result, const char* step) : number_(check(result, step)) {
    if (number_ < marks::limit) marks::set(number_, mark::own);
  }

  own_descriptor(own_descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}

  ~own_descriptor() {
    if (number_ >= 0) ORIGINAL(close)(release());  // The number is freed even if this fails.
  }

  int get() const noexcept { return number_; }

  int release() noexcept {
    marks::clear(number_);
    return std::exchange(number_, -1);
  }

 private:
  int number_;
};

}  // namespace preload
