#pragma once

// Sends a channel's liveness queries, on the heartbeat thread.

#include <algorithm>
#include <string>
#include <vector>

#include <usbrdma/channel/detail/heartbeat/query.hpp>
#include <usbrdma/io/detail/net/interface_lookup.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class query_client {
 public:
  /// When the peer last answered, and when it last did so with its loop away.
  struct answer_times {
    time_point any;
    time_point away;
  };

  query_client(const liveness_key& key, duration period) : key_(key), period_(period) {}

  /// Remembers that `to` has led to the peer. An empty `interface` follows the routing table.
  void add_address(const std::string& interface, const socket_address& from,
                   const socket_address& to) {
    // A replugged interface has a new index, so leave it to the name to give the scope.
    const target added{interface, from.host(), interface.empty() ? to : without_scope(to)};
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
    socket_address::octets from;
    socket_address to;
  };

  enum class stage : std::uint8_t { connecting, asked, confirmed };

  struct attempt {
    descriptor socket;
    time_point deadline;
    stage reached = stage::connecting;
    liveness_message query{};
  };

  static socket_address without_scope(const socket_address& address) {
    return {address.host(), address.port()};
  }

  void start_round(time_point now) {
    last_round_ = now;
    binds_by_name_ = !binds_by_name_;
    for (const target& each : targets_) {
      try {
        start_attempts(each, now);
      } catch (const error&) {
        // The cable is out, which the loop reports. The next round tries again.
      }
    }
  }

  /// A cable may have come back under another name, so every other round finds it by its addresses.
  void start_attempts(const target& where, time_point now) {
    const bool is_scoped = !where.to.is_v4() && where.to.is_link_local();
    if (binds_by_name_ || (where.interface.empty() && !is_scoped)) {
      connect(open_on(where.interface, where.to), where.to, now);
    } else if (where.to.is_v4()) {
      descriptor socket = open_on("", where.to);
      set_option(socket.get(), SOL_SOCKET, SO_DONTROUTE, 1);
      connect(std::move(socket), where.to, now);
      // That one leaves by the first interface on the subnet.
      const std::vector<std::string> names = ipv4_links_to(where.to);
      for (std::size_t i = 1; i < names.size(); ++i)
        connect(open_on(names[i], where.to), where.to, now);
    } else {
      for (const std::string& name : ipv6_owners(where.from))
        connect(open_on(name, where.to), without_scope(where.to), now);
    }
  }

  static descriptor open_on(const std::string& interface, const socket_address& to) {
    descriptor socket = open_socket(to.family());
    set_abortive(socket.get(), true);
    if (!interface.empty()) bind_to_interface(socket.get(), interface);
    return socket;
  }

  void connect(descriptor socket, const socket_address& to, time_point now) {
    socket_address::native native = to.to_native();
    // A failure is as in `start_round`, but must not keep the other interfaces from being tried.
    if (::connect(socket.get(), native.get(), native.size) == 0 || errno == EINPROGRESS)
      attempts_.push_back({std::move(socket), now + (2 * period_)});
  }

  /// True when the attempt is over.
  bool advance(attempt& each, time_point now, bool is_away) {
    using kind = liveness_message::kind;
    const int socket = each.socket.get();
    const int state = tcp_state_of(socket);
    if (each.reached == stage::connecting && state == TCP_ESTABLISHED) {
      each.reached = stage::asked;
      each.query = key_.sign(kind::query, is_away, ++last_serial_);
      return !each.query.try_send(socket);
    }
    const std::optional<liveness_message> answer =
        each.reached == stage::asked ? liveness_message::peek(socket, kind::answer) : std::nullopt;
    if (!answer) return now >= each.deadline || (state != TCP_SYN_SENT && state != TCP_ESTABLISHED);
    if (!key_.verify(*answer, each.query)) return true;
    answered_.any = now;
    if (answer->is_away) answered_.away = now;
    // A close would discard the confirmation if that has to be resent, so the peer closes first.
    each.reached = stage::confirmed;
    return !key_.sign(kind::confirmation, is_away, 0, *answer).try_send(socket);
  }

  liveness_key key_;
  duration period_;
  std::uint64_t last_serial_ = 0;
  std::vector<target> targets_;
  std::vector<attempt> attempts_;
  time_point last_round_;
  bool binds_by_name_ = false;
  answer_times answered_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
