#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <mutex>
#include <optional>
#include <thread>

#include <usbrdma/io/tcp.hpp>

// A process that computes for a minute without entering its loop is not lost. So while the loop is
// away, a small thread says so for it. It has connections of its own, because it could not write
// into a lane that the loop left in the middle of a packet.
namespace usbrdma::detail {

/// The thread, one for each loop that has channels.
class keeper : immovable {
 public:
  /// A connection to speak on, when `attended` has grown older than one and a half heartbeats.
  struct duty : list_node<duty> {
    int socket = -1;
    duration heartbeat{};
    const std::atomic<time_point>* attended = nullptr;
  };

  explicit keeper(event_loop& /*loop*/) : thread_(quiet_thread([this] { serve(); })) {}

  ~keeper() {
    {
      const std::lock_guard lock(mutex_);
      ending_ = true;
    }
    changed_.notify_one();
    thread_.join();
  }

  void add(duty& line) {
    const std::lock_guard lock(mutex_);
    duties_.push_back(line);
    if (line.heartbeat < period_) changed_.notify_one();
  }

  void remove(duty& line) noexcept {
    const std::lock_guard lock(mutex_);
    duties_.erase(line);
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    while (!ending_) {
      const time_point now = clock::now();
      period_ = std::chrono::hours(1);
      for (const duty& line : duties_) {
        period_ = std::min(period_, line.heartbeat);
        if (now - line.attended->load(std::memory_order_relaxed) < line.heartbeat * 3 / 2) continue;
        // The loop learns of a failure by reading, and a full socket has said enough.
        static_cast<void>(::send(line.socket, "", 1, MSG_NOSIGNAL | MSG_DONTWAIT));
      }
      changed_.wait_for(lock, period_);
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  list<duty, duty> duties_;
  duration period_ = duration::max();
  bool ending_ = false;
  std::thread thread_;
};

class keeper_events {
 public:
  virtual void on_keeper_heard() noexcept = 0;

  /// `orderly` proves that the peer's process has closed it. A reset might be the network's doing.
  virtual void on_keeper_lost(bool orderly) noexcept = 0;

 protected:
  ~keeper_events() = default;
};

/// One keeper connection. The thread writes to it, and the loop reads it.
class keeper_line final : keeper::duty, readiness_listener {
 public:
  keeper_line(event_loop& loop, descriptor connected, keeper_events& events, duration period,
              duration peer_timeout, const std::atomic<time_point>& last_tick)
      : thread_(&loop.service<keeper>()), events_(&events), owned_(std::move(connected)) {
    // TCP backs off for ever longer on a dead cable. Better to give up, and be dialled anew. But
    // not within the peer timeout, where the end of every keeper would pass for the end of the
    // peer.
    const auto probing = std::chrono::ceil<std::chrono::seconds>(4 * period);
    const auto limit = std::chrono::ceil<std::chrono::milliseconds>(peer_timeout + probing);
    set_option(owned_.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(limit.count()));
    // An end that has nothing to say must learn of that too.
    const auto seconds = static_cast<int>(probing.count());
    set_option(owned_.get(), IPPROTO_TCP, TCP_KEEPIDLE, seconds);
    set_option(owned_.get(), IPPROTO_TCP, TCP_KEEPINTVL, seconds);
    set_option(owned_.get(), SOL_SOCKET, SO_KEEPALIVE, 1);
    set_abortive(owned_.get(), false);
    socket = owned_.get();
    heartbeat = period;
    attended = &last_tick;
    thread_->add(*this);
    watch_.emplace(loop, socket, static_cast<readiness_listener&>(*this));
    watch_->arm(direction::in);
  }

  ~keeper_line() {
    if (!is_alive()) return;
    // Unread bytes would turn the close into a reset.
    static_cast<void>(read_some());
    close();
  }

  bool is_alive() const noexcept { return static_cast<bool>(owned_); }

 private:
  ssize_t read_some() noexcept {
    std::array<char, 4096> ignored;  // NOLINT(*-member-init)
    return ::recv(socket, ignored.data(), ignored.size(), 0);
  }

  void close() noexcept {
    thread_->remove(*this);
    watch_.reset();
    owned_ = {};
  }

  void on_ready(direction /*way*/) noexcept override {
    const ssize_t result = read_some();
    if (result > 0 || (result < 0 && (errno == EAGAIN || errno == EINTR))) {
      watch_->arm(direction::in);
      if (result > 0) events_->on_keeper_heard();
      return;
    }
    // The thread's own write may have taken the error, which leaves what looks like an orderly end.
    tcp_info info{};
    socklen_t size = sizeof info;
    const bool orderly = result == 0 &&
                         ::getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
                         info.tcpi_state == TCP_CLOSE_WAIT;
    // The peer must not take our own close for the end of this process.
    thread_->remove(*this);
    watch_.reset();
    reset_socket(std::move(owned_));
    events_->on_keeper_lost(orderly);
  }

  keeper* thread_;
  keeper_events* events_;
  descriptor owned_;
  std::optional<watch> watch_;
};

}  // namespace usbrdma::detail
