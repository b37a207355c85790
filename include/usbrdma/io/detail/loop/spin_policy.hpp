#pragma once

// Decides how long a loop spins for a peer before it sleeps.
//
// Ranks never arrive at a collective together, and waking from sleep takes longer than the
// collective does. So the loop spins for as long as recent waits for a peer have taken. A spin that
// fails costs CPU time which, on a crowded machine, the awaited rank may need. So each failure
// suspends spinning, for twice as long as the last did.

#include <algorithm>
#include <chrono>
#include <utility>

#include <usbrdma/core/detail/time.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A *wait* runs from the moment at which all tasks are suspended until one resumes.
class spin_policy {
 public:
  static constexpr duration longest_spin = std::chrono::milliseconds(4);

  /// An idle loop always spins for `base`, and for no longer unless it `adapts`.
  spin_policy(duration base, bool adapts) noexcept : base_(base), adapts_(adapts) {}

  duration base() const noexcept { return base_; }
  bool adapts() const noexcept { return adapts_; }

  /// Whether a wait that began at `start` is still worth spinning for.
  bool worth_spinning(time_point start, time_point now) noexcept {
    if (expected_ == duration::zero() || now < suspended_until_) return false;
    if (now - start < std::min(2 * expected_, longest_spin)) return is_spinning_ = true;
    fail(now);
    return false;
  }

  /// The thread did not run for a while, although it had not gone to sleep.
  void on_preemption(time_point now) noexcept { fail(now); }

  /// `by_peer` is false if a timer or another thread ended the wait.
  void on_wait_end(time_point start, time_point now, bool by_peer) noexcept {
    const duration length = now - start;
    if (!adapts_ || length <= base_) return;
    if (!by_peer || length > longest_spin) {
      fail(now);
      expected_ = expected_ > base_ ? expected_ - (expected_ / 4) : duration::zero();
      return;
    }
    if (std::exchange(is_spinning_, false)) suspension_ -= suspension_ / 16;
    expected_ = std::max(length, expected_ - (expected_ / 32));
  }

 private:
  void fail(time_point now) noexcept {
    using namespace std::chrono_literals;
    if (!std::exchange(is_spinning_, false)) return;
    suspended_until_ = now + suspension_;
    suspension_ = std::clamp<duration>(2 * suspension_, 1ms, 1s);
  }

  duration base_;
  bool adapts_;
  duration expected_{};       // The longest of the recent waits. It decays.
  bool is_spinning_ = false;  // Whether the current wait has spun for longer than `base_`.
  duration suspension_{};
  time_point suspended_until_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
