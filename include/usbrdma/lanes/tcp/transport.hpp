#pragma once

// Finds and opens TCP lanes.

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include <usbrdma/io/detail/net/arrival.hpp>
#include <usbrdma/io/detail/net/outward_interfaces.hpp>
#include <usbrdma/io/detail/net/packet_size.hpp>
#include <usbrdma/lanes/tcp/lane.hpp>
#include <usbrdma/lanes/tcp/pairing.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// TCP endpoints are interfaces. A lane is the very connection on which its handshake ran.
class tcp_transport final : public transport {
 public:
  explicit tcp_transport(event_loop& loop) : loop_(&loop) {}

  [[gnu::cold]] survey_result survey() override {
    survey_result found;
    for (const network_interface& each : outward_interfaces()) {
      found.endpoints.push_back(endpoint_for(each));
    }
    return found;
  }

  std::vector<pairing> pair(std::span<const endpoint> local, std::span<const endpoint> remote,
                            std::span<const pairing> wires) override {
    return pair_interfaces(local, remote, wires);
  }

  task<std::unique_ptr<lane>> dial(record_socket& control, const pairing& ends) override {
    return answer(control, ends);
  }

  task<std::unique_ptr<lane>> answer(record_socket& control, const pairing& /*ends*/) override {
    co_return std::make_unique<tcp_lane>(*loop_, control.socket()->release());
  }

  /// An end of the lane to the `index`th address that the user dialled. The connecting side leaves
  /// the far interface empty.
  static endpoint dialled_endpoint(const std::string& interface, std::uint32_t index) {
    return {lane_kind::tcp, interface, index, interface, {}};
  }

  /// Takes every address but those in `bound` out of the TCP endpoints among `ends`.
  [[gnu::cold]] static void keep_addresses(std::vector<endpoint>& ends,
                                           std::span<const socket_address> bound) {
    for (endpoint& end : ends) {
      if (end.kind != lane_kind::tcp) continue;
      network_interface interface = interface_of(end);
      std::erase_if(interface.subnets, [bound](const subnet& own) {
        return std::ranges::count(bound, own.host, &socket_address::host) == 0;
      });
      end = interface.subnets.empty() ? endpoint() : endpoint_for(interface);
    }
    std::erase(ends, endpoint());
  }

  /// The peer's addresses that are on the local interface's link, without ports, best first.
  [[gnu::cold]] static std::vector<tcp_way> ways_for(const pairing& ends) {
    std::vector<tcp_way> ways = ways_between(interface_of(ends.local), interface_of(ends.remote));
    for (tcp_way& way : ways) {
      if (way.to.is_v4() || !way.to.is_link_local()) continue;
      const std::uint32_t scope = ::if_nametoindex(way.interface.c_str());
      way.from = socket_address(way.from->host(), 0, scope);
      way.to = socket_address(way.to.host(), 0, scope);
    }
    return ways;
  }

  /// Finds which of this side's `ends` an accepted connection has reached, and keeps the connection
  /// to it, so that the rest of the handshake shows that this cable works.
  ///
  /// The address decides, since the peer's `name` for the end may be from before a replug. The name
  /// only tells apart interfaces that have the same address.
  [[gnu::cold]] static endpoint take_end(int socket, std::span<const endpoint> ends,
                                         const std::string& name) {
    const socket_address dialled = local_address_of(socket);
    const std::string bound = bound_interface(socket);
    const std::string arrival = bound.empty() ? arrival_interface(socket) : bound;
    const endpoint* owner = nullptr;
    bool came_by_an_end = false;
    for (const endpoint& end : ends) {
      if (end.kind != lane_kind::tcp) continue;
      came_by_an_end |= end.name == arrival;
      const bool is_better = owner == nullptr || end.name == name;
      if (is_better && interface_of(end).owns(dialled.host())) owner = &end;
    }
    if (owner == nullptr)
      throw error(errc::no_lane, concat("it offers no interface with ", dialled.host_text()));
    if (owner->name != arrival && (came_by_an_end || !bound.empty())) {
      throw error(errc::no_lane, concat("the connection to ", dialled.host_text(), " on ",
                                        owner->name, " came in by ", arrival));
    }
    // Binding a socket for a second time needs a privilege.
    if (bound.empty()) bind_to_interface(socket, owner->name);
    return *owner;
  }

  /// Binds an accepted connection to the interface by which it came, and returns that one's name.
  /// Where the kernel does not say, it is `owner`, which has the address that was dialled.
  [[gnu::cold]] static std::string keep_to_arrival(int socket, const std::string& owner) {
    if (std::string bound = bound_interface(socket); !bound.empty()) return bound;
    std::string arrival = arrival_interface(socket);
    if (arrival.empty()) arrival = owner;
    bind_to_interface(socket, arrival);
    return arrival;
  }

 private:
  event_loop* loop_;
};

inline constexpr lane_kind_traits tcp_traits{
    .kind = lane_kind::tcp,
    .transport_of = transport_service<tcp_transport>,
    .name_syntax = "INTERFACE",
};

/// With an `mtu` of zero, packets are as large as both interfaces allow.
[[gnu::cold]] inline task<shared_socket> connect_by(event_loop& loop, const tcp_way& way,
                                                    std::uint16_t port, unsigned mtu) {
  descriptor socket = open_socket(way.to.family());
  avoid_pacing(socket.get());
  if (mtu != 0) limit_packets(socket.get(), way.to, mtu);
  if (way.stays_on_link) set_option(socket.get(), SOL_SOCKET, SO_DONTROUTE, 1);
  if (!way.interface.empty()) bind_to_interface(socket.get(), way.interface);
  if (const int number = way.from ? try_bind(socket.get(), *way.from) : 0; number != 0) {
    throw system_failure(number, concat("cannot bind to ", way.from->host_text()));
  }
  return connect_socket(loop, std::move(socket), way.to.with_port(port));
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
