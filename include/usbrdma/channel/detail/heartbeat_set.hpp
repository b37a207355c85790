#pragma once

// A channel's heartbeat connections, and what their loss says about the peer's process.

#include <algorithm>
#include <memory>
#include <vector>

#include <usbrdma/channel/detail/engine_driver.hpp>
#include <usbrdma/channel/detail/heartbeat.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class heartbeat_set final : heartbeat_events, immovable {
 public:
  /// `changed` is notified when a connection is lost.
  heartbeat_set(engine_driver& driver, signal& changed, duration period, duration peer_timeout)
      : driver_(&driver), changed_(&changed), shared_{&driver.last_tick(), period, peer_timeout} {}

  /// The result tells the caller whether the connection is still open.
  std::weak_ptr<const heartbeat_connection> add(descriptor socket, heartbeat_thread::role use) {
    if (driver_->protocol().status() == engine::state::ended)
      throw error(errc::closed, "the channel has ended");
    std::erase_if(connections_, [](const auto& entry) { return !entry->is_alive(); });
    if (connections_.size() == max_connections)
      throw error(errc::limit_exceeded, "too many heartbeat connections");
    connections_.push_back(std::make_shared<heartbeat_connection>(
        driver_->loop(), std::move(socket), use, static_cast<heartbeat_events&>(*this), shared_));
    if (use == heartbeat_thread::role::active) had_active_ = true;
    return connections_.back();
  }

  void clear() noexcept { connections_.clear(); }

  bool has_active() const noexcept {
    return std::ranges::any_of(
        connections_, [](const auto& entry) { return entry->is_alive() && !entry->is_standby(); });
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

  void on_heartbeat() noexcept override {
    driver_->protocol().heard_heartbeat(driver_->loop().now());
  }

  void on_heartbeat_connection_lost(bool orderly) noexcept override {
    if (orderly) driver_->protocol().saw_peer_exit();
    check_for_exit();
    changed_->notify_all();
  }

  void assume_exit_if_cut_off() noexcept {
    if (!driver_->is_established() || driver_->protocol().sessions().any_open()) return;
    if (std::ranges::none_of(connections_, &heartbeat_connection::is_alive))
      driver_->protocol().saw_peer_exit();
  }

  engine_driver* driver_;
  signal* changed_;
  heartbeat_thread::channel_state shared_;
  std::vector<std::shared_ptr<heartbeat_connection>> connections_;
  bool had_active_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
