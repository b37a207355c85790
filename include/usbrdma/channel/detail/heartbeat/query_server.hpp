#pragma once

// Answers liveness queries at a listener's ports while the loop is away.

#include <algorithm>
#include <iterator>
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

  /// The listening sockets must stay open until `forget`, or until this is destroyed.
  query_server(event_loop& loop, const std::vector<shared_socket>& primary,
               const std::vector<shared_socket>& spare)
      : thread_(&loop.service<heartbeat_thread>()), ports_{port_state(primary), port_state(spare)} {
    thread_->add(*this);
  }

  ~query_server() { thread_->remove(*this); }

  /// `activity` must live until `remove_channel`.
  void add_channel(const session_token& token, const loop_activity& activity) {
    {
      const auto lock = thread_->lock();
      channels_[token.channel] = {token, &activity};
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
    return std::exchange(state_of(which).held, {});
  }

 private:
  static constexpr std::size_t max_held = 64;

  struct port_state {
    explicit port_state(const std::vector<shared_socket>& sockets) {
      for (const shared_socket& socket : sockets) {
        if (socket->is_open()) listening.push_back(socket->get("accept"));
      }
    }

    std::vector<int> listening;
    std::vector<descriptor> held;
  };

  struct channel_entry {
    session_token token;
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
      if (is_away) accept_waiting(which);
      std::erase_if(state_of(which).held,
                    [&](const descriptor& caller) { return settle(caller.get(), now); });
    }
    return pause;
  }

  void accept_waiting(port which) {
    std::vector<descriptor>& held = state_of(which).held;
    for (const int listening : state_of(which).listening) {
      for (std::size_t count = 0; count < max_held; ++count) {
        // A caller that opens a channel must not be turned away. A lane is dialled again.
        if (held.size() == max_held && which == port::primary) return;
        descriptor caller = try_accept(listening);
        if (!caller) break;  // If the cause lasts, the loop reports it.
        if (held.size() == max_held) held.erase(held.begin());
        held.push_back(std::move(caller));
      }
    }
  }

  /// Answers a query. True if the connection is of no more use.
  bool settle(int caller, time_point now) const {
    using kind = liveness_message::kind;
    const std::optional<liveness_message> query = liveness_message::peek(caller, kind::query);
    if (!query) return tcp_state_of(caller) != TCP_ESTABLISHED;
    const auto found = channels_.find(query->token.channel);
    if (found == channels_.end()) return true;
    const auto& [token, activity] = found->second;
    if (!token.has_same_secret(query->token) || activity->has_ended()) return true;
    // Unread bytes would turn the close into a reset. A caller that gets no answer asks again.
    std::array<char, liveness_message::size> taken{};
    const liveness_message answer{kind::answer, activity->is_away(now), token};
    if (::recv(caller, taken.data(), taken.size(), MSG_DONTWAIT) > 0) answer.try_send(caller);
    return true;
  }

  heartbeat_thread* thread_;
  std::array<port_state, 2> ports_;
  std::map<std::uint64_t, channel_entry> channels_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
