#pragma once

// The callbacks from an engine to the code that drives it.

#include <usbrdma/protocol/reliability/lane_session.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Implemented by whatever drives an engine. A callback must not call back into the engine, except
/// for its const members and `carry`.
class engine_host {
 public:
  /// Asks for `engine::pump` to be called before user code runs again.
  virtual void wake() noexcept = 0;
  /// Asks for a pump that has nothing to send, so user code that is ready may run first.
  virtual void wake_lazily() noexcept { wake(); }
  virtual void on_session_up(const lane_session& which) noexcept = 0;
  virtual void on_session_down(const lane_session& which, const lane_failure& why) noexcept = 0;
  virtual void on_note(const_bytes note) noexcept = 0;
  virtual void on_end() noexcept = 0;

 protected:
  ~engine_host() = default;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
