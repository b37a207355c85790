#pragma once

// The heartbeat thread's work for one channel: heartbeats while the loop is away, and liveness
// queries while those of either side do not get through.

#include <linux/sockios.h>
#include <sys/ioctl.h>

#include <usbrdma/channel/detail/heartbeat/query_client.hpp>
#include <usbrdma/channel/detail/heartbeat/thread.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

enum class heartbeat_role : std::uint8_t { active, standby };

class heartbeat_sender final : heartbeat_thread::job {
 public:
  /// A heartbeat connection, as the thread sees it.
  struct target : list_node<target> {
    int socket = -1;
    heartbeat_role role = heartbeat_role::active;
    /// The errno that ended the thread's writing. A socket gives its error once, to whoever asks
    /// first.
    int error_taken = 0;
    bool is_stalled = false;  // Whether a heartbeat was still unacknowledged when the next was due.
  };

  heartbeat_sender(event_loop& loop, const loop_activity& activity, const liveness_key& key)
      : thread_(&loop.service<heartbeat_thread>()),
        activity_(&activity),
        queries_(key, activity.period()) {
    thread_->add(*this);
    thread_->run_within(activity.period());
  }

  ~heartbeat_sender() { stop(); }

  void stop() noexcept {
    thread_->remove(*this);
    queries_.stop();
  }

  void add(target& entry) {
    const auto lock = thread_->lock();
    targets_.push_back(entry);
  }

  void remove(target& entry) noexcept {
    const auto lock = thread_->lock();
    targets_.erase(entry);
  }

  void add_address(const std::string& interface, const socket_address& from,
                   const socket_address& to) {
    const auto lock = thread_->lock();
    queries_.add_address(interface, from, to);
  }

  /// Says whether the loop needs queries to learn if the peer lives.
  void want_answers(bool wanted) noexcept {
    if (wants_answers_.exchange(wanted) != wanted && wanted) thread_->run_within({});
  }

  query_client::answer_times answered() noexcept {
    const auto lock = thread_->lock();
    return queries_.answered();
  }

 private:
  duration run(time_point now) noexcept override {
    const bool is_away = activity_->is_away(now);
    if (is_away && now >= next_heartbeat_) {
      next_heartbeat_ = now + activity_->period();
      for (target& entry : targets_) {
        if (carries_heartbeats(entry)) send_heartbeat(entry);
      }
    }
    if (queries_.has_addresses() && (is_away ? !any_delivers() : wants_answers_.load())) {
      queries_.poll(now, is_away);
      return activity_->poll_period();
    }
    queries_.stop();
    return is_away ? activity_->poll_period() : activity_->period();
  }

  bool carries_heartbeats(const target& entry) const noexcept {
    if (entry.error_taken != 0) return false;
    if (entry.role == heartbeat_role::active) return true;
    for (const target& other : targets_) {
      if (other.role == heartbeat_role::active && other.error_taken == 0) return false;
    }
    return true;
  }

  bool any_delivers() const noexcept {
    for (const target& entry : targets_) {
      if (carries_heartbeats(entry) && !entry.is_stalled &&
          tcp_state_of(entry.socket) == TCP_ESTABLISHED)
        return true;
    }
    return false;
  }

  static void send_heartbeat(target& entry) noexcept {
    int unacknowledged = 0;
    entry.is_stalled = ::ioctl(entry.socket, SIOCOUTQ, &unacknowledged) != 0 || unacknowledged > 0;
    // A full socket buffer is no error: it holds heartbeats that the peer has yet to read.
    if (::send(entry.socket, "", 1, MSG_NOSIGNAL | MSG_DONTWAIT) < 0 && errno != EAGAIN)
      entry.error_taken = errno;
  }

  heartbeat_thread* thread_;
  const loop_activity* activity_;
  list<target, target> targets_;
  time_point next_heartbeat_;
  query_client queries_;
  std::atomic<bool> wants_answers_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
