#pragma once

// Sends a channel's liveness queries, on the heartbeat thread.

#include <algorithm>
#include <string>
#include <vector>

#include <usbrdma/channel/detail/heartbeat/query.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class query_client {
 public:
  /// When the peer last answered, and when it last did so with its loop away.
  struct answer_times {
    time_point any;
    time_point away;
  };

  query_client(const session_token& token, duration period) : token_(token), period_(period) {}

  /// Remembers an address of the peer. An empty `interface` follows the routing table.
  void add_address(const std::string& interface, const socket_address& to) {
    // A replugged interface has a new index, so leave it to the name to give the scope.
    const target added{interface, interface.empty() ? to : socket_address(to.host(), to.port())};
    std::erase(targets_, added);
    if (targets_.size() == max_targets) targets_.erase(targets_.begin());
    targets_.push_back(added);
  }

  const answer_times& answered() const noexcept { return answered_; }
  bool has_addresses() const noexcept { return !targets_.empty(); }

  /// Asks at every address if that is due, and advances the queries under way.
  void poll(time_point now, bool is_away) {
    const bool gets_answers = now - answered_.any < 2 * period_;
    if (now - last_round_ >= (gets_answers ? period_ : period_ / 2)) start_round(now);
    std::erase_if(attempts_, [&](attempt& each) { return advance(each, now, is_away); });
  }

  void stop() noexcept { attempts_.clear(); }

 private:
  static constexpr std::size_t max_targets = 16;

  struct target {
    bool operator==(const target&) const = default;

    std::string interface;
    socket_address to;
  };

  struct attempt {
    descriptor socket;
    time_point deadline;
    bool has_asked = false;
  };

  void start_round(time_point now) {
    last_round_ = now;
    binds_by_name_ = !binds_by_name_;
    for (const target& each : targets_) {
      try {
        attempts_.push_back({start_connect(each), now + (2 * period_)});
      } catch (const error&) {
        // The cable is out, which the loop reports. The next round tries again.
      }
    }
  }

  descriptor start_connect(const target& where) const {
    descriptor socket = open_socket(where.to.family());
    set_abortive(socket.get(), true);
    // A cable may have come back under another name, so every other round takes whichever
    // interface has the address on its link.
    if (!where.interface.empty() && (binds_by_name_ || !where.to.is_v4())) {
      bind_to_interface(socket.get(), where.interface);
    } else if (!where.interface.empty()) {
      set_option(socket.get(), SOL_SOCKET, SO_DONTROUTE, 1);
    }
    socket_address::native native = where.to.to_native();
    if (::connect(socket.get(), native.get(), native.size) != 0 && errno != EINPROGRESS)
      throw system_failure(errno, "connect");
    return socket;
  }

  /// True when the attempt is over.
  bool advance(attempt& each, time_point now, bool is_away) {
    using kind = liveness_message::kind;
    const int socket = each.socket.get();
    const int state = tcp_state_of(socket);
    if (state == TCP_ESTABLISHED && !std::exchange(each.has_asked, true))
      return !liveness_message{kind::query, is_away, token_}.try_send(socket);
    const std::optional<liveness_message> answer = liveness_message::peek(socket, kind::answer);
    if (!answer) return now >= each.deadline || (state != TCP_SYN_SENT && state != TCP_ESTABLISHED);
    if (!answer->token.has_same_secret(token_)) return true;
    answered_.any = now;
    if (answer->is_away) answered_.away = now;
    return true;
  }

  session_token token_;
  duration period_;
  std::vector<target> targets_;
  std::vector<attempt> attempts_;
  time_point last_round_;
  bool binds_by_name_ = false;
  answer_times answered_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
