#pragma once

// Makes the TCP connection on which a channel is opened.

#include <algorithm>
#include <vector>

#include <usbrdma/io/detail/net/race.hpp>
#include <usbrdma/lanes/tcp/transport.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

inline constexpr duration first_connection_delay = std::chrono::milliseconds(25);

/// Where several `interfaces` are on the subnet of `to`, the routing table knows only one of them,
/// and the peer may be at the end of another.
[[gnu::cold]] inline task<shared_socket> connect_by_any_interface(
    event_loop& loop, const socket_address& to, const std::vector<network_interface>& interfaces) {
  std::vector<tcp_way> ways{{{}, {}, to}};
  for (const network_interface& each : interfaces) {
    const bool has_choice = each.sharing.is_shared && (to.is_v4() || !to.is_link_local());
    const std::optional<socket_address> from = each.address_toward(to);
    if (has_choice && from) ways.push_back({each.name, from, to});
  }
  // It carries no data, so it keeps to packets that cross any path.
  const auto connect = [&loop](const tcp_way& way) {
    return connect_by(loop, way, way.to.port(), least_mtu);
  };
  // A refusal may come back by the wrong cable, and so reach only the unbound socket.
  const auto is_refusal = [](const error& failure) {
    return failure.code() == errc::connection_refused;
  };
  return race_addresses(std::move(ways), first_connection_delay, connect, is_refusal);
}

/// Connects to the first of `addresses` that answers.
[[gnu::cold]] inline task<shared_socket> connect_first(event_loop& loop,
                                                       std::vector<socket_address> addresses) {
  std::vector<network_interface> interfaces;
  if (!std::ranges::all_of(addresses, &socket_address::is_loopback))
    interfaces = co_await offload(&outward_interfaces, "listing interfaces");
  const auto connect = [&](const socket_address& to) {
    return connect_by_any_interface(loop, to, interfaces);
  };
  co_return co_await race_addresses(std::move(addresses), first_connection_delay, connect);
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
