#pragma once

// The interface that the io_uring and epoll backends implement.

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include <usbrdma/core/detail/assert.hpp>
#include <usbrdma/core/detail/time.hpp>
#include <usbrdma/memory/element.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

enum class direction : std::uint8_t { in, out };

class readiness_listener {
 public:
  /// The descriptor may be ready, or has failed. A false alarm is possible.
  virtual void on_ready(direction way) noexcept = 0;

 protected:
  ~readiness_listener() = default;
};

/// A descriptor's registration with a backend, and the directions in which it is armed.
struct interest {
  bool& armed(direction way) noexcept { return armed_ways[static_cast<std::size_t>(way)]; }

  int descriptor = -1;
  readiness_listener* listener = nullptr;
  std::uint64_t token = 0;  // Zero until it is first armed.
  std::array<bool, 2> armed_ways{};
};

/// A call on a file, which the kernel or the blocking pool carries out.
class file_request {
 public:
  enum class call : std::uint8_t { read, write, sync };

  /// `result` is a count of bytes, or a negated errno.
  virtual void on_complete(long result) noexcept = 0;

  call what = call::read;
  int descriptor = -1;
  bytes buffer;
  std::uint64_t offset = 0;
  std::uint64_t token = 0;

 protected:
  ~file_request() = default;
};

/// A send or a receive on a socket that does not block.
struct socket_call {
  bytes buffer;
  long result = 0;  // A count of bytes, or a negated errno.
  int descriptor = -1;
  direction way = direction::in;
};

/// Gives objects tokens for the kernel to hand back. A token is a slot and a generation, so that a
/// late event for a removed object finds null. Its two lowest bits are free for the caller to use.
template <class T>
class token_table {
 public:
  std::uint64_t add(T& object) {
    if (free_.empty()) {
      free_.push_back(static_cast<std::uint32_t>(slots_.size()));
      slots_.emplace_back();
      free_.reserve(slots_.capacity());
    }
    const std::uint32_t index = free_.back();
    free_.pop_back();
    slots_[index].object = &object;
    return (std::uint64_t{slots_[index].generation} << 32) | (std::uint64_t{index} << 2);
  }

  T* find(std::uint64_t token) const noexcept {
    const slot& entry = slots_[index_of(token)];
    return entry.generation == token >> 32 ? entry.object : nullptr;
  }

  void remove(std::uint64_t token) noexcept {
    slot& entry = slots_[index_of(token)];
    entry.object = nullptr;
    if (++entry.generation == 0) entry.generation = 1;
    free_.push_back(index_of(token));
  }

 private:
  struct slot {
    T* object = nullptr;
    std::uint32_t generation = 1;
  };

  static std::uint32_t index_of(std::uint64_t token) {
    return static_cast<std::uint32_t>(token) >> 2;
  }

  std::vector<slot> slots_;
  std::vector<std::uint32_t> free_;
};

/// The kernel's side of the event loop.
///
/// Sockets wait for readiness, and move their bytes with calls that do not block, singly or in
/// batches. So the kernel never holds a buffer between two calls, and cancelling is immediate.
class backend : immovable {
 public:
  virtual ~backend() = default;

  /// Asks for one `on_ready`.
  virtual void arm(interest& watched, direction way) noexcept = 0;

  /// Makes the kernel drop its reference to the descriptor, so that closing it takes effect at
  /// once.
  virtual void remove(interest& watched) noexcept = 0;

  /// Whether an armed descriptor stays open for some milliseconds after the process has ended.
  virtual bool closes_late() const noexcept { return false; }

  /// False if this backend cannot do file I/O.
  virtual bool submit(file_request& request) noexcept = 0;

  /// Asks the kernel to end a submitted request early. `on_complete` is still called.
  virtual void cancel(file_request& request) noexcept = 0;

  /// Whether `perform` may be used.
  virtual bool batches_socket_calls() const noexcept { return false; }

  /// Makes `calls` in order, with one system call for many. On return each has its result, and the
  /// kernel has none of their buffers. No listener is called.
  virtual void perform(std::span<socket_call* const> /*calls*/) noexcept {
    panic("socket calls were batched on a backend that cannot");
  }

  /// Delivers the events that are waiting, and says whether there were any. While `spinning`, a
  /// backend that needs a system call to poll may skip some of the polls.
  virtual bool poll(bool spinning) noexcept = 0;

  /// Sleeps until `poll` has something to deliver, for at most `limit`.
  virtual void wait(duration limit) noexcept = 0;

  /// A descriptor that is readable when `poll` has something to deliver, for use instead of `wait`.
  virtual int native_handle() const noexcept = 0;

  /// Call this before waiting on `native_handle`. False if `poll` has something already.
  virtual bool prepare_wait() noexcept = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
