#pragma once

// Awaits a change of a word in memory, whose writer can make no system call.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>

#include <usbrdma/core/detail/signal.hpp>
#include <usbrdma/io/detail/loop/event_loop.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Keeps the loop spinning while the word has lately changed, and after that looks at it on a
/// timer.
class word_watch final : source, timer {
 public:
  /// Longer than the pause between two tokens.
  static constexpr duration spin_time = std::chrono::milliseconds(50);
  static constexpr duration idle_period = std::chrono::milliseconds(1);

  word_watch(event_loop& loop, std::uint64_t& word) : loop_(&loop), word_(word), seen_(load()) {
    loop.refresh_now();
    start_spinning();
  }

  ~word_watch() {
    loop_->deactivate(*this);
    loop_->timers().clear(*this);
  }

  std::uint64_t load() const noexcept { return word_.load(std::memory_order_acquire); }

  /// Notified after each change, and at each look while the word is idle.
  signal& changed() noexcept { return changed_; }

 private:
  void start_spinning() noexcept {
    spin_until_ = loop_->now() + spin_time;
    loop_->keep_awake(spin_until_);
    loop_->activate(*this);
  }

  bool look() noexcept {
    const std::uint64_t value = load();
    if (std::exchange(seen_, value) == value) return false;
    start_spinning();
    changed_.notify_all();
    return true;
  }

  bool is_recent() const noexcept { return loop_->now() < spin_until_; }

  bool poll() noexcept override {
    if (is_recent()) loop_->activate(*this);
    return look();
  }

  bool arm() noexcept override {
    if (look() || is_recent()) return false;
    loop_->timers().set(*this, loop_->now() + idle_period);
    return true;
  }

  void on_expiry() noexcept override {
    if (look()) return;
    changed_.notify_all();
    loop_->timers().set(*this, loop_->now() + idle_period);
  }

  event_loop* loop_;
  std::atomic_ref<std::uint64_t> word_;
  std::uint64_t seen_;
  time_point spin_until_;
  signal changed_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
