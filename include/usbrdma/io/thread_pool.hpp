#pragma once

// `thread_pool`: runs CPU work and blocking calls for coroutines.

#include <sched.h>

#include <algorithm>
#include <concepts>
#include <exception>
#include <optional>
#include <stop_token>
#include <thread>
#include <type_traits>

#include <usbrdma/core/detail/functional.hpp>
#include <usbrdma/core/detail/waiter.hpp>
#include <usbrdma/core/error.hpp>
#include <usbrdma/io/detail/loop/blocking_pool.hpp>

namespace usbrdma::inline USBRDMA_ABI {
namespace detail {

template <class Function>
concept stoppable = !std::invocable<Function&> && std::invocable<Function&, std::stop_token>;

template <class Function>
concept pool_function = std::invocable<Function&> || stoppable<Function>;

template <pool_function Function>
class pool_awaiter final : public waiter {
  static auto call(Function& function, [[maybe_unused]] const std::stop_source& stop) {
    if constexpr (stoppable<Function>) {
      return function(stop.get_token());
    } else {
      return function();
    }
  }

  using value_type = decltype(call(std::declval<Function&>(), std::stop_source()));

 public:
  struct request {
    blocking_pool* pool;
    Function function;
  };

  explicit pool_awaiter(request what) : request_(std::move(what)), job_(*this) {
    if constexpr (stoppable<Function>) stop_ = std::stop_source();
  }

  value_type await_resume() {
    if (skipped() || withdrawn_) throw cancellation("thread_pool run");
    if (failure_) std::rethrow_exception(failure_);
    return value_.take();
  }

 private:
  struct round_trip final : blocking_call {
    explicit round_trip(pool_awaiter& awaiter) noexcept : owner(&awaiter) {}

    void perform() noexcept override { owner->compute(); }
    void run() noexcept override { owner->finish(); }

    pool_awaiter* owner;
  };

  void start() override { request_.pool->submit(job_, home()); }

  void on_cancel() noexcept override {
    withdrawn_ = request_.pool->withdraw(job_);
    if (withdrawn_) return finish();
    stop_.request_stop();
  }

  void compute() noexcept {
    try {
      if constexpr (std::is_void_v<value_type>) {
        call(request_.function, stop_);
      } else {
        value_.return_value(call(request_.function, stop_));
      }
    } catch (...) {
      failure_ = std::current_exception();
    }
  }

  request request_;
  round_trip job_;
  std::stop_source stop_{std::nostopstate};
  return_slot<value_type> value_;
  std::exception_ptr failure_;
  bool withdrawn_ = false;
};

inline std::size_t usable_processors() noexcept {
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
  return std::max(1U, std::thread::hardware_concurrency());
}

}  // namespace detail

/// Threads on which coroutines of any context await work that would stall their loop.
/// It must outlive the awaits.
class thread_pool : detail::immovable {
 public:
  static constexpr std::size_t max_size = 4096;

  /// One thread for each processor that the calling thread may use.
  thread_pool() : thread_pool(detail::usable_processors()) {}

  /// Throws `errc::invalid_argument` unless `threads` is from 1 to `max_size`.
  explicit thread_pool(std::size_t threads) : workers_(threads) {
    if (threads == 0 || threads > max_size) {
      throw error(errc::invalid_argument, detail::concat("a thread_pool has from 1 to ", max_size,
                                                         " threads, not ", threads));
    }
    try {
      workers_.start_all_threads();
    } catch (const std::system_error& refusal) {
      throw detail::system_failure(refusal.code().value(), "thread_pool: cannot start a thread");
    }
  }

  /// Calls `function` on one of the threads, and yields its value or rethrows. The coroutine
  /// resumes on its own context. Calls begin in the order that they were awaited.
  ///
  /// Cancelled before it begins, the call is never made. After that the await lasts as long as the
  /// call, which can hear of the request by taking a `std::stop_token`. A named function is copied,
  /// unless it cannot be: then it must live until the await ends.
  template <class Function>
    requires detail::pool_function<std::decay_t<Function>>
  auto run(Function&& function) {
    detail::reject_unsafe_temporary<Function>();
    using stored = std::decay_t<Function>;
    if constexpr (std::constructible_from<stored, Function>) {
      return detail::operation<detail::pool_awaiter<stored>>(
          {&workers_, std::forward<Function>(function)});
    } else {
      return run(std::ref(function));
    }
  }

  std::size_t size() const noexcept { return workers_.max_threads(); }

 private:
  detail::blocking_pool workers_;
};

}  // namespace usbrdma::inline USBRDMA_ABI
