#pragma once

// `task_handle`: tests, waits for and cancels a task from a plain function.

#include <chrono>
#include <concepts>
#include <memory>
#include <optional>
#include <type_traits>
#include <variant>

#include <usbrdma/io/detail/loop/root_task.hpp>

namespace usbrdma::inline USBRDMA_ABI {

class context;

/// A task or an operation in progress, from `context::start`.
///
/// Testing and waiting run the context's loop on the calling thread. If the context is shared, any
/// threads may call these functions at once, but only one may `get` the value.
template <class T = void>
class [[nodiscard("destroying a handle cancels its task")]] task_handle {
 public:
  /// An empty handle, like one that was moved from. It can only be assigned to and destroyed.
  task_handle() = default;

  task_handle(task_handle&&) noexcept = default;

  task_handle& operator=(task_handle&& other) noexcept {
    task_handle old(std::move(other));
    std::swap(state_, old.state_);
    return *this;
  }

  /// Cancels a task that has not ended, and waits for it, so that its buffers are safe. Its outcome
  /// and its callbacks are dropped. Inside a task or callback of the same context that wait is
  /// impossible, and it aborts.
  ~task_handle() {
    if (valid()) state_->root.abandon();
  }

  /// False if the handle is empty.
  bool valid() const noexcept { return state_ != nullptr; }

  /// Makes one pass of the loop, which does not block, and says whether the task has ended.
  bool test() const noexcept { return own()->root.test(); }

  /// Returns when the task has ended. If it has not, and the caller is a task or callback of the
  /// same context, this throws `errc::invalid_argument`.
  void wait() const { own()->root.wait_until(detail::never); }

  /// The same for at most `limit`. False if the task has not ended; it then goes on.
  template <class Rep, class Period>
  [[nodiscard]] bool wait_for(std::chrono::duration<Rep, Period> limit) const {
    return own()->root.wait_until(detail::clock::now() + detail::saturate(limit));
  }

  /// Waits, and returns the task's value or rethrows. A value can be taken once.
  T get() {
    const std::shared_ptr<state> kept = own();
    kept->root.join();
    if constexpr (!std::is_void_v<T>) {
      std::optional<T>& value = kept->value;
      if (!value) throw error(errc::invalid_argument, "task_handle: the value has been taken");
      T taken = std::move(*value);
      value.reset();
      return taken;
    }
  }

  /// Asks the task to stop, and does not wait. It may still succeed.
  void cancel() const noexcept { own()->root.cancel(); }

  /// Has `function` called when the task ends, by whichever thread then runs the loop and before
  /// any wait returns; or at once, if it has ended. It may `get` the value, start tasks and destroy
  /// this handle, but must not block. An exception is logged.
  template <std::invocable Function>
  void on_done(Function function) const {
    // A `std::function` must be copyable, and `function` need not be.
    own()->root.on_done([kept = std::make_shared<Function>(std::move(function))] { (*kept)(); });
  }

 private:
  friend context;

  struct state {
    template <detail::awaitable A>
    state(detail::event_loop& loop, A work)
        : root(loop, detail::await_into(std::move(work), &value)) {}

    std::optional<std::conditional_t<std::is_void_v<T>, std::monostate, T>> value;
    detail::root_task root;
  };

  template <detail::awaitable A>
  task_handle(detail::event_loop& loop, A work)
      : state_(
            std::allocate_shared<state>(detail::frame_allocator<state>(), loop, std::move(work))) {}

  /// A copy, since a callback may destroy this handle in the middle of a call.
  std::shared_ptr<state> own() const noexcept {
    detail::ensure(valid(), "an empty task_handle is not used");
    return state_;
  }

  std::shared_ptr<state> state_;
};

}  // namespace usbrdma::inline USBRDMA_ABI
