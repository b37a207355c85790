#pragma once

// Runs a function in a loop's blocking pool.

#include <exception>
#include <memory>
#include <optional>
#include <type_traits>
#include <variant>

#include <usbrdma/core/detail/functional.hpp>
#include <usbrdma/core/detail/signal.hpp>
#include <usbrdma/io/detail/loop/event_loop.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A function that runs in the blocking pool. It runs to its end whoever holds the handle, so it
/// must own all that it touches, but for the loop and its services.
template <class T = void>
class offloaded_call final : blocking_call {
  using stored = std::conditional_t<std::is_void_v<T>, std::monostate, T>;

 public:
  using handle = std::shared_ptr<offloaded_call>;

  /// `on_done` is called on the loop's thread, and never from inside this call. If nobody will ask
  /// for the `value`, `work` must be noexcept.
  static handle start(event_loop& loop, std::function<T()> work,
                      std::function<void()> on_done = nullptr) {
    auto call = std::make_shared<offloaded_call>();
    call->work_ = std::move(work);
    call->on_done_ = std::move(on_done);
    call->self_ = call;
    loop.offload(*call);
    return call;
  }

  bool is_done() const noexcept { return self_ == nullptr; }
  void forget_on_done() noexcept { on_done_ = nullptr; }

  /// Waits for a call that is not done yet.
  auto wait(const char* step) { return done_.wait(step); }

  /// What a call that is done has returned. If it threw, this rethrows.
  stored& value() {
    if (failure_) std::rethrow_exception(failure_);
    return *value_;
  }

 private:
  void perform() noexcept override {
    try {
      if constexpr (std::is_void_v<T>) {
        work_();
        value_.emplace();
      } else {
        value_.emplace(work_());
      }
    } catch (...) {
      failure_ = std::current_exception();
    }
  }

  void run() noexcept override {
    const handle keep_alive = std::move(self_);
    done_.notify_all();
    if (on_done_) on_done_();
  }

  std::function<T()> work_;
  std::function<void()> on_done_;
  std::optional<stored> value_;
  std::exception_ptr failure_;
  signal done_;
  handle self_;  // Keeps this object alive until `run`.
};

template <class T>
task<T> await_offloaded(std::function<T()> work, const char* step) {
  const environment* env = co_await this_environment{};
  const auto call = offloaded_call<T>::start(event_loop::of(*env->loop), std::move(work));
  co_await call->wait(step);
  [[maybe_unused]] auto& value = call->value();
  if constexpr (!std::is_void_v<T>) co_return std::move(value);
}

/// Calls `function` in the blocking pool and yields its value. A cancelled await returns at once
/// and the call runs on, so `function` must own all that it touches. Pass a named one.
template <std::invocable Function>
auto offload(Function function, const char* step) {
  return await_offloaded<std::invoke_result_t<Function&>>(std::move(function), step);
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
