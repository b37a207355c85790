#pragma once

// An owning handle for a file descriptor.

#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <concepts>
#include <string>
#include <utility>

#include <usbrdma/io/detail/close_on_fork.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Owns a file descriptor.
class descriptor {
 public:
  descriptor() = default;
  explicit descriptor(int number) noexcept : number_(number) {}

  /// Owns what `open` returns, and keeps it from forked children. If that is negative, the result
  /// is empty and `errno` is kept.
  template <std::invocable Open>
  static descriptor closed_on_fork(Open open) {
    descriptor made;
    made.mark_ = close_on_fork(open);
    made.number_ = made.mark_.number();
    return made;
  }

  descriptor(descriptor&& other) noexcept
      : number_(std::exchange(other.number_, -1)), mark_(std::move(other.mark_)) {}

  descriptor& operator=(descriptor&& other) noexcept {
    descriptor old(std::move(other));
    std::swap(number_, old.number_);
    std::swap(mark_, old.mark_);
    return *this;
  }

  ~descriptor() {
    // The result is ignored: Linux frees the number anyway, and `file::sync` reports write errors.
    if (number_ >= 0) mark_.unmark([this] { static_cast<void>(::close(number_)); });
  }

  int get() const noexcept { return number_; }
  explicit operator bool() const noexcept { return number_ >= 0; }

  /// Whether this process is a forked child, which did not inherit the descriptor.
  bool was_closed_by_fork() const noexcept { return mark_.has_closed(); }

  void inherit_on_fork() noexcept { mark_ = {}; }

  int release() noexcept {
    inherit_on_fork();
    return std::exchange(number_, -1);
  }

 private:
  int number_ = -1;
  close_on_fork mark_;
};

/// Reads `file` to its end, or until there are over `most` bytes. `step` starts an error's message.
inline std::string read_to_end(const descriptor& file, std::size_t most, std::string_view step) {
  std::string text;
  for (std::array<char, 16384> block{}; text.size() <= most;) {
    const ssize_t count = ::read(file.get(), block.data(), block.size());
    if (count == 0) break;
    if (count < 0 && errno != EINTR) throw system_failure(errno, step);
    if (count > 0) text.append(block.data(), static_cast<std::size_t>(count));
  }
  return text;
}

inline descriptor open_epoll() {
  return descriptor::closed_on_fork(
      [] { return check(::epoll_create1(EPOLL_CLOEXEC), "epoll_create1"); });
}

/// Accepts a connection on a non-blocking socket. If the result is empty, see `errno`.
inline descriptor try_accept(int listening) {
  return descriptor::closed_on_fork(
      [listening] { return ::accept4(listening, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
