#pragma once

// Passes a shared context's loop between the threads that need it.
//
// One mutex guards the loop and all the state here. A thread that waits for a result is a *waiter*.
// The newest waiter is the *driver*: it makes passes with the mutex held, and between two passes
// lets in the threads that are queued for it. When the loop is idle, one waiter is the *sleeper*,
// which waits for the loop's descriptor without the mutex. The other waiters are *parked*.
//
// Whoever gives up the mutex sees to it that the loop is looked at again: by the driver, by the
// sleeper, by a parked waiter, or, if there is no waiter, by the standby thread when its alarm
// rings. The alarm is a timer that waiters keep postponing, so the standby thread does not wake at
// all while the program calls in often.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <concepts>
#include <optional>
#include <utility>

#include <usbrdma/core/detail/list.hpp>
#include <usbrdma/core/detail/time.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The loop and the system calls, as `handover` uses them. The model checker has its own.
template <class Host>
concept handover_host = requires(Host host, typename Host::idle_time idle,
                                 typename Host::event event, time_point time) {
  // With the mutex held.
  { host.now() } -> std::convertible_to<time_point>;  // As last read.
  host.refresh_now();
  host.flush();
  { host.poll() } -> std::same_as<bool>;
  // One pass. If it is time to sleep, the loop is armed and this yields until when.
  { host.spin(idle) } -> std::same_as<std::optional<time_point>>;
  host.interrupt_sleeper();
  host.clear_interrupt();
  host.set_alarm(time);  // It rings from that time until it is set again.
  event.set();

  // Without the mutex.
  event.wait_until(time);
  host.sleep(time);  // Until the armed loop has work, or an interrupt.
  // Until the alarm rings and, if there is a time, until then or the armed loop has work.
  host.stand_by(std::optional(time));
};

template <handover_host Host, class Sync>
class handover : immovable {
 public:
  /// How long the loop may go undriven while a task is unfinished.
  static constexpr duration busy_delay = std::chrono::microseconds(500);
  /// The same with no task, when only peers need it. It is longer than the computing between two
  /// collectives of a decode loop, where the standby thread would only take a core from the work.
  static constexpr duration idle_delay = std::chrono::milliseconds(5);

  explicit handover(Host& host) noexcept : host_(&host) {}

  void lock() noexcept {
    if (!mutex_.try_lock()) queue_for_mutex();
    if (!stopped_) host_->refresh_now();
  }

  bool is_locked_here() const noexcept { return mutex_.is_locked_here(); }

  void unlock() noexcept {
    if (!stopped_) {
      host_->flush();
      pass_on();
    }
    mutex_.unlock();
  }

  // The caller of each function from here to `run_standby` holds the lock.

  void on_task_start() noexcept { ++unfinished_; }

  /// A task has set its `done`.
  void on_task_end() noexcept {
    --unfinished_;
    for (waiter& each : waiters_) {
      if (*each.done) wake(each);
    }
  }

  /// One pass. Says whether there was any work.
  bool poll() noexcept {
    const bool worked = host_->poll();
    // A caller that always finds work does not call often enough to keep up.
    if (!worked) take_from_standby(allowed_delay());
    admit_queued();
    return worked;
  }

  void wait(const bool& done, time_point deadline) noexcept {
    waiter self(done);
    waiters_.push_front(self);
    driver_ = &self;
    typename Host::idle_time idle{.since = host_->now(), .waiting_since = host_->now()};
    do {
      if (driver_ == nullptr) driver_ = &self;
      if (driver_ == &self) {
        drive(self, idle, deadline);
      } else {
        park(self, deadline);
      }
    } while (!done && host_->now() < deadline);
    waiters_.erase(self);
    if (driver_ == &self) driver_ = nullptr;
  }

  /// The body of the standby thread. It returns after `stop`.
  void run_standby() noexcept {
    lock();
    for (typename Host::idle_time idle{}; !stopped_;) {
      if (alarm_ <= host_->now()) {
        set_alarm(never);
        standby_drives_ = waiters_.empty();
      }
      std::optional<time_point> until;
      if (standby_drives_) until = host_->spin(idle);
      if (standby_drives_ && !until) {
        admit_queued();
      } else {
        mutex_.unlock();
        host_->stand_by(until);
        lock();
      }
    }
    mutex_.unlock();
  }

