#pragma once

// Finds and opens TCP lanes.

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include <usbrdma/core/detail/sort.hpp>
#include <usbrdma/io/detail/net/interfaces.hpp>
#include <usbrdma/lanes/tcp/lane.hpp>
#include <usbrdma/lanes/transport.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The interface and the addresses with which to try a TCP connection to the peer.
struct tcp_way {
  std::string interface;  // Empty to follow the routing table.
  std::optional<socket_address> from;
  socket_address to;
};

/// TCP endpoints are interfaces. A lane is the very connection on which its handshake ran.
class tcp_transport final : public transport {
 public:
  explicit tcp_transport(event_loop& loop) : loop_(&loop) {}

  [[gnu::cold]] survey_result survey() override {
    survey_result found;
    for (const network_interface& each : list_interfaces()) {
      found.endpoints.push_back(endpoint_for(each));
    }
    return found;
  }

  /// Interfaces that share a subnet are matched one to one. Link-local addresses, which are all
  /// that a Thunderbolt cable has by default, share a subnet on every link, so they never make a
  /// pairing likely.
  [[gnu::cold]] std::vector<pairing> pair(std::span<const endpoint> local,
                                          std::span<const endpoint> remote,
                                          std::span<const pairing> /*wires*/) override {
    std::vector<pairing> found;
    const auto matched = [&found](const endpoint& end, endpoint pairing::* side) {
      return std::any_of(found.begin(), found.end(),
                         [&](const pairing& each) { return each.likely && each.*side == end; });
    };
    for (const bool link_local : {false, true}) {
      for (const endpoint& here : local) {
        for (const endpoint& there : remote) {
          pairing ends{here, there};
          const std::vector<tcp_way> ways = ways_for(ends);
          if (ways.empty() || ways.front().to.is_link_local() != link_local) continue;
          const bool both_free =
              !matched(here, &pairing::local) && !matched(there, &pairing::remote);
          ends.likely = both_free && !link_local;
          if (both_free || !link_local) found.push_back(std::move(ends));
        }
      }
    }
    return found;
  }

  task<std::unique_ptr<lane>> dial(record_socket& control, const pairing& ends) override {
    return answer(control, ends);
  }

  task<std::unique_ptr<lane>> answer(record_socket& control, const pairing& /*ends*/) override {
    co_return std::make_unique<tcp_lane>(*loop_, control.socket()->release());
  }

  static endpoint endpoint_for(const network_interface& interface) {
    record_writer details;
    const std::size_t count = std::min<std::size_t>(interface.subnets.size(), max_addresses);
    details.put(static_cast<std::uint8_t>(count));
    for (std::size_t i = 0; i < count; ++i) details.put(interface.subnets[i]);
    return {lane_kind::tcp, interface.name, 0, interface.name, details.data()};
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

  static network_interface interface_of(const endpoint& end) {
    record_reader details(end.details);
    network_interface interface{end.name, {}};
    interface.subnets.resize(details.get<std::uint8_t>("count of addresses", max_addresses));
    for (subnet& each : interface.subnets) each = details.get<subnet>("address");
    return interface;
  }

  /// The peer's addresses that are on the local interface's link, without ports, best first.
  [[gnu::cold]] static std::vector<tcp_way> ways_for(const pairing& ends) {
    const network_interface here = interface_of(ends.local);
    std::vector<tcp_way> ways;
    for (const subnet& far : interface_of(ends.remote).subnets) {
      // Every Docker host has the same bridge address, which would lead back to ourselves.
      if (here.owns(far.host)) return {};
      const auto near = std::find_if(here.subnets.begin(), here.subnets.end(),
                                     [&](const subnet& own) { return own.contains(far.host); });
      if (near == here.subnets.end() || near->address().is_v4() != far.address().is_v4()) continue;
      const bool scoped = far.address().is_link_local() && !far.address().is_v4();
      const std::uint32_t scope = scoped ? ::if_nametoindex(here.name.c_str()) : 0;
      ways.push_back(
          {here.name, socket_address(near->host, 0, scope), socket_address(far.host, 0, scope)});
    }
    // Link-local addresses come last, and IPv6 ones first among them, because only those are routed
    // correctly when there are several cables.
    const auto rank = [](const tcp_way& way) {
      return way.to.is_link_local() ? 2 + int{way.to.is_v4()} : int{!way.to.is_v4()};
    };
    insertion_sort(ways, [&](const auto& a, const auto& b) { return rank(a) < rank(b); });
    if (ways.size() > max_ways) ways.resize(max_ways);
    return ways;
  }

 private:
  static constexpr std::uint8_t max_addresses = 16;
  static constexpr std::size_t max_ways = 3;

  event_loop* loop_;
};

inline constexpr lane_kind_traits tcp_traits{
    .kind = lane_kind::tcp,
    .transport_of = transport_service<tcp_transport>,
    .name_syntax = "INTERFACE",
};

[[gnu::cold]] inline task<shared_socket> connect_by(event_loop& loop, const tcp_way& way,
                                                    std::uint16_t port) {
  descriptor socket = open_socket(way.to.family());
  avoid_pacing(socket.get());
  if (!way.interface.empty()) bind_to_interface(socket.get(), way.interface);
  if (const int number = way.from ? try_bind(socket.get(), *way.from) : 0; number != 0) {
    throw system_failure(number, concat("cannot bind to ", way.from->host_text()));
  }
  return connect_socket(loop, std::move(socket), way.to.with_port(port));
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
