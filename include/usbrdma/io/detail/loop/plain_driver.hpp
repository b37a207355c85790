#pragma once

// The driver of a plain context: whoever calls runs the loop, and nobody else.

#include <atomic>
#include <mutex>

#include <usbrdma/io/detail/loop/event_loop.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// It excludes no thread. As a lock, its one job is to end a foreign loop's wait on the context's
/// descriptor after a call that may have made work.
class plain_driver final : public loop_driver {
 public:
  explicit plain_driver(event_loop& loop) noexcept : loop_(&loop) {}

  bool acquire() noexcept override { return foreign_wait_.load(std::memory_order_relaxed); }

  void release() noexcept override {
    const std::lock_guard lock(mutex_);
    if (foreign_wait_.load(std::memory_order_relaxed)) loop_->wake();
  }

  void wait(const bool& done, time_point deadline) noexcept override {
    loop_->require_own_process();
    loop_->run([&done] { return done; }, deadline);
  }

  bool poll() noexcept override {
    loop_->require_own_process();
    return loop_->poll();
  }

  time_point prepare_foreign_wait() override {
    loop_->require_own_process();
    const std::optional<time_point> until = loop_->prepare_wait();
    loop_->leave_for_foreign_wait();
    foreign_wait_.store(true, std::memory_order_relaxed);
    return until.value_or(loop_->now());
  }

  void end_foreign_wait() noexcept override {
    foreign_wait_.store(false, std::memory_order_relaxed);
  }

  void detach() noexcept override {
    const std::lock_guard lock(mutex_);
    end_foreign_wait();
  }

 private:
  event_loop* loop_;
  // A region whose grants have ended takes this lock too, and any thread may destroy one.
  std::mutex mutex_;
  std::atomic<bool> foreign_wait_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
