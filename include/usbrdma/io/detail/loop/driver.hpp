#pragma once

// The interface that decides which thread runs an event loop.

#include <usbrdma/core/detail/loop_lock.hpp>
#include <usbrdma/core/detail/time.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The caller holds the lock and is outside the loop, except where a function says otherwise.
class loop_driver : public loop_lock {
 public:
  /// Runs the loop, or lets another thread run it, until `done` or `deadline`. It may release the
  /// lock meanwhile.
  virtual void wait(const bool& done, time_point deadline) noexcept = 0;

  /// Makes one pass that does not block, and says whether there was any work.
  virtual bool poll() noexcept = 0;

  /// See `context::prepare_wait`. The caller holds no lock.
  virtual time_point prepare_foreign_wait() = 0;
  virtual void end_foreign_wait() noexcept {}

  /// A task that has a handle starts, or has set its `done`. Called inside the loop.
  virtual void on_task_start() noexcept {}
  virtual void on_task_end() noexcept {}

  /// The loop is about to be destroyed, and only the lock stays in use. The caller holds no lock.
  virtual void detach() noexcept = 0;

 protected:
  ~loop_driver() = default;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