  /// From now on this is only a lock.
  void stop() noexcept {
    lock();
    stopped_ = true;
    set_alarm(host_->now());
    mutex_.unlock();
  }

 private:
  struct waiter : list_node<waiter> {
    explicit waiter(const bool& flag) noexcept : done(&flag) {}

    const bool* done;
    typename Host::event* parked = nullptr;
  };

  void queue_for_mutex() noexcept {
    queued_.fetch_add(1, std::memory_order_relaxed);
    bool locked = false;
    for (unsigned round = 0; !locked && round < Sync::rounds_before_blocking; ++round) {
      Sync::back_off(round);
      locked = mutex_.try_lock();
    }
    if (!locked) mutex_.lock();
    admitted_.fetch_add(1, std::memory_order_relaxed);
  }

  /// A mutex is not fair, so a thread that unlocked and locked again would keep it.
  void admit_queued() noexcept {
    const unsigned queued = queued_.load(std::memory_order_relaxed);
    const auto all_admitted = [&] {
      return static_cast<int>(admitted_.load(std::memory_order_relaxed) - queued) >= 0;
    };
    if (all_admitted()) return;
    mutex_.unlock();
    for (unsigned round = 0; !all_admitted(); ++round) Sync::back_off(round);
    lock();
  }

  void drive(waiter& self, typename Host::idle_time& idle, time_point deadline) noexcept {
    const std::optional<time_point> until = host_->spin(idle);
    take_from_standby(idle_delay);
    if (!until) return admit_queued();
    driver_ = nullptr;
    if (sleeper_ != nullptr) {
      // It may sleep for longer than the timers now allow.
      wake(*sleeper_);
      return park(self, deadline);
    }
    sleeper_ = &self;
    mutex_.unlock();
    host_->sleep(std::min(*until, deadline));
    lock();
    sleeper_ = nullptr;
    if (std::exchange(interrupted_, false)) host_->clear_interrupt();
  }

  void park(waiter& self, time_point deadline) noexcept {
    typename Host::event woken;
    self.parked = &woken;
    mutex_.unlock();
    woken.wait_until(deadline);
    lock();
    self.parked = nullptr;
  }

  /// A waiter that is neither parked nor the sleeper is awake already.
  void wake(waiter& which) noexcept {
    if (which.parked != nullptr) which.parked->set();
    if (&which == sleeper_ && !std::exchange(interrupted_, true)) host_->interrupt_sleeper();
  }

  void pass_on() noexcept {
    if (driver_ != nullptr) return;
    if (sleeper_ != nullptr) return wake(*sleeper_);
    if (!waiters_.empty()) return wake(*waiters_.front());
    const time_point due = host_->now() + allowed_delay();
    if (due < alarm_) set_alarm(due);
  }

  duration allowed_delay() const noexcept { return unfinished_ != 0 ? busy_delay : idle_delay; }

  /// Setting the alarm is a system call, so it is postponed only twice in each `busy_delay`.
  void take_from_standby(duration delay) noexcept {
    standby_drives_ = false;
    const time_point now = host_->now();
    if (now < next_postponement_) return;
    next_postponement_ = now + (busy_delay / 2);
    set_alarm(now + delay);
  }

  void set_alarm(time_point due) noexcept {
    alarm_ = due;
    host_->set_alarm(due);
  }

  Host* host_;
  typename Sync::mutex mutex_;
  // How many threads have ever found the mutex taken, and how many of those have got it since.
  typename Sync::template atomic<unsigned> queued_{0};
  typename Sync::template atomic<unsigned> admitted_{0};

  list<waiter, waiter> waiters_;  // The newest is first.
  waiter* driver_ = nullptr;
  waiter* sleeper_ = nullptr;
  bool interrupted_ = false;
  std::size_t unfinished_ = 0;

  bool standby_drives_ = true;
  bool stopped_ = false;
  time_point alarm_ = never;
  time_point next_postponement_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
