#pragma once

// The calls from the lane sessions to the rest of the engine.

#include <usbrdma/protocol/reliability/send_window.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class lane_session;

/// What the sessions tell the engine. Each call that brings input may throw `violation`.
class session_events {
 public:
  /// Where the payload belongs from byte `done` on, as far as that is contiguous, or nothing to
  /// drop it. It is asked anew for each part that arrives, so nobody holds a pointer into a buffer
  /// that a cancellation gives back.
  virtual bytes destination(lane_session& from, const packet_header& header, std::size_t done) = 0;

  /// Offers a complete segment that is still in the lane's buffer. True if the engine has consumed
  /// it there, and false if it must be copied to its `destination`.
  virtual bool on_whole_segment(lane_session& from, const packet_header& header,
                                const_bytes payload) = 0;

  /// A packet has arrived. `kept` is false if any of its payload was dropped.
  virtual void on_packet(lane_session& from, const packet_header& header, bool kept) = 0;

  virtual void on_written(const packet& sent) = 0;
  virtual void on_acknowledged(lane_session& over, const packet& sent) = 0;
  virtual void on_direct_complete(lane_session& over, fragment& part) = 0;
  virtual void on_violation(const char* field) noexcept = 0;
  virtual void on_failure(lane_session& which, const lane_failure& why) noexcept = 0;
  virtual bool serves_writes() const noexcept = 0;

  /// The first packet from the peer's engine has arrived on `which`.
  virtual void on_session_up(lane_session& which) = 0;
  virtual void on_session_down(lane_session& which, const lane_failure& why) noexcept = 0;

  /// Both ends are fenced, and the peer received `count` of the session's packets. The rest can be
  /// replayed on other sessions.
  virtual void on_session_settled(lane_session& which, std::uint64_t count) = 0;

  /// Something happened that the next pump must look at.
  virtual void wake() noexcept = 0;

  /// The same, after a segment that calls for no acknowledgement and brings none that was awaited.
  virtual void wake_lazily() noexcept = 0;

 protected:
  ~session_events() = default;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
