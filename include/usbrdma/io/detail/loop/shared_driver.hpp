#pragma once

// The driver of a shared context: `handover`, on real threads and descriptors.

#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <thread>

#include <usbrdma/core/detail/sync.hpp>
#include <usbrdma/core/detail/thread_event.hpp>
#include <usbrdma/io/detail/loop/event_loop.hpp>
#include <usbrdma/io/detail/loop/handover.hpp>
#include <usbrdma/io/detail/loop/wait_readable.hpp>
#include <usbrdma/memory/numa.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A mutex that knows whether the calling thread holds it.
class owned_mutex {
 public:
  void lock() {
    mutex_.lock();
    owner_.store(current_thread(), std::memory_order_relaxed);
  }

  bool try_lock() {
    if (!mutex_.try_lock()) return false;
    owner_.store(current_thread(), std::memory_order_relaxed);
    return true;
  }

  void unlock() {
    owner_.store(nullptr, std::memory_order_relaxed);
    mutex_.unlock();
  }

  bool is_locked_here() const noexcept {
    return owner_.load(std::memory_order_relaxed) == current_thread();
  }

 private:
  std::mutex mutex_;
  std::atomic<const void*> owner_ = nullptr;
};

struct handover_sync : native_sync {
  using mutex = owned_mutex;
};

/// See `handover_host`. It needs the epoll backend, whose descriptor several threads can wait on.
class loop_host {
 public:
  using idle_time = event_loop::idle_time;
  using event = thread_event;

  explicit loop_host(event_loop& loop)
      : loop_(&loop),
        loop_descriptor_(loop.kernel().native_handle()),
        interrupt_(descriptor::closed_on_fork(
            [] { return check(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"); })),
        alarm_(descriptor::closed_on_fork([] {
          return check(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "timerfd_create");
        })) {}

  time_point now() const noexcept { return loop_->now(); }
  void refresh_now() noexcept { loop_->refresh_now(); }
  void flush() noexcept { loop_->flush(); }
  bool poll() noexcept { return loop_->poll(); }

  std::optional<time_point> spin(idle_time& idle) noexcept {
    const event_loop::running_here inside(*loop_);
    return loop_->spin(idle) ? std::nullopt : loop_->prepare_wait();
  }

  void interrupt_sleeper() noexcept {
    ensure(::eventfd_write(interrupt_.get(), 1) == 0, "the sleeper's eventfd is written");
  }

  void clear_interrupt() noexcept {
    eventfd_t count = 0;
    ensure(::eventfd_read(interrupt_.get(), &count) == 0, "the sleeper's eventfd is read");
  }

  void set_alarm(time_point due) noexcept {
    itimerspec setting{};
    if (due != never) setting.it_value = to_timespec(due.time_since_epoch());
    ensure(::timerfd_settime(alarm_.get(), TFD_TIMER_ABSTIME, &setting, nullptr) == 0,
           "the standby thread's timer is set");
  }

  void sleep(time_point until) const noexcept {
    wait_readable(time_left(until), interrupt_.get(), loop_descriptor_);
  }

  void stand_by(std::optional<time_point> until) const noexcept {
    wait_readable(time_left(until.value_or(never)), alarm_.get(), until ? loop_descriptor_ : -1);
  }

  void require_own_process() const noexcept { event_loop::require_own_process(interrupt_); }

 private:
  static duration time_left(time_point until) noexcept { return saturate(until - clock::now()); }

  event_loop* loop_;
  int loop_descriptor_;
  descriptor interrupt_;
  descriptor alarm_;
};

class shared_driver final : public loop_driver {
 public:
  explicit shared_driver(event_loop& loop) : host_(loop) {}

  /// The thread is bound to `place`, if there is one.
  void start_standby(const std::optional<numa_place>& place) {
    std::optional<scoped_numa_affinity> inherited;
    if (place) inherited.emplace(*place);
    try {
      standby_ = thread_without_signals([this] { handover_.run_standby(); });
    } catch (const std::system_error& refusal) {
      throw system_failure(refusal.code().value(), "context: cannot start the standby thread");
    }
  }

  bool acquire() noexcept override {
    host_.require_own_process();
    if (handover_.is_locked_here()) return false;
    handover_.lock();
    return true;
  }

  void release() noexcept override { handover_.unlock(); }

  void wait(const bool& done, time_point deadline) noexcept override {
    handover_.wait(done, deadline);
  }

  bool poll() noexcept override { return handover_.poll(); }

  time_point prepare_foreign_wait() override {
    throw error(errc::invalid_argument,
                "prepare_wait: a shared context runs by itself, and cannot live inside another "
                "loop. Use a plain context, or task_handle::on_done");
  }

  void on_task_start() noexcept override { handover_.on_task_start(); }
  void on_task_end() noexcept override { handover_.on_task_end(); }

  void detach() noexcept override {
    if (handover_.is_locked_here()) panic("a context was destroyed inside one of its own tasks");
    handover_.stop();
    standby_.join();
  }

 private:
  loop_host host_;
  handover<loop_host, handover_sync> handover_{host_};
  std::thread standby_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
