#pragma once

// A connection for heartbeats. The heartbeat thread needs its own, because it could not write into
// a lane that the loop left in the middle of a packet.
//
// These connections also show that a process has died: its kernel closes them with a FIN, whereas a
// firewall resets them. But the kernel too resets a connection that has bytes unread. So one
// connection of each channel is a standby, which carries no heartbeat while another can.

#include <array>
#include <optional>

#include <usbrdma/channel/detail/heartbeat/sender.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class heartbeat_events {
 public:
  virtual void on_heartbeat() noexcept = 0;

  /// `orderly` says that the far end has closed it. A reset might be the network's doing.
  virtual void on_heartbeat_connection_lost(bool orderly, tcp_path path) noexcept = 0;

 protected:
  ~heartbeat_events() = default;
};

/// One heartbeat connection. The thread writes to it, and the loop reads it.
class heartbeat_connection final : heartbeat_sender::target, readiness_listener {
 public:
  /// What the connections of one channel share.
  struct channel_parts {
    event_loop* loop;
    heartbeat_sender* sender;
    heartbeat_events* events;
    duration period;
    duration peer_timeout;  // The longer of the two sides'.
  };

  heartbeat_connection(const channel_parts& shared, descriptor connected, heartbeat_role given,
                       tcp_path path)
      : sender_(shared.sender), events_(shared.events), owned_(std::move(connected)), path_(path) {
    // On a dead cable TCP's retransmissions back off ever further, so let the connection time out
    // and be redialled. The limit exceeds the peer timeout, because a peer whose loop is busy
    // cannot dial or answer.
    const auto probing = std::chrono::ceil<std::chrono::seconds>(4 * shared.period);
    const auto limit = std::chrono::ceil<std::chrono::milliseconds>(shared.peer_timeout + probing);
    set_option(owned_.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(limit.count()));
    // Keepalive lets an end that sends no heartbeats notice the dead cable too.
    const auto seconds = static_cast<int>(probing.count());
    set_option(owned_.get(), IPPROTO_TCP, TCP_KEEPIDLE, seconds);
    set_option(owned_.get(), IPPROTO_TCP, TCP_KEEPINTVL, seconds);
    set_option(owned_.get(), SOL_SOCKET, SO_KEEPALIVE, 1);
    set_abortive(owned_.get(), false);
    socket = owned_.get();
    role = given;
    sender_->add(*this);
    watch_.emplace(*shared.loop, socket, static_cast<readiness_listener&>(*this));
    watch_->arm(direction::in);
  }

  ~heartbeat_connection() {
    if (!is_alive()) return;
    // Unread bytes would turn the close into a reset.
    static_cast<void>(read_some());
    sender_->remove(*this);
  }

  bool is_alive() const noexcept { return static_cast<bool>(owned_); }
  bool is_standby() const noexcept { return role == heartbeat_role::standby; }

 private:
  ssize_t read_some() noexcept {
    std::array<char, 4096> ignored;  // NOLINT(*-member-init)
    return ::recv(socket, ignored.data(), ignored.size(), 0);
  }

  void on_ready(direction /*way*/) noexcept override {
    const ssize_t result = read_some();
    if (result > 0 || (result < 0 && (errno == EAGAIN || errno == EINTR))) {
      watch_->arm(direction::in);
      if (result > 0) events_->on_heartbeat();
      return;
    }
    sender_->remove(*this);
    // After the thread has taken the error, a reset reads as an orderly end too. But the error is
    // EPIPE only if the orderly end came first, and the reset answered a later heartbeat.
    const bool orderly = result == 0 && (error_taken == 0 || error_taken == EPIPE);
    // The peer must not take our own close for the end of this process.
    watch_.reset();
    reset_socket(std::move(owned_));
    events_->on_heartbeat_connection_lost(orderly, path_);
  }

  heartbeat_sender* sender_;
  heartbeat_events* events_;
  descriptor owned_;
  tcp_path path_;
  std::optional<watch> watch_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
