#pragma once

// The lock that a call from outside a task takes before it touches an event loop.

#include <memory>
#include <utility>

#include <usbrdma/core/detail/assert.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Operations need no lock, since tasks run inside the loop. Plain functions and destructors do. It
/// is held by `shared_ptr` and outlives its loop, as grants and regions may.
class loop_lock : immovable {
 public:
  /// False if there is nothing to release, because this thread holds the lock already.
  virtual bool acquire() noexcept = 0;

  /// Also makes sure that the loop will see what was changed.
  virtual void release() noexcept = 0;

 protected:
  ~loop_lock() = default;
};

using shared_loop_lock = std::shared_ptr<loop_lock>;

/// Holds a `loop_lock`, unless that is null. The lock must outlive the guard.
class loop_guard : immovable {
 public:
  explicit loop_guard(const shared_loop_lock& lock) noexcept
      : held_(lock != nullptr && lock->acquire() ? lock.get() : nullptr) {}

  ~loop_guard() {
    if (held_ != nullptr) held_->release();
  }

 private:
  loop_lock* held_;
};

/// `make_shared` for an object whose destructor touches a loop, and whose last owner may be on any
/// thread.
template <class T, class... Arguments>
std::shared_ptr<T> make_guarded(shared_loop_lock lock, Arguments&&... arguments) {
  return {new T(std::forward<Arguments>(arguments)...), [lock = std::move(lock)](T* object) {
            const loop_guard guard(lock);
            delete object;
          }};
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
