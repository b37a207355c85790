#pragma once

// The common base of awaiters, and the lazy `operation` that makes one.

#include <coroutine>
#include <cstdint>
#include <utility>

#include <usbrdma/core/task.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The base of every awaiter that waits for something other than a task.
///
/// A derived class starts its work in `start`, begins to cancel it in `on_cancel`, calls `finish`
/// exactly once when nothing refers to it any more, and adds `await_resume`. In a task that has
/// been stopped already the work never starts, and `skipped()` is true.
class waiter : runnable, cancel_listener {
 public:
  bool await_ready() const noexcept { return false; }

  template <our_promise Promise>
  bool await_suspend(std::coroutine_handle<Promise> caller) {
    env_ = caller.promise().env;
    env_.loop->require_running();
    if (env_.stop->cancelled()) return false;
    state_ = state::starting;
    start();
    if (state_ == state::finished) return false;
    state_ = state::suspended;
    caller_ = caller;
    env_.stop->listen(*this);
    return true;
  }

  /// Ends the wait. The coroutine resumes from the ready queue, never from inside this call.
  void finish() noexcept {
    const state before = std::exchange(state_, state::finished);
    if (before == state::starting) return;
    ensure(before == state::suspended, "an operation ends exactly once");
    env_.stop->forget(*this);
    env_.loop->schedule(*this);
  }

 protected:
  waiter() = default;

  ~waiter() {
    if (state_ == state::suspended || runnable::linked()) {
      panic("a coroutine was destroyed with an operation in flight. Stop it and await it instead.");
    }
  }

  bool skipped() const noexcept { return state_ == state::idle; }
  scheduler& home() const noexcept { return *env_.loop; }

 private:
  enum class state : std::uint8_t { idle, starting, suspended, finished };

  /// Starts the work. It may throw, provided that it first undoes whatever it has started.
  virtual void start() = 0;

  void run() noexcept final { caller_.resume(); }

  environment env_;
  std::coroutine_handle<> caller_;
  state state_ = state::idle;
};

/// A small movable description of work. Nothing happens until it is awaited, which makes an
/// `Awaiter` from its `Awaiter::request`.
template <class Awaiter>
class [[nodiscard("an operation does nothing until it is awaited")]] operation {
 public:
  explicit operation(typename Awaiter::request request) : request_(std::move(request)) {}

  Awaiter operator co_await() && { return Awaiter(std::move(request_)); }
  void operator co_await() & = delete;  // Write `co_await std::move(name)`.

 private:
  typename Awaiter::request request_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
