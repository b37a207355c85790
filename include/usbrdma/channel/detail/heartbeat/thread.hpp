#pragma once

// The small thread that shows peers that this process is alive while its loop does not run, as
// during a long computation.

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include <usbrdma/io/detail/net/tcp.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// There is one for each loop that has channels.
class heartbeat_thread : immovable {
 public:
  /// Periodic work for the thread. What it shares with the loop is guarded by `lock`.
  class job : public list_node<job> {
   public:
    /// Returns the time until it should run again, though it may run sooner. It must not block.
    virtual duration run(time_point now) noexcept = 0;

   protected:
    ~job() = default;
  };

  explicit heartbeat_thread(event_loop& /*loop*/)
      : thread_(thread_without_signals([this] { serve(); })) {}

  ~heartbeat_thread() {
    {
      const std::lock_guard lock(mutex_);
      ending_ = true;
    }
    changed_.notify_one();
    thread_.join();
  }

  /// No job runs while the result lives.
  [[nodiscard]] std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }

  void add(job& work) {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(work);
  }

  void remove(job& work) noexcept {
    const std::lock_guard lock(mutex_);
    if (work.linked()) jobs_.erase(work);
  }

  /// Makes the jobs run within `time`.
  void run_within(duration time) noexcept {
    const std::lock_guard lock(mutex_);
    if (time < pause_) changed_.notify_one();
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    while (!ending_) {
      const time_point now = clock::now();
      pause_ = std::chrono::hours(1);
      for (job& work : jobs_) pause_ = std::min(pause_, work.run(now));
      changed_.wait_for(lock, pause_);
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  list<job, job> jobs_;
  duration pause_ = duration::max();
  bool ending_ = false;
  std::thread thread_;
};

/// Tells the heartbeat thread whether the loop attends to a channel.
class loop_activity {
 public:
  /// `last_tick` is when the loop last ran the channel's timer, which it does in each `period`.
  loop_activity(const std::atomic<time_point>& last_tick, duration period) noexcept
      : last_tick_(&last_tick), period_(period) {}

  duration period() const noexcept { return period_; }

  /// How often the thread looks at its sockets while it expects something of them.
  duration poll_period() const noexcept {
    return std::max<duration>(period_ / 8, std::chrono::milliseconds(2));
  }

  bool is_away(time_point now) const noexcept {
    return now - last_tick_->load(std::memory_order_relaxed) >= period_ * 3 / 2;
  }

  bool has_ended() const noexcept { return has_ended_; }
  void end() noexcept { has_ended_ = true; }

 private:
  const std::atomic<time_point>* last_tick_;
  duration period_;
  std::atomic<bool> has_ended_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
