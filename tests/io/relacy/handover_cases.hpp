#pragma once

// The hand-over of a shared context's loop. A loop that nobody drives leaves a thread asleep for
// good, which Relacy reports as a deadlock; two threads in the loop at once are a data race.

#include "model.hpp"

namespace model {

using usbrdma::detail::never;
using usbrdma::detail::time_point;

/// A mutex and a condition variable: what the kernel gives to the real host.
class monitor {
 public:
  template <class Change>
  void update(Change change) {
    mutex_.lock(RL_INFO);
    change();
    changed_.notify_all(RL_INFO);
    mutex_.unlock(RL_INFO);
  }

  template <class Condition>
  void wait(Condition holds) {
    mutex_.lock(RL_INFO);
    while (!holds()) changed_.wait(mutex_, RL_INFO);
    mutex_.unlock(RL_INFO);
  }

 private:
  rl::mutex mutex_;
  rl::condition_variable changed_;
};

/// A loop with two tasks, each of which ends in the first pass after its message has been read, or
/// after it was cancelled. As in the real loop, a message wakes a sleeper only if the loop is
/// armed. No wait has a time limit, so none can hide a lost wake-up.
struct loop_model {
  struct idle_time {
    time_point since;
    time_point waiting_since;
  };

  class event {
   public:
    void set() {
      if (planted != flaw::no_unparking) state_.update([this] { is_set_ = true; });
    }

    void wait_until(time_point /*deadline*/) {
      state_.wait([this] { return is_set_; });
    }

   private:
    monitor state_;
    bool is_set_ = false;
  };

  struct task {
    bool started = false;
    bool can_end = false;
    bool done = false;
  };

  time_point now() {
    touch();
    return last_read;
  }

  void refresh_now() { last_read = clock; }
  void flush() { touch(); }

  bool poll() {
    touch();
    bool worked = false;
    for (std::size_t i = 0; i < tasks.size(); ++i) {
      task& each = tasks[i];
      if (std::exchange(unread[i], false)) each.can_end = worked = true;
      if (!each.started || !each.can_end || each.done) continue;
      kernel.update([&] { each.done = worked = true; });
      on_task_end(owner);
    }
    if (worked) armed = false;
    return worked;
  }

  std::optional<time_point> spin(idle_time& /*idle*/) {
    if (poll()) return std::nullopt;
    kernel.update([this] { armed = true; });
    return never;
  }

  void interrupt_sleeper() {
    if (planted != flaw::no_interrupt) kernel.update([this] { interrupted = true; });
  }

  void clear_interrupt() { interrupted = false; }

  void set_alarm(time_point due) {
    if (planted != flaw::no_alarm || due <= clock) kernel.update([&] { alarm = due; });
  }

  void sleep(time_point /*until*/) {
    kernel.wait([this] { return interrupted || has_event(); });
  }

  /// Time passes only here, so an alarm that is set may ring at any moment.
  void stand_by(std::optional<time_point> until) {
    kernel.wait([&] {
      if (until && has_event()) return true;
      if (alarm != never) clock = std::max(clock, alarm);
      return alarm != never;
    });
  }

  bool has_event() const { return armed && (unread[0] || unread[1]); }
  void touch() { in_use(RL_INFO) = 0; }

  rl::var<int> in_use;
  std::array<task, 2> tasks;
  time_point last_read;
  void (*on_task_end)(void*) = nullptr;
  void* owner = nullptr;

  monitor kernel;
  std::array<bool, 2> unread{};
  bool armed = false;
  bool interrupted = false;
  time_point alarm = never;
  time_point clock;
};

/// Thread 0 is the standby thread, thread 1 the peer, and the rest are the program's.
template <class Case, unsigned Callers>
struct handover_case : rl::test_suite<Case, 2 + Callers> {
  using handover = usbrdma::detail::handover<loop_model, sync>;

  void before() {
    loop.owner = &turns;
    loop.on_task_end = [](void* owner) { static_cast<handover*>(owner)->on_task_end(); };
  }

  void thread(unsigned self) {
    if (self == 0) return turns.run_standby();
    if (self == 1) {
      for (unsigned i = 0; i < Case::messages; ++i)
        loop.kernel.update([&] { loop.unread.at(i) = true; });
      return;
    }
    static_cast<Case*>(this)->call(self - 2);
    if (++finished == Callers) turns.stop();
  }

  void after() { RL_ASSERT(loop.tasks[0].done); }

  /// Starting makes a source active, which is the same as disarming it.
  void start(unsigned task) {
    const std::lock_guard lock(turns);
    loop.touch();
    loop.tasks.at(task).started = true;
    loop.armed = false;
    turns.on_task_start();
  }

  void wait(unsigned task) {
    const std::lock_guard lock(turns);
    if (!loop.tasks.at(task).done) turns.wait(loop.tasks.at(task).done, never);
    RL_ASSERT(loop.tasks.at(task).done);
  }

  void test() {
    const std::lock_guard lock(turns);
    turns.poll();
  }

  /// Stays away from the loop until somebody else has ended the task.
  void compute_until_done(unsigned task) {
    loop.kernel.wait([&] { return loop.tasks.at(task).done; });
  }

  loop_model loop;
  handover turns{loop};
  unsigned finished = 0;
};

struct two_waiters : handover_case<two_waiters, 2> {
  static constexpr unsigned messages = 2;

  void call(unsigned self) {
    start(self);
    wait(self);
  }
};

/// The second caller takes the loop from the standby thread, and leaves it again.
template <unsigned Callers>
struct computing_caller : handover_case<computing_caller<Callers>, Callers> {
  static constexpr unsigned messages = Callers;

  void call(unsigned self) {
    this->start(self);
    if (self == 1) return this->wait(self);
    this->test();
    this->compute_until_done(self);
  }
};

/// No message comes for task 1. Two threads wait for it, and a third cancels it.
struct cancelled_waiters : handover_case<cancelled_waiters, 3> {
  static constexpr unsigned messages = 1;

  void call(unsigned self) {
    if (self != 0) return wait(1);
    start(1);
    start(0);
    wait(0);
    const std::lock_guard lock(turns);
    loop.tasks[1].can_end = true;
  }
};

}  // namespace model
