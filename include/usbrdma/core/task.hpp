#pragma once

// `task`, the coroutine type.

#include <concepts>
#include <coroutine>
#include <exception>
#include <optional>
#include <type_traits>
#include <utility>

#include <usbrdma/core/detail/assert.hpp>
#include <usbrdma/core/detail/cancellation.hpp>
#include <usbrdma/core/detail/frame_cache.hpp>
#include <usbrdma/core/detail/scheduler.hpp>

namespace usbrdma::inline USBRDMA_ABI {

template <class T = void>
class task;

namespace detail {

/// What a coroutine inherits from the one that awaits it.
struct environment {
  scheduler* loop = nullptr;
  cancel_source* stop = nullptr;
};

struct basic_promise {
  static void* operator new(std::size_t size) { return frame_cache::allocate(size); }
  static void operator delete(void* frame, std::size_t size) { frame_cache::release(frame, size); }

  std::suspend_always initial_suspend() noexcept { return {}; }

  environment env;
};

template <class Promise>
concept our_promise = std::derived_from<Promise, basic_promise>;

/// A task or an operation: something that can be moved, and then awaited once.
template <class A>
concept awaitable = std::move_constructible<A> &&
                    requires(A operand) { std::move(operand).operator co_await().await_resume(); };

template <awaitable A>
using await_result = decltype(std::declval<A>().operator co_await().await_resume());

/// `co_await this_environment{}` gives a coroutine's own environment, to read or to change.
class this_environment {
 public:
  bool await_ready() const noexcept { return false; }

  template <our_promise Promise>
  bool await_suspend(std::coroutine_handle<Promise> self) noexcept {
    found_ = &self.promise().env;
    return false;
  }

  environment* await_resume() const noexcept { return found_; }

 private:
  environment* found_ = nullptr;
};

template <class T>
class return_slot {
 public:
  template <std::convertible_to<T> U = T>
  void return_value(U&& value) {
    value_.emplace(std::forward<U>(value));
  }

  T take() { return std::move(*value_); }  // NOLINT(bugprone-unchecked-optional-access)

 private:
  std::optional<T> value_;
};

template <>
class return_slot<void> {
 public:
  void return_void() noexcept {}
  void take() noexcept {}
};

template <class T>
struct task_promise : basic_promise, return_slot<T> {
  struct final_awaiter : std::suspend_always {
    std::coroutine_handle<> await_suspend(std::coroutine_handle<task_promise> self) noexcept {
      return self.promise().parent;
    }
  };

  task<T> get_return_object() noexcept { return task<T>(*this); }
  final_awaiter final_suspend() noexcept { return {}; }
  void unhandled_exception() noexcept { failure = std::current_exception(); }

  std::coroutine_handle<> parent = std::noop_coroutine();
  std::exception_ptr failure;
};

template <class T>
class task_awaiter : immovable {
 public:
  explicit task_awaiter(std::coroutine_handle<task_promise<T>> child) noexcept : child_(child) {
    ensure(static_cast<bool>(child), "a task is awaited once");
  }

  ~task_awaiter() { child_.destroy(); }

  bool await_ready() const noexcept { return false; }

  // The child runs inside this call, rather than by symmetric transfer. Without optimisation,
  // symmetric transfer is not a tail call, and a long loop of tasks that finish at once would
  // overflow the stack.
  template <our_promise Promise>
  bool await_suspend(std::coroutine_handle<Promise> parent) noexcept {
    child_.promise().env = parent.promise().env;
    child_.resume();
    if (child_.done()) return false;
    child_.promise().parent = parent;
    return true;
  }

  T await_resume() {
    if (child_.promise().failure) std::rethrow_exception(child_.promise().failure);
    return child_.promise().take();
  }

 private:
  std::coroutine_handle<task_promise<T>> child_;
};

/// GCC 12 destroys a temporary closure or aggregate in an await expression twice, however it is
/// passed. `Argument` is the deduced type of a forwarding reference.
template <class Argument>
constexpr void reject_unsafe_temporary() {
  static_assert(std::is_lvalue_reference_v<Argument> || std::is_trivially_destructible_v<Argument>,
                "Give this callable a name, and pass that: GCC 12 destroys a temporary closure in "
                "an await expression twice.");
}

}  // namespace detail

/// A coroutine that yields a `T`. It starts when it is awaited, on the context of the task that
/// awaits it, and inherits that task's stop requests. An exception in it is rethrown by the await.
template <class T>
class [[nodiscard("a task does nothing until it is awaited")]] task {
  static_assert(!std::is_reference_v<T>, "A task yields a value. Return a pointer instead.");

 public:
  using promise_type = detail::task_promise<T>;
  using value_type = T;

  task(task&& other) noexcept : frame_(std::exchange(other.frame_, {})) {}

  task& operator=(task&& other) noexcept {
    task old(std::move(other));
    std::swap(frame_, old.frame_);
    return *this;
  }

  ~task() {
    if (frame_) frame_.destroy();
  }

  detail::task_awaiter<T> operator co_await() && noexcept {
    return detail::task_awaiter<T>(std::exchange(frame_, {}));
  }

  void operator co_await() & = delete;  // Write `co_await std::move(name)`.

 private:
  friend promise_type;

  explicit task(promise_type& promise) noexcept
      : frame_(std::coroutine_handle<promise_type>::from_promise(promise)) {}

  std::coroutine_handle<promise_type> frame_;
};

}  // namespace usbrdma::inline USBRDMA_ABI
