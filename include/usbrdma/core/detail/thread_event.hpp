#pragma once

// Lets one thread sleep until another wakes it.

#include <condition_variable>
#include <mutex>

#include <usbrdma/core/detail/time.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A flag that is set once. Its waiter may destroy it as soon as it has seen that.
class thread_event {
 public:
  void set() noexcept {
    // Notify under the lock: once it is released, the woken thread may destroy this object.
    const std::lock_guard lock(mutex_);
    is_set_ = true;
    changed_.notify_one();
  }

  /// False if `deadline` came first.
  bool wait_until(time_point deadline) {
    std::unique_lock lock(mutex_);
    return changed_.wait_until(lock, deadline, [this] { return is_set_; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_set_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
