#pragma once

// Heartbeats, which tell the peer that this process is alive while its loop does not run, as during
// a long computation. A small thread sends them. It has connections of its own, because it could
// not write into a lane that the loop left in the middle of a packet.
//
// These connections also show that a process has died: its kernel closes them with a FIN, whereas a
// firewall resets them. But the kernel too resets a connection that has bytes unread. So one
// connection of each channel is a standby, which carries no heartbeat while another can.

#include <array>
#include <atomic>
#include <condition_variable>
#include <list>
#include <mutex>
#include <optional>
#include <thread>

#include <usbrdma/io/detail/net/tcp.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Sends the heartbeats. There is one for each loop that has channels.
class heartbeat_thread : immovable {
 public:
  enum class role : std::uint8_t { active, standby };

  /// What the connections of one channel share.
  struct channel_state {
    const std::atomic<time_point>* last_tick;  // When the loop last ran the channel's timer.
    duration period;
    duration peer_timeout;       // The longer of the two sides'.
    int active_connections = 0;  // Those with no error. Guarded by the thread's mutex.
  };

  /// A connection on which the thread sends while `last_tick` is over 1.5 heartbeat periods old.
  struct target : list_node<target> {
    bool is_active() const noexcept { return use == role::active && error_taken == 0; }

    int socket = -1;
    role use = role::active;
    channel_state* channel = nullptr;
    /// The errno that ended the thread's writing. A socket gives its error once, to whoever asks
    /// first.
    int error_taken = 0;
  };

  explicit heartbeat_thread(event_loop& /*loop*/)
      : thread_(thread_without_signals([this] { serve(); })) {}

  ~heartbeat_thread() {
    {
      const std::lock_guard lock(mutex_);
      ending_ = true;
    }
    changed_.notify_one();
    thread_.join();
  }

  void add(target& entry) {
    const std::lock_guard lock(mutex_);
    targets_.push_back(entry);
    if (entry.is_active()) ++entry.channel->active_connections;
    if (entry.channel->period < period_) changed_.notify_one();
  }

  void remove(target& entry) noexcept {
    const std::lock_guard lock(mutex_);
    targets_.erase(entry);
    if (entry.is_active()) --entry.channel->active_connections;
  }

 private:
  static void send_heartbeat(target& entry) noexcept {
    if (entry.use == role::standby && entry.channel->active_connections > 0) return;
    if (entry.error_taken != 0) return;
    // A full socket buffer is no error: it holds heartbeats that the peer has yet to read.
    if (::send(entry.socket, "", 1, MSG_NOSIGNAL | MSG_DONTWAIT) >= 0 || errno == EAGAIN) return;
    if (entry.is_active()) --entry.channel->active_connections;
    entry.error_taken = errno;
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (!ending_) {
      const time_point now = clock::now();
      period_ = std::chrono::hours(1);
      for (target& entry : targets_) {
        period_ = std::min(period_, entry.channel->period);
        const time_point last_tick = entry.channel->last_tick->load(std::memory_order_relaxed);
        if (now - last_tick >= entry.channel->period * 3 / 2) send_heartbeat(entry);
      }
      changed_.wait_for(lock, period_);
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  list<target, target> targets_;
  duration period_ = duration::max();
  bool ending_ = false;
  std::thread thread_;
};

class heartbeat_events {
 public:
  virtual void on_heartbeat() noexcept = 0;

  /// `orderly` proves that the peer's process has closed it. A reset might be the network's doing.
  virtual void on_heartbeat_connection_lost(bool orderly) noexcept = 0;

 protected:
  ~heartbeat_events() = default;
};

/// One heartbeat connection. The thread writes to it, and the loop reads it.
class heartbeat_connection final : heartbeat_thread::target, readiness_listener {
 public:
  heartbeat_connection(event_loop& loop, descriptor connected, heartbeat_thread::role given,
                       heartbeat_events& events, heartbeat_thread::channel_state& shared)
      : thread_(&loop.service<heartbeat_thread>()), events_(&events), owned_(std::move(connected)) {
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
    use = given;
    channel = &shared;
    thread_->add(*this);
    watch_.emplace(loop, socket, static_cast<readiness_listener&>(*this));
    watch_->arm(direction::in);
  }

  ~heartbeat_connection() {
    if (!is_alive()) return;
    // Unread bytes would turn the close into a reset.
    static_cast<void>(read_some());
    thread_->remove(*this);
  }

  bool is_alive() const noexcept { return static_cast<bool>(owned_); }
  bool is_standby() const noexcept { return use == heartbeat_thread::role::standby; }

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
    thread_->remove(*this);
    // After the thread has taken the error, a reset reads as an orderly end too. But the error is
    // EPIPE only if the orderly end came first, and the reset answered a later heartbeat.
    const bool orderly = result == 0 && (error_taken == 0 || error_taken == EPIPE);
    // The peer must not take our own close for the end of this process.
    watch_.reset();
    reset_socket(std::move(owned_));
    events_->on_heartbeat_connection_lost(orderly);
  }

  heartbeat_thread* thread_;
  heartbeat_events* events_;
  descriptor owned_;
  std::optional<watch> watch_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
