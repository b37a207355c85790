#pragma once

// Starts and joins concurrent child tasks, for `when_all`, `when_any` and `with_scope`.

#include <coroutine>
#include <exception>
#include <optional>
#include <variant>

#include <usbrdma/core/error.hpp>
#include <usbrdma/core/task.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The outermost coroutine of a chain of tasks. It frees its own frame and cannot be awaited, so
/// its body must report its end to whoever started it.
class [[nodiscard]] fiber {
 public:
  struct promise_type : basic_promise {
    fiber get_return_object() noexcept { return fiber(*this); }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() noexcept {}
    void unhandled_exception() noexcept { std::terminate(); }
  };

  /// Runs it up to its first suspension.
  void start(environment env) && {
    promise_->env = env;
    std::coroutine_handle<promise_type>::from_promise(*promise_).resume();
  }

 private:
  explicit fiber(promise_type& promise) : promise_(&promise) {}

  promise_type* promise_;
};

/// What an operand yields, with `std::monostate` for nothing.
template <awaitable A>
using value_of =
    std::conditional_t<std::is_void_v<await_result<A>>, std::monostate, await_result<A>>;

/// Awaits `operand`, and puts what it yields in `slot`.
template <awaitable A>
task<> await_into(A operand, std::optional<value_of<A>>* slot) {
  if constexpr (std::is_void_v<await_result<A>>) {
    co_await std::move(operand);
    slot->emplace();
  } else {
    value_of<A> value = co_await std::move(operand);
    slot->emplace(std::move(value));
  }
}

/// Counts concurrent children, keeps the first failure, and lets one parent wait for them all.
class nursery final : runnable {
 public:
  enum class ends { on_failure, on_first };

  explicit nursery(environment outer, ends policy = ends::on_failure)
      : outer_(outer), stop_(outer.stop), policy_(policy) {}

  ~nursery() { ensure(running_ == 0, "children are joined before their parent ends"); }

  cancel_source& stop() noexcept { return stop_; }
  scheduler& loop() const noexcept { return *outer_.loop; }

  /// Starts a child, under `stop()` or a source below it. Its value goes to `slot`, if not null.
  template <awaitable A>
  void start(A operand, std::optional<value_of<A>>* slot, cancel_source& under) {
    child(std::move(operand), slot, under).start({outer_.loop, &under});
  }

  template <awaitable A>
  void start(A operand, std::optional<value_of<A>>* slot) {
    start(std::move(operand), slot, stop_);
  }

  /// Waits for every child, whatever stop is requested, and rethrows the first failure.
  auto join() noexcept { return joiner(*this); }

  /// Rethrows the cancellation of a child that was stopped, if one was.
  void rethrow_cancellation() const {
    if (cancellation_) std::rethrow_exception(cancellation_);
  }

  void fail(std::exception_ptr failure) noexcept {
    if (!failure_) failure_ = std::move(failure);
    stop_.cancel();
  }

 private:
  class joiner {
   public:
    explicit joiner(nursery& children) : children_(&children) {}
    bool await_ready() const noexcept { return children_->running_ == 0; }
    void await_suspend(std::coroutine_handle<> parent) noexcept { children_->parent_ = parent; }

    void await_resume() const {
      if (children_->failure_) std::rethrow_exception(children_->failure_);
    }

   private:
    nursery* children_;
  };

  template <awaitable A>
  fiber child(A operand, std::optional<value_of<A>>* slot, cancel_source& under) {
    outer_.loop->require_running();
    ++running_;
    try {
      if constexpr (std::is_void_v<await_result<A>>) {
        co_await std::move(operand);
        if (slot != nullptr) slot->emplace();
      } else {
        value_of<A> value = co_await std::move(operand);
        if (slot != nullptr) slot->emplace(std::move(value));
      }
      if (policy_ == ends::on_first) stop_.cancel();
    } catch (const error& failure) {
      if (failure.code() != errc::cancelled || !under.cancelled()) {
        fail(std::current_exception());
      } else if (!cancellation_) {
        cancellation_ = std::current_exception();
      }
    } catch (...) {
      fail(std::current_exception());
    }
    outer_.loop->require_running();
    if (--running_ == 0 && parent_ && !linked()) outer_.loop->schedule(*this);
  }

  void run() noexcept override {
    // Somebody may have started another child since the last one ended.
    if (running_ == 0) parent_.resume();
  }

  environment outer_;
  cancel_source stop_;
  ends policy_;
  std::size_t running_ = 0;
  std::exception_ptr failure_;
  std::exception_ptr cancellation_;
  std::coroutine_handle<> parent_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
