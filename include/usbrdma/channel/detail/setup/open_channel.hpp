#pragma once

// The connecting side's first connection and handshake, which open a channel.

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <usbrdma/channel/channel.hpp>
#include <usbrdma/channel/detail/setup/first_connection.hpp>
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

/// One way for each name that was dialled, with the interface that leads there. Of a name's several
/// addresses it takes `connected`, or else the first. It may block.
[[gnu::cold]] inline std::vector<tcp_way> ways_to(
    const std::vector<std::vector<socket_address>>& names, const socket_address& connected) {
  std::vector<tcp_way> ways;
  for (const std::vector<socket_address>& name : names) {
    const socket_address& to = std::ranges::count(name, connected) != 0 ? connected : name.front();
    if (std::ranges::count(ways, to, &tcp_way::to) != 0) continue;
    const std::optional<socket_address> source = source_toward(to);
    ways.push_back({source ? interface_with(*source) : "ip", {}, to});
  }
  return ways;
}

[[gnu::cold]] inline task<channel> open_over(shared_socket socket, std::vector<tcp_way> given,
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
  remote_endpoints offered;
  offered.take(reply.get_text("endpoints", limits::eager_message));

  const auto state = make_guarded<connection>(loop.lock(), loop, std::move(settings), token, peer,
                                              handshaker.features(), far.text());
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
    state->heartbeats().add(socket->release(), heartbeat_role::standby, handshaker.path());
  state->establish();
  co_return opened;
}

[[gnu::cold]] inline error explain_handshake_failure(const error& failure,
                                                     const socket_address& far,
                                                     const pollable& socket) {
  const std::string step = concat("cannot connect to ", far.text());
  if (failure.code() == errc::cancelled) {
    const auto sizes = socket.is_open() ? packet_sizes_of(socket.get("connect")) : std::nullopt;
    if (!sizes || !sizes->any_unacknowledged) return cancellation(concat(step, ": the handshake"));
    return cancellation(
        concat(step, ": the handshake (", describe_lost_packets(far, sizes->whole), ")"));
  }
  if (failure.code() == errc::closed || failure.code() == errc::connection_reset) {
    return error(errc::connection_reset,
                 concat(step, ": it hung up during the handshake. Is it a usbrdma listener?"));
  }
  return error(failure.code(), concat(step, ": ", failure.what()));
}

[[gnu::cold]] inline task<channel> find_and_open(event_loop& loop,
                                                 std::vector<std::string> addresses,
                                                 channel_settings settings) {
  std::vector<std::vector<socket_address>> names;
  std::vector<socket_address> candidates;
  std::optional<error> first_failure;
  for (const std::string& address : addresses) {
    try {
      std::vector<socket_address> found = co_await resolve(address);
      candidates.insert(candidates.end(), found.begin(), found.end());
      names.push_back(std::move(found));
    } catch (const error& failure) {
      if (failure.code() == errc::cancelled) throw;
      if (!first_failure) first_failure = failure;
    }
  }
  if (names.empty()) throw error(*first_failure);
  shared_socket socket;
  try {
    socket = co_await connect_first(loop, std::move(candidates));
  } catch (const error& failure) {
    throw failure.code() == errc::cancelled ? failure : first_failure.value_or(failure);
  }
  const socket_address far = remote_address_of(socket->get("connect"));
  auto find_interfaces = [names, far] { return ways_to(names, far); };
  try {
    std::vector<tcp_way> given = co_await offload(std::move(find_interfaces), "listing interfaces");
    co_return co_await open_over(socket, std::move(given), std::move(settings));
  } catch (const error& failure) {
    throw explain_handshake_failure(failure, far, *socket);
  }
}

inline task<channel> open_channel(event_loop& loop, std::vector<std::string> lists,
                                  channel_options options) {
  channel_settings settings(options);
  const duration limit = settings.connect_timeout;
  co_return co_await with_timeout(find_and_open(loop, split_addresses(lists), std::move(settings)),
                                  limit);
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
