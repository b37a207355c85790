#pragma once

// Gathers the sends and receives of a loop's sockets, so that they share a system call.

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <span>

#include <usbrdma/io/detail/loop/event_loop.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Makes `call` as a system call of its own.
inline void perform_directly(socket_call& call) noexcept {
  const bytes memory = call.buffer;
  const ssize_t count = call.way == direction::in
                            ? ::recv(call.descriptor, memory.data(), memory.size(), 0)
                            : ::send(call.descriptor, memory.data(), memory.size(), MSG_NOSIGNAL);
  call.result = count >= 0 ? count : -errno;
}

/// Whether a call's `result` only says that the socket was not ready.
constexpr bool would_block(long result) noexcept { return result == -EAGAIN || result == -EINTR; }

/// A call that can wait in a `socket_batch`.
class batched_call : public socket_call, public list_node<batched_call> {
 public:
  /// The call has its `result`. This may queue calls, and must not withdraw any or flush the batch.
  virtual void on_result() noexcept = 0;

 protected:
  ~batched_call() = default;

 private:
  friend class socket_batch;
  bool paced_ = false;
};

/// Queues a loop's socket calls, and makes them together if they are many and the backend can, and
/// otherwise one by one. The kernel knows nothing of a call while it is queued.
///
/// Sends are made in the next flush. Receives are made in order, one batch in each pass, so that a
/// socket is still in the cache when its task answers. Under load a receive so waits for a round of
/// all the busy sockets, and then usually finds its bytes with no need to poll for readiness.
class socket_batch final : source, flusher {
 public:
  /// Fewer calls than this are quicker one by one.
  static constexpr std::size_t smallest = 4;
  static constexpr std::size_t largest = 32;

  explicit socket_batch(event_loop& loop) noexcept : loop_(&loop) {}

  ~socket_batch() {
    loop_->deactivate(*this);
    loop_->cancel_flush(*this);
  }

  /// Whether the next call should skip the queue, because lately too few were queued to share a
  /// system call. Even then every 64th is queued. That lets the loop make a pass when a task's
  /// socket is always ready, and it shows whether many tasks are calling again.
  bool take_direct_turn() noexcept {
    if (direct_turns_ == 0 || !paced_.empty()) return false;
    --direct_turns_;
    return true;
  }

  void add(batched_call& call) noexcept {
    if (call.way == direction::out) return hurry(call);
    call.paced_ = true;
    paced_.push_back(call);
    loop_->activate(*this);
  }

  /// Has `call` made in the next flush, whether or not it was queued.
  void hurry(batched_call& call) noexcept {
    withdraw(call);
    call.paced_ = false;
    due_.push_back(call);
    loop_->request_flush(*this);
  }

  void withdraw(batched_call& call) noexcept {
    if (call.linked()) (call.paced_ ? paced_ : due_).erase(call);
  }

  /// Makes `calls` now. True if they shared a system call.
  bool perform(std::span<socket_call* const> calls) noexcept {
    const bool shared = calls.size() >= smallest && loop_->kernel().batches_socket_calls();
    if (shared) {
      loop_->kernel().perform(calls);
    } else {
      for (socket_call* call : calls) perform_directly(*call);
    }
    return shared;
  }

  /// Makes every queued send now, and those that their results queue.
  void flush() noexcept override {
    if (due_.empty()) return;
    bool shared = false;
    while (!due_.empty()) shared |= perform_first(due_);
    direct_turns_ = shared ? 0 : most_direct_turns;
  }

 private:
  using call_queue = list<batched_call, batched_call>;

  static constexpr unsigned most_direct_turns = 63;

  bool poll() noexcept override {
    direct_turns_ = perform_first(paced_) ? 0 : most_direct_turns;
    if (paced_.empty()) loop_->deactivate(*this);
    return true;
  }

  bool arm() noexcept override { return paced_.empty(); }

  bool perform_first(call_queue& queue) noexcept {
    std::array<socket_call*, largest> taken;  // NOLINT(*-member-init)
    std::size_t count = 0;
    while (count < largest && !queue.empty()) taken[count++] = queue.pop_front();
    const std::span<socket_call* const> calls(taken.data(), count);
    const bool shared = perform(calls);
    for (socket_call* call : calls) static_cast<batched_call*>(call)->on_result();
    return shared;
  }

  event_loop* loop_;
  call_queue paced_;  // A batch of these in each pass,
  call_queue due_;    // and all of these in the next flush.
  unsigned direct_turns_ = most_direct_turns;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
