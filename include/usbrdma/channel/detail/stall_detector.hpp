#pragma once

// Notices lanes on which small packets cross and data does not. Those packets are signs of life, so
// the peer timeout alone would end the wait late, or never.

#include <algorithm>
#include <cstdint>

#include <usbrdma/protocol/engine.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class stall_detector {
 public:
  explicit stall_detector(duration peer_timeout) : timeout_(peer_timeout) {}

  /// Fails the sessions that still hear the peer but cannot send, so that they are dialled again.
  /// If the new ones deliver nothing either, it ends the channel.
  void check(engine& protocol, time_point now) noexcept {
    // The first session to stall takes 30% of the peer timeout to fail, and is not counted.
    if (stalled_for_ >= timeout_ / 2) {
      return protocol.give_up(
          "its lanes connect, but deliver no data. Check the MTU of each port and switch on the "
          "way, and any firewall");
    }
    if (now - last_check_ < check_period) return;
    const time_point since = std::exchange(last_check_, now);
    for (const auto& each : protocol.sessions().all()) {
      if (each->is_open() && each->waits() && each->last_heard() >= since &&
          each->carrier().resends_in_vain()) {
        protocol.fail_session(each->id(), "packets arrive on it, but those sent on it are lost");
      }
    }
  }

  void on_session_up(time_point now) noexcept { up_since_ = std::min(up_since_, now); }

  /// Only a session's coming up shows that the peer's loop ran, and could have acknowledged data.
  /// So at most one failure counts after each, and one alone is never enough.
  void on_session_down(const lane_session& which, const session_set& all, time_point now) noexcept {
    delivered_by_ended_ += delivered_by(which);
    std::uint64_t delivered = delivered_by_ended_;
    for (const auto& each : all.all()) delivered += each->is_open() ? delivered_by(*each) : 0;
    if (std::exchange(delivered_, delivered) != delivered) {
      stalled_for_ = {};
      up_since_ = never;
      last_counted_ = never;
    } else if (up_since_ != never && (which.fragment_count() > 0 || unacknowledged(which) > 0)) {
      stalled_for_ += std::min(now - std::min(up_since_, last_counted_), timeout_ * 3 / 10);
      up_since_ = never;
      last_counted_ = all.any_open() ? now : never;
    }
  }

 private:
  static constexpr duration check_period = std::chrono::milliseconds(100);

  /// The bytes that `bytes_sent` counted when they were queued, and that may not have arrived.
  static std::uint64_t unacknowledged(const lane_session& which) noexcept {
    const fifo<packet>& sent = which.window().packets();
    std::uint64_t size = 0;
    for (std::uint64_t number = sent.first(); number != sent.next(); ++number) {
      if (sent[number].part == nullptr) size += sent[number].payload.size();
    }
    return size;
  }

  static std::uint64_t delivered_by(const lane_session& which) noexcept {
    const lane_metrics& metrics = which.metrics();
    return metrics.bytes_sent - std::min(metrics.bytes_sent, unacknowledged(which)) +
           metrics.inbound.delivered();
  }

  duration timeout_;
  time_point last_check_;
  duration stalled_for_{};
  time_point up_since_ = never;
  time_point last_counted_ = never;  // If a session stayed open then.
  std::uint64_t delivered_ = 0;
  std::uint64_t delivered_by_ended_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
