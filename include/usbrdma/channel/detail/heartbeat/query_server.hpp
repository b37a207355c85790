#pragma once

// Answers liveness queries at a listener's ports while the loop is away.

#include <sys/eventfd.h>

#include <algorithm>
#include <map>
#include <vector>

#include <usbrdma/channel/detail/heartbeat/query.hpp>
#include <usbrdma/channel/detail/heartbeat/thread.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The heartbeat thread has to accept a connection to see whether it is a query. It leaves the
/// others unread, and holds them until the loop is back.
class query_server final : heartbeat_thread::job {
 public:
  enum class port : std::uint8_t { primary, spare };

  /// The eventfd `held_event` is written when there is something for `take_held`. It must stay open
  /// until this is destroyed, and so must the listening sockets, or until `forget`.
  query_server(event_loop& loop, int held_event, const std::vector<shared_socket>& primary,
               const std::vector<shared_socket>& spare)
      : thread_(&loop.service<heartbeat_thread>()),
        held_event_(held_event),
        ports_{port_state(primary), port_state(spare)} {
    thread_->add(*this);
  }

  ~query_server() { thread_->remove(*this); }

  /// `activity` must live until `remove_channel`.
  void add_channel(const liveness_key& key, const loop_activity& activity) {
    {
      const auto lock = thread_->lock();
      channels_.insert_or_assign(key.channel(), channel_entry{key, &activity});
    }
    thread_->run_within(activity.period());
  }

  void remove_channel(const session_token& token) noexcept {
    const auto lock = thread_->lock();
    channels_.erase(token.channel);
  }

  /// Replaces the listening sockets, after which the earlier ones may close.
  void listen_at(const std::vector<shared_socket>& primary,
                 const std::vector<shared_socket>& spare) {
    const auto lock = thread_->lock();
    state_of(port::primary).listening = port_state(primary).listening;
    state_of(port::spare).listening = port_state(spare).listening;
  }

  void forget(port which) noexcept {
    const auto lock = thread_->lock();
    state_of(which).listening.clear();
    state_of(which).held.clear();
  }

  /// The connections that the thread has accepted and not answered.
  std::vector<descriptor> take_held(port which) {
    const auto lock = thread_->lock();
    std::vector<descriptor> sockets;
    for (caller& each : state_of(which).held) sockets.push_back(std::move(each.socket));
    state_of(which).held.clear();
    return sockets;
  }

 private:
  static constexpr std::size_t max_held = 64;
  /// The time that a caller has for its query, or to begin a handshake.
  static constexpr duration silence_limit = std::chrono::seconds(5);

  struct caller {
    descriptor socket;
    time_point accepted;
  };

  struct port_state {
    explicit port_state(const std::vector<shared_socket>& sockets) {
      for (const shared_socket& socket : sockets) {
        if (socket->is_open()) listening.push_back(socket->get("accept"));
      }
    }

    std::vector<int> listening;
    std::vector<caller> held;  // The oldest first.
  };

  struct channel_entry {
    liveness_key key;
    const loop_activity* activity = nullptr;
  };

  port_state& state_of(port which) noexcept { return ports_[static_cast<std::size_t>(which)]; }

  duration run(time_point now) noexcept override {
    duration pause = duration::max();
    bool is_away = false;
    for (const auto& [number, channel] : channels_) {
      if (channel.activity->has_ended()) continue;
      const bool is_unattended = channel.activity->is_away(now);
      pause = std::min(
          pause, is_unattended ? channel.activity->poll_period() : channel.activity->period());
      is_away |= is_unattended;
    }
    for (const port which : {port::primary, port::spare}) {
      std::erase_if(state_of(which).held, [&](const caller& each) { return settle(each, now); });
      if (is_away) accept_waiting(which, now);
    }
    return pause;
  }

  void accept_waiting(port which, time_point now) {
    std::vector<caller>& held = state_of(which).held;
    for (const int listening : state_of(which).listening) {
      for (std::size_t count = 0; count < max_held; ++count) {
        const auto evicted = held.size() < max_held ? held.end() : choose_to_evict(which);
        if (held.size() == max_held && evicted == held.end()) return;
        caller next{try_accept(listening), now};
        if (!next.socket) break;  // If the cause lasts, the loop reports it.
        if (settle(next, now)) continue;
        if (evicted != held.end()) {
          settle(*evicted, now);  // Its query may have come by now.
          held.erase(evicted);
        }
        held.push_back(std::move(next));
        ensure(::eventfd_write(held_event_, 1) == 0, "the listener's eventfd is written");
      }
    }
  }

  /// A caller that may be opening a channel must not be turned away. A lane is dialled again.
  std::vector<caller>::iterator choose_to_evict(port which) {
    std::vector<caller>& held = state_of(which).held;
    const auto idle = std::ranges::find_if_not(held, &has_begun_handshake);
    return idle == held.end() && which == port::spare ? held.begin() : idle;
  }

  static bool has_begun_handshake(const caller& which) noexcept {
    std::array<char, record_socket::head_size + handshake::magic.size()> start{};
    const ssize_t size =
        ::recv(which.socket.get(), start.data(), start.size(), MSG_PEEK | MSG_DONTWAIT);
    return size == std::ssize(start) &&
           std::ranges::equal(std::span(start).last(handshake::magic.size()), handshake::magic);
  }

  /// Answers a query. True if the connection is of no more use.
  bool settle(const caller& which, time_point now) const {
    using kind = liveness_message::kind;
    const int socket = which.socket.get();
    const std::optional<liveness_message> query = liveness_message::peek(socket, kind::query);
    if (!query) {
      return tcp_state_of(socket) != TCP_ESTABLISHED ||
             (now - which.accepted >= silence_limit && !has_begun_handshake(which));
    }
    const auto found = channels_.find(query->channel);
    if (found == channels_.end()) return true;
    const auto& [key, activity] = found->second;
    if (!key.verify(*query) || activity->has_ended()) return true;
    // Unread bytes would turn the close into a reset. A caller that gets no answer asks again.
    std::array<char, liveness_message::size> taken{};
    if (::recv(socket, taken.data(), taken.size(), MSG_DONTWAIT) > 0)
      key.sign(kind::answer, activity->is_away(now), 0, *query).try_send(socket);
    return true;
  }

  heartbeat_thread* thread_;
  int held_event_;
  std::array<port_state, 2> ports_;
  std::map<std::uint64_t, channel_entry> channels_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
