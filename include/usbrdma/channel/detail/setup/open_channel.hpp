#pragma once

// The connecting side's first connection and handshake, which open a channel.

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <usbrdma/channel/channel.hpp>
#include <usbrdma/channel/detail/setup/lane_connector.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

inline constexpr std::size_t max_addresses = 32;

inline std::vector<std::string> split_addresses(std::span<const std::string> lists) {
  std::vector<std::string> addresses;
  for (const std::string& list : lists) {
    for (const std::string_view address : split(list, ',')) addresses.emplace_back(address);
  }
  if (addresses.empty() || addresses.size() > max_addresses) {
    throw error(errc::invalid_argument,
                concat("give from 1 to ", max_addresses, " addresses, not ", addresses.size()));
  }
  for (const std::string& address : addresses) parse_address(address);
  return addresses;
}

/// The interface by which the routing table would reach `address`. The look-up sends no packet.
inline std::string interface_towards(const socket_address& address) {
  const descriptor probe(check(::socket(address.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0), "socket"));
  socket_address::native native = address.to_native();
  if (::connect(probe.get(), native.get(), native.size) != 0) return "ip";
  return interface_with(local_address_of(probe.get()));
}

/// Makes the first connection of a channel, to whichever address answers first.
class first_connection {
 public:
  explicit first_connection(event_loop& loop) : loop_(&loop) {}

  task<shared_socket> reach(const std::vector<std::string>& addresses) {
    for (const std::string& address : addresses) {
      const result<std::vector<socket_address>> found = co_await attempt(resolve(address));
      if (found.code() == errc::cancelled) found.value();
      if (found) names_.push_back(found.value());
      if (!found && !failure_) failure_ = found.error();
    }
    const environment* env = co_await this_environment{};
    nursery racers(*env);
    int place = 0;
    for (const std::vector<socket_address>& name : names_) {
      for (const socket_address& address : name)
        racers.start(race(address, stagger * place++, racers), nullptr);
    }
    co_await racers.join();
    if (winner_) co_return winner_;
    racers.rethrow_cancellation();
    throw error(*failure_);  // NOLINT(bugprone-unchecked-optional-access)
  }

  /// One way for each address that was given. Of a name that has several addresses, it is the one
  /// that connected first, or else the first listed.
  std::vector<tcp_way> ways() const {
    std::vector<tcp_way> found;
    for (const std::vector<socket_address>& name : names_) {
      const bool won = std::find(name.begin(), name.end(), winning_address_) != name.end();
      const socket_address& address = won ? winning_address_ : name.front();
      const auto same = [&](const tcp_way& way) { return way.to == address; };
      if (std::none_of(found.begin(), found.end(), same)) found.push_back({{}, {}, address});
    }
    return found;
  }

 private:
  static constexpr duration stagger = std::chrono::milliseconds(25);

  task<> race(socket_address address, duration delay, nursery& racers) {
    if (delay > duration::zero()) co_await sleep(delay);
    const tcp_way way{{}, {}, address};
    try {
      shared_socket socket = co_await connect_by(*loop_, way, address.port());
      if (winner_) co_return;
      winner_ = std::move(socket);
      winning_address_ = address;
      racers.stop().cancel();
    } catch (const error& failure) {
      if (failure.code() == errc::cancelled) throw;
      if (!failure_) failure_ = failure;
    }
  }

  event_loop* loop_;
  std::vector<std::vector<socket_address>> names_;
  shared_socket winner_;
  socket_address winning_address_;
  std::optional<error> failure_;
};

inline task<channel> open_over(shared_socket socket, std::vector<tcp_way> given,
                               channel_settings settings) {
  event_loop& loop = socket->loop();
  const socket_address far = remote_address_of(socket->get("connect"));
  record_writer request;
  request.put(purpose::open);
  identity{settings.id, settings.peer_timeout}.write(request);
  handshake handshaker(socket, settings.key);
  record_reader reply = co_await handshaker.send_request(request.data());
  const identity peer = identity::read(reply);
  const auto token = reply.get<session_token>("ticket");
  const auto ports = reply.get<peer_ports>("ports");
  std::vector<endpoint> offered =
      decode_endpoints(reply.get_text("endpoints", limits::eager_message));

  const auto state =
      std::make_shared<connection>(loop, std::move(settings), token, peer, far.text());
  channel opened = internal::make<channel>(state->make_owner());
  const auto lanes = std::make_shared<lane_connector>(state, ports, far.is_loopback());
  const result<> settled = co_await attempt(lanes->start(std::move(given), std::move(offered)));
  if (settled.code() == errc::no_lane)
    static_cast<void>(co_await attempt(handshaker.records().refuse(settled.error())));
  settled.value();

  // One more exchange tells both sides that the channel is open. This connection then becomes the
  // standby heartbeat connection.
  const record_writer ready;
  co_await handshaker.records().send(ready);
  co_await handshaker.records().receive();
  if (!state->has_ended())
    state->add_heartbeat_connection(socket->release(), heartbeat_thread::role::standby);
  state->establish();
  co_return opened;
}

inline task<channel> find_and_open(event_loop& loop, std::vector<std::string> addresses,
                                   channel_settings settings) {
  first_connection first(loop);
  shared_socket socket = co_await first.reach(addresses);
  const std::string step =
      concat("cannot connect to ", remote_address_of(socket->get("connect")).text());
  auto find_interfaces = [ways = first.ways()]() mutable {
    for (tcp_way& way : ways) way.interface = interface_towards(way.to);
    return std::move(ways);
  };
  std::vector<tcp_way> given = co_await offload(std::move(find_interfaces), "listing interfaces");
  result<channel> opened =
      co_await attempt(open_over(std::move(socket), std::move(given), std::move(settings)));
  if (opened) co_return std::move(opened).value();
  if (opened.code() == errc::cancelled) throw cancellation(concat(step, ": the handshake"));
  if (opened.code() == errc::closed || opened.code() == errc::connection_reset) {
    throw error(errc::connection_reset,
                concat(step, ": it hung up during the handshake. Is it a usbrdma listener?"));
  }
  throw error(opened.code(), concat(step, ": ", opened.error().what()));
}

inline task<channel> open_channel(event_loop& loop, std::vector<std::string> lists,
                                  channel_options options) {
  channel_settings settings(options);
  const duration limit = settings.connect_timeout;
  co_return co_await with_timeout(find_and_open(loop, split_addresses(lists), std::move(settings)),
                                  limit);
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
