#pragma once

// A task that was started from outside a coroutine: the state behind `run` and a `task_handle`.

#include <exception>
#include <optional>
#include <utility>
#include <vector>

#include <usbrdma/core/detail/functional.hpp>
#include <usbrdma/io/detail/loop/event_loop.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Every function takes the loop's lock.
class root_task : immovable {
 public:
  /// Runs `work` until it first suspends.
  root_task(event_loop& loop, task<> work) : loop_(&loop) {
    const loop_guard guard(loop.lock());
    loop.require_own_process();
    const event_loop::running_here inside(loop);
    fiber root = await_and_end(std::move(work));
    keeps_loop_.emplace(loop);
    loop.driver().on_task_start();
    loop.refresh_now();
    std::move(root).start({&loop, &stop_});
    loop.flush();
  }

  ~root_task() {
    const loop_guard guard(loop_->lock());
    ensure(done_, "a task ends before its state does");
    keeps_loop_.reset();
  }

  /// Drops the callbacks, cancels the task and waits for its end.
  void abandon() noexcept {
    std::vector<std::function<void()>> dropped;
    const loop_guard guard(loop_->lock());
    if (done_) return;
    if (loop_->running()) {
      panic(
          "the handle of an unfinished task was destroyed inside its own context, where it cannot "
          "wait. In a task, start others with with_scope or when_all");
    }
    dropped.swap(callbacks_);
    stop_.cancel();
    loop_->driver().wait(done_, never);
  }

  bool test() noexcept {
    const loop_guard guard(loop_->lock());
    if (!done_ && !loop_->running()) loop_->driver().poll();
    return done_;
  }

  bool wait_until(time_point deadline) {
    const loop_guard guard(loop_->lock());
    if (done_) return true;
    if (loop_->running()) {
      throw error(errc::invalid_argument,
                  "a task_handle was waited for inside a task or callback of its own context, "
                  "which would block the loop: use co_await, or on_done");
    }
    loop_->driver().wait(done_, deadline);
    return done_;
  }

  /// Waits, and rethrows what the task threw.
  void join() {
    wait_until(never);
    if (failure_) std::rethrow_exception(failure_);
  }

  void cancel() noexcept {
    const loop_guard guard(loop_->lock());
    stop_.cancel();
  }

  /// `callback` may destroy this object.
  void on_done(std::function<void()> callback) {
    {
      const loop_guard guard(loop_->lock());
      if (!done_) return callbacks_.push_back(std::move(callback));
    }
    call(callback);
  }

 private:
  static void call(const std::function<void()>& callback) noexcept {
    try {
      callback();
    } catch (...) {
      log_exception(log_level::error, "a function given to task_handle::on_done threw");
    }
  }

  fiber await_and_end(task<> work) {
    try {
      co_await std::move(work);
    } catch (...) {
      failure_ = std::current_exception();
    }
    end();
  }

  void end() noexcept {
    loop_->require_running();
    done_ = true;
    loop_->driver().on_task_end();
    for (const std::function<void()>& callback : std::exchange(callbacks_, {})) call(callback);
  }

  event_loop* loop_;
  std::optional<loop_ref> keeps_loop_;  // Optional, so that it changes only under the lock.
  cancel_source stop_;
  bool done_ = false;
  std::exception_ptr failure_;
  std::vector<std::function<void()>> callbacks_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
