#pragma once

// A channel's heartbeat connections and liveness queries, and what they say about the peer's
// process.

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include <usbrdma/channel/detail/engine_driver.hpp>
#include <usbrdma/channel/detail/heartbeat/connection.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class heartbeat_set final : heartbeat_events, timer {
 public:
  /// `changed` is notified when a connection is lost.
  heartbeat_set(engine_driver& driver, signal& changed, const liveness_key& key, duration period,
                duration peer_timeout)
      : driver_(&driver),
        changed_(&changed),
        key_(key),
        activity_(driver.last_tick(), period),
        sender_(driver.loop(), activity_, key),
        shared_{&driver.loop(), &sender_, this, period, peer_timeout} {}

  ~heartbeat_set() { end(); }

  const loop_activity& activity() const noexcept { return activity_; }
  const liveness_key& key() const noexcept { return key_; }

  /// The result tells the caller whether the connection is still open.
  std::weak_ptr<const heartbeat_connection> add(descriptor socket, heartbeat_role role,
                                                tcp_path path) {
    if (activity_.has_ended()) throw error(errc::closed, "the channel has ended");
    std::erase_if(connections_, [](const auto& entry) { return !entry->is_alive(); });
    if (connections_.size() == max_connections)
      throw error(errc::limit_exceeded, "too many heartbeat connections");
    connections_.push_back(
        std::make_shared<heartbeat_connection>(shared_, std::move(socket), role, path));
    if (role == heartbeat_role::active) had_active_ = true;
    stop_exit_check();
    return connections_.back();
  }

  /// For the connecting side: `to` has led to the peer, and so may get liveness queries.
  void add_address(const std::string& interface, const socket_address& from,
                   const socket_address& to) {
    if (protocol().has(feature::liveness_queries)) sender_.add_address(interface, from, to);
  }

  /// Call it when the channel ends.
  void end() noexcept {
    activity_.end();
    stop_exit_check();
    sender_.stop();
    connections_.clear();
  }

  bool has_active() const noexcept {
    return std::ranges::any_of(
        connections_, [](const auto& entry) { return entry->is_alive() && !entry->is_standby(); });
  }

  /// The running loop's answer to a liveness query. Nothing, if that is not the peer's.
  std::optional<liveness_message> answer(const liveness_message& query) noexcept {
    if (activity_.has_ended() || !key_.verify(query)) return std::nullopt;
    return key_.sign(liveness_message::kind::answer, false, ++last_serial_, query);
  }

  void on_confirmation(const liveness_message& given, const liveness_message& answer) noexcept {
    if (!key_.verify(given, answer)) return;
    if (given.is_away) protocol().heard_heartbeat(now());
    stop_exit_check();
  }

  /// Has queries sent while nothing else is heard of the peer, and takes their answers.
  void on_tick() noexcept {
    if (is_asking_) protocol().heard_heartbeat(sender_.answered().away);
    const time_point last_heard = std::max(protocol().last_packet(), last_heartbeat_);
    ask(pending() || now() - last_heard >= silent_periods * activity_.period());
  }

  /// The peer's process has answered a new connection, and does not know this channel.
  void on_unknown_to_peer() noexcept { assume_exit_if_cut_off(); }

  /// A reset of every connection may be a firewall's doing, so the lanes get the peer timeout to
  /// rejoin. The exception is a peer of an older release over the loopback, which opens only the
  /// standby heartbeat connection. That one then carries heartbeats, so the peer's death may reset
  /// it. Such a peer never redials, so the reset is taken as its exit.
  void check_for_exit() noexcept {
    if (!had_active_) assume_exit_if_cut_off();
  }

 private:
  static constexpr std::size_t max_connections = 256;
  /// A peer that lives and can be reached is heard within so many heartbeat periods.
  static constexpr int silent_periods = 3;
  /// The time that a peer has to reconnect when forwarders have closed all heartbeat connections.
  static constexpr duration reconnect_time = std::chrono::seconds(1);
  static constexpr duration exit_check_step = reconnect_time / 10;

  engine& protocol() const noexcept { return driver_->protocol(); }
  time_point now() const noexcept { return driver_->loop().now(); }

  bool has_none() const noexcept {
    return std::ranges::none_of(connections_, &heartbeat_connection::is_alive);
  }

  void ask(bool wanted) noexcept {
    is_asking_ = wanted;
    sender_.want_answers(wanted);
  }

  void on_heartbeat() noexcept override {
    last_heartbeat_ = now();
    protocol().heard_heartbeat(last_heartbeat_);
  }

  void on_heartbeat_connection_lost(bool orderly, tcp_path path) noexcept override {
    if (orderly && path == tcp_path::direct) protocol().saw_peer_exit();
    if (orderly && path == tcp_path::indirect) last_indirect_close_ = now();
    if (has_none() && now() - last_indirect_close_ < reconnect_time) start_exit_check();
    check_for_exit();
    changed_->notify_all();
  }

  void assume_exit_if_cut_off() noexcept {
    if (driver_->is_established() && !protocol().sessions().any_open() && has_none())
      protocol().saw_peer_exit();
  }

  // A forwarder closes its connections both when the peer exits and when it ends itself. So this
  // counts as an exit only if it has taken the last connection, and no sign of life follows.
  void start_exit_check() noexcept {
    exit_check_began_ = now();
    exit_check_time_ = {};
    ask(true);
    driver_->loop().timers().set(*this, now() + exit_check_step);
  }

  void stop_exit_check() noexcept { driver_->loop().timers().clear(*this); }

  void on_expiry() noexcept override {
    // Counting steps leaves out the time for which this loop was away.
    exit_check_time_ += exit_check_step;
    // The last packets of a peer that has exited may have been in flight at first.
    if (sender_.answered().any > exit_check_began_ ||
        protocol().last_packet() > exit_check_began_ + reconnect_time)
      return;
    // A peer that has just begun to compute is silent until its heartbeat thread has noticed that.
    if (exit_check_time_ >= reconnect_time + (silent_periods * activity_.period()))
      return protocol().saw_peer_exit();
    driver_->loop().timers().set(*this, now() + exit_check_step);
  }

  engine_driver* driver_;
  signal* changed_;
  liveness_key key_;
  std::uint64_t last_serial_ = 0;
  loop_activity activity_;
  heartbeat_sender sender_;
  heartbeat_connection::channel_parts shared_;
  std::vector<std::shared_ptr<heartbeat_connection>> connections_;
  bool had_active_ = false;
  bool is_asking_ = false;
  time_point last_heartbeat_;
  time_point last_indirect_close_ = now() - reconnect_time;
  time_point exit_check_began_;
  duration exit_check_time_{};
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
