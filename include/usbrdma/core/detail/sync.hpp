#pragma once

// The primitives by which threads wait for each other.

#include <sched.h>

#include <atomic>
#include <mutex>

#include <usbrdma/version.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The primitives that the queues and the hand-over of a loop are made of. The model checker puts
/// its own in their place.
struct native_sync {
  template <class T>
  using atomic = std::atomic<T>;
  using mutex = std::mutex;

  /// How many calls of `back_off` are worth making before a thread sleeps on a mutex.
  static constexpr unsigned rounds_before_blocking = 8;

  /// Spins or yields so that another thread can make progress. `round` counts the calls made for
  /// one operation.
  static void back_off(unsigned round) noexcept {
    if (round > 4) {
      ::sched_yield();
      return;
    }
    for (unsigned spins = 16U << round; spins != 0; --spins) {
#if defined(__x86_64__) || defined(__i386__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    }
  }
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
