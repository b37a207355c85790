#pragma once

// The peer timeout: when to redial every lane, and when to declare the peer lost.

#include <algorithm>
#include <chrono>

#include <usbrdma/core/detail/time.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Decides when a peer is lost. Two things show that it is alive: packets from its engine, and
/// bytes from its heartbeat thread, which sends only while the engine's thread is busy elsewhere.
class liveness {
 public:
  enum class verdict : std::uint8_t {
    alive,
    suspect,   // Every lane is silent. Fresh connections may get through where old ones back off.
    redial,    // Time is running out. A lane that seems sound may end at a forwarder that hangs.
    silent,    // Nothing has been heard for the whole timeout.
    laneless,  // It answers, but for the whole timeout no lane could carry data.
    gone,      // It has closed its sockets.
  };

  /// `heartbeat` suits the shorter of the two sides' timeouts.
  liveness(duration timeout, duration heartbeat, time_point now)
      : timeout_(timeout),
        heartbeat_(heartbeat),
        last_sign_(now),
        last_lane_(now),
        laneless_since_(now),
        last_packet_(now),
        last_heartbeat_(now),
        last_check_(now) {}

  duration timeout() const noexcept { return timeout_; }
  duration heartbeat() const noexcept { return heartbeat_; }

  void heard(time_point when) noexcept {
    last_sign_ = std::max(last_sign_, when);
    last_packet_ = std::max(last_packet_, when);
  }

  void heard_heartbeat(time_point when) noexcept {
    last_sign_ = std::max(last_sign_, when);
    last_lane_ = std::max(last_lane_, when);
    const time_point absent_since = std::max({last_packet_, last_heartbeat_, laneless_since_});
    laneless_since_ += std::max(when - absent_since, duration::zero());
    last_heartbeat_ = std::max(last_heartbeat_, when);
  }

  /// Others knew the peer to be alive at `when`, and a path through them leads to it.
  void vouch(time_point when) noexcept { last_vouched_ = std::max(last_vouched_, when); }

  /// For how long nothing had come from the peer itself, at the last check.
  duration silence() const noexcept { return last_check_ - last_sign_; }

  time_point last_packet() const noexcept { return last_packet_; }

  /// For how long the peer's loop had not run when its last heartbeat came. Zero if a packet has
  /// come since.
  duration absence() const noexcept {
    return std::max(last_heartbeat_ - last_packet_, duration::zero());
  }

  /// The peer has exited. Its last packets may still be in flight, so `gone` comes a little later.
  void saw_exit(time_point now) noexcept { gone_at_ = std::min(gone_at_, now + exit_grace); }
  bool has_exited() const noexcept { return gone_at_ != never; }
  time_point exit_seen() const noexcept { return has_exited() ? gone_at_ - exit_grace : never; }

  verdict check(time_point now, bool has_data_lane) noexcept {
    // While this side's loop did not run it sent no pings, so that time does not count as the
    // peer's silence.
    const duration away = now - std::exchange(last_check_, now) - (2 * heartbeat_);
    if (away > duration::zero()) {
      last_sign_ = std::min(now, last_sign_ + away);
      last_lane_ = std::min(now, last_lane_ + away);
      laneless_since_ = std::min(now, laneless_since_ + away);
      last_vouched_ = std::min(now, last_vouched_ + away);
    }
    if (has_data_lane) last_lane_ = laneless_since_ = now;
    if (now >= gone_at_) return verdict::gone;
    if (now - std::max(last_sign_, last_vouched_) >= timeout_) return verdict::silent;
    if (now - std::max(last_lane_, last_vouched_) >= timeout_) return verdict::laneless;
    if (now - std::max(laneless_since_, last_vouched_) >= 2 * timeout_) return verdict::laneless;
    const time_point last_chance = last_sign_ + (timeout_ * 9 / 10);
    const bool is_last = now >= last_chance && last_redial_ < last_chance;
    const bool is_due = now - std::max(last_sign_, last_redial_) >=
                        std::min(timeout_ * 3 / 10, longest_redial_pause);
    if (!is_last && !is_due) return verdict::alive;
    last_redial_ = now;
    return is_last ? verdict::redial : verdict::suspect;
  }

 private:
  static constexpr duration exit_grace = std::chrono::milliseconds(100);
  static constexpr duration longest_redial_pause = std::chrono::seconds(3);

  duration timeout_;
  duration heartbeat_;
  time_point last_sign_;
  time_point last_lane_;
  // The same, but an absence of the peer's only postpones it, where it restarts `last_lane_`. Else
  // a peer that computes now and then would never be lost.
  time_point laneless_since_;
  time_point last_packet_;
  time_point last_heartbeat_;
  time_point last_check_;
  time_point last_redial_;
  time_point last_vouched_;
  time_point gone_at_ = never;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
