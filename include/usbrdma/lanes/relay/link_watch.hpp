#pragma once

// Judges one of a rank's own links by the direct sessions of its channel.

#include <algorithm>
#include <chrono>

#include <usbrdma/lanes/relay/link_map.hpp>
#include <usbrdma/protocol/engine.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::relay {

/// A link that is reported as up has been heard within this time. A peer that lives is heard in
/// three sixteenths of the timeout.
inline duration longest_silence(const engine& channel) noexcept {
  return channel.peer_timeout() / 4;
}

inline bool carries_directly(const lane_session& which) noexcept {
  return (which.id() & relayed_session) == 0 && which.takes_data();
}

inline bool has_direct_lane(const engine& channel) noexcept {
  return std::ranges::any_of(channel.sessions().all(),
                             [](const auto& each) { return carries_directly(*each); });
}

inline link_state state_of(const engine& channel) noexcept {
  if (channel.status() == engine::state::ended) {
    if (!channel.peer_has_left()) return link_state::lost;
    return channel.failure() == errc::closed ? link_state::closed : link_state::exited;
  }
  if (channel.peer_silence() >= longest_silence(channel)) return link_state::down;
  if (has_direct_lane(channel)) return link_state::up;
  return channel.peer_absence() > duration::zero() ? link_state::away : link_state::down;
}

/// Suspects a link whose lanes all wait for an answer, with bytes that the far machine has not
/// taken. That is no failure yet: the engine fails them if the peer answers through a relay.
class link_watch {
 public:
  bool is_suspect() const noexcept { return is_suspect_; }

  void check(const engine& channel, time_point now) noexcept {
    bool is_silent = true;
    for (const auto& each : channel.sessions().all()) {
      if (carries_directly(*each)) is_silent &= each->waits() && each->last_heard() < silent_since_;
    }
    silent_since_ = is_silent ? std::min(silent_since_, now) : never;
    is_suspect_ &= is_silent;
    if (is_suspect_ || !is_silent || now - silent_since_ < patience) return;
    is_suspect_ = std::ranges::any_of(channel.sessions().all(), [](const auto& each) {
      return carries_directly(*each) && each->carrier().holds_undelivered();
    });
  }

 private:
  /// Longer than TCP delays an acknowledgement.
  static constexpr duration patience = std::chrono::milliseconds(50);

  time_point silent_since_ = never;
  bool is_suspect_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::relay
