#pragma once

// `with_timeout`: cancels a task or an operation after a time limit.

#include <chrono>
#include <string_view>

#include <usbrdma/core/detail/functional.hpp>
#include <usbrdma/core/detail/signal.hpp>
#include <usbrdma/core/error.hpp>
#include <usbrdma/core/task.hpp>
#include <usbrdma/io/detail/loop/event_loop.hpp>

namespace usbrdma::inline USBRDMA_ABI {
namespace detail {

/// A cancel source that a timer triggers.
class time_limit final : timer {
 public:
  time_limit(environment outer, duration limit)
      : timers_(&event_loop::of(*outer.loop).timers()), stop_(outer.stop) {
    timers_->set(*this, clock::now() + limit);
  }

  ~time_limit() { timers_->clear(*this); }

  cancel_source& stop() noexcept { return stop_; }

  /// Whether it was the timer, and not an outer stop, that cancelled the work.
  bool expired() const noexcept { return expired_; }

 private:
  void on_expiry() noexcept override {
    expired_ = !stop_.cancelled();
    stop_.cancel();
  }

  timer_heap* timers_;
  cancel_source stop_;
  bool expired_ = false;
};

/// Waits until `changed` is notified, or `limit` has passed.
inline task<> wait_for(signal& changed, duration limit, const char* step = "wait") {
  environment* env = co_await this_environment{};
  time_limit alarm(*env, limit);
  env->stop = &alarm.stop();
  try {
    co_await changed.wait(step);
  } catch (const error&) {
    if (!alarm.expired()) throw;
  }
}

/// Waits until `holds()`, which is checked whenever `changed` is notified, or until `deadline`.
inline task<> wait_until(signal& changed, std::function<bool()> holds,
                         time_point deadline = never) {
  for (bool in_time = true; in_time && !holds(); in_time = clock::now() < deadline) {
    co_await wait_for(changed, saturate(deadline - clock::now()));
  }
}

inline error as_timeout(const error& cancelled, duration limit) {
  std::string_view step = cancelled.what();
  if (step.ends_with(cancelled_suffix)) step.remove_suffix(cancelled_suffix.size());
  return {errc::timed_out, concat(step, ": timed out after ", limit)};
}

template <awaitable A>
task<await_result<A>> run_with_timeout(A operand, duration limit) {
  environment* env = co_await this_environment{};
  time_limit alarm(*env, limit);
  env->stop = &alarm.stop();
  try {
    co_return co_await std::move(operand);
  } catch (const error& failure) {
    if (failure.code() == errc::cancelled && alarm.expired()) throw as_timeout(failure, limit);
    throw;
  }
}

}  // namespace detail

/// Awaits a task or an operation, cancels it when `limit` has passed, and then throws
/// `errc::timed_out`. The await ends only when the operand's buffers are safe, and a result that
/// arrives before that is returned.
template <detail::awaitable A, class Rep, class Period>
task<detail::await_result<A>> with_timeout(A operand, std::chrono::duration<Rep, Period> limit) {
  return detail::run_with_timeout(std::move(operand), detail::saturate(limit));
}

}  // namespace usbrdma::inline USBRDMA_ABI
