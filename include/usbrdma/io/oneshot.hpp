#pragma once

// `oneshot`: one result that any thread sets and a task awaits.

#include <atomic>
#include <concepts>
#include <exception>
#include <memory>
#include <optional>
#include <type_traits>
#include <variant>

#include <usbrdma/io/task_queue.hpp>

namespace usbrdma::inline USBRDMA_ABI {

/// A result that is set once, by any thread, through a `setter`. It is the way to await another
/// library's callback or thread: the task resumes on its own context.
template <class T = void>
class oneshot {
  struct state {
    /// True for the one caller that may set the outcome, and that must then `publish` it.
    bool claim() noexcept { return !claimed.exchange(true, std::memory_order_relaxed); }
    void publish() noexcept { published.close(); }

    std::atomic<bool> claimed = false;
    std::optional<std::conditional_t<std::is_void_v<T>, std::monostate, T>> value;
    std::exception_ptr failure;
    task_queue<std::monostate> published{1};  // It never holds an item. Closing it ends the waits.
  };

 public:
  /// Can be copied, and may outlive the `oneshot`. The first call on any copy counts, and later
  /// ones return false. If all copies are destroyed before that, the wait throws `errc::closed`.
  class setter {
   public:
    /// Makes the value from `arguments`. If that throws, the exception becomes the result.
    template <class... Arguments>
      requires std::constructible_from<typename decltype(state::value)::value_type, Arguments...>
    bool set_value(Arguments&&... arguments) const noexcept {
      if (!own().claim()) return false;
      try {
        state_->value.emplace(std::forward<Arguments>(arguments)...);
      } catch (...) {
        state_->failure = std::current_exception();
      }
      state_->publish();
      return true;
    }

    bool set_exception(std::exception_ptr failure) const noexcept {
      detail::ensure(failure != nullptr, "oneshot: set_exception is given an exception");
      if (!own().claim()) return false;
      state_->failure = std::move(failure);
      state_->publish();
      return true;
    }

   private:
    friend oneshot;

    explicit setter(std::shared_ptr<state> shared) noexcept : state_(std::move(shared)) {}

    state& own() const noexcept {
      detail::ensure(state_ != nullptr, "a setter is not used after it was moved from");
      return *state_;
    }

    std::shared_ptr<state> state_;
  };

  oneshot() = default;
  oneshot(oneshot&&) noexcept = default;
  oneshot& operator=(oneshot&&) noexcept = default;
  ~oneshot() = default;

  /// Call it once, and copy the result as needed. A second call throws `errc::invalid_argument`.
  setter make_setter() {
    if (std::exchange(has_setter_, true)) {
      throw error(errc::invalid_argument, "oneshot: it has a setter already. Copy that one");
    }
    return setter({own().get(), [shared = state_](state* last) {
                     if (last->claim()) last->publish();
                   }});
  }

  /// Yields the value, which can be taken once, or rethrows. If it is cancelled it has no effect,
  /// and can be awaited again.
  task<T> wait() { return take(own()); }

 private:
  const std::shared_ptr<state>& own() const noexcept {
    detail::ensure(state_ != nullptr, "a oneshot is not used after it was moved from");
    return state_;
  }

  static task<T> take(std::shared_ptr<state> shared) {
    try {
      co_await shared->published.pop();
    } catch (const error&) {
      throw detail::cancellation("oneshot wait");
    }
    if (shared->failure) std::rethrow_exception(shared->failure);
    if (!shared->value) {
      throw error(errc::closed,
                  "oneshot wait: its setter was destroyed unused, or the value has been taken");
    }
    if constexpr (!std::is_void_v<T>) {
      T taken = std::move(*shared->value);
      shared->value.reset();
      co_return taken;
    }
  }

  std::shared_ptr<state> state_ = std::make_shared<state>();
  bool has_setter_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI
