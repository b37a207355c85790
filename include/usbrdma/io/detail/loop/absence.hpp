#pragma once

// Notices when a loop has been away: in the user's code, or waiting for a CPU.

#include <algorithm>
#include <chrono>
#include <utility>

#include <usbrdma/core/detail/time.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Measures for how long nobody has looked at a loop's input. The loop's own work and its sleep are
/// no absence, however long they take. While passes are quick it needs no extra look at the clock.
class absence_meter {
 public:
  /// Zero, unless the loop was away for long enough to leave a lane without work.
  duration length(time_point now) const noexcept {
    return now - present_until_ >= shortest ? now - present_until_ : duration::zero();
  }

  /// Begins a pass, and says whether the one before was quick.
  bool begin_pass(time_point now) noexcept { return now - std::exchange(pass_began_, now) < quick; }

  /// With `never`, the loop is at work and will not read the clock when it is done.
  void present_until(time_point time) noexcept { present_until_ = time; }

  /// Waking later than `until` is an absence. One that has not been caught up with yet stands.
  void sleep(time_point now, time_point until) noexcept {
    if (length(now) == duration::zero()) present_until_ = std::max(now, until);
  }

  /// The loop returns to a caller that may do anything. `now` may be out of date.
  void leave(time_point now) noexcept {
    if (present_until_ > now) present_until_ = clock::now();
  }

  /// Whether to read the clock before running tasks, to tell their time from that of the I/O.
  bool times_tasks() const noexcept { return times_tasks_; }

  void on_tasks(time_point began, time_point ended) noexcept {
    times_tasks_ = ended - pass_began_ >= quick;
    present_until_ = ended - began >= shortest ? began : never;
  }

 private:
  static constexpr duration shortest = std::chrono::milliseconds(2);
  static constexpr duration quick = std::chrono::microseconds(250);

  time_point present_until_ = never;
  time_point pass_began_;
  bool times_tasks_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
