#pragma once

// How one rank finds a first connection to another. The channel then finds the other lanes itself.

#include <net/if.h>
#include <sys/stat.h>

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include <usbrdma/channel/connect.hpp>
#include <usbrdma/channel/listener.hpp>
#include <usbrdma/io/detail/net/outward_interfaces.hpp>
#include <usbrdma/io/detail/net/race.hpp>
#include <usbrdma/memory/numa.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// This machine's interfaces. One keeps its scoped addresses only if it has no subnet of its own.
inline std::vector<network_interface> useful_interfaces() {
  std::vector<network_interface> all = outward_interfaces();
  for (network_interface& each : all) {
    if (each.sharing.is_shared || std::ranges::all_of(each.subnets, &subnet::is_scoped)) continue;
    std::erase_if(each.subnets, [](const subnet& own) { return own.is_scoped(); });
  }
  return all;
}

/// The addresses among `theirs` that may lie on a link of ours, the likeliest first.
inline std::vector<socket_address> neighbouring(std::span<const network_interface> ours,
                                                std::span<const subnet> theirs,
                                                std::uint16_t port) {
  std::vector<socket_address> found;
  for (const bool scoped : {false, true}) {
    for (const subnet& far : theirs) {
      // Container bridges have the same address on every machine.
      const auto owns = [&far](const network_interface& near) { return near.owns(far.host); };
      if (far.is_scoped() != scoped || std::ranges::any_of(ours, owns)) continue;
      for (const network_interface& near : ours) {
        if (!near.address_toward(far.address())) continue;
        const socket_address address(far.host, port,
                                     scoped ? ::if_nametoindex(near.name.c_str()) : 0);
        if (std::ranges::count(found, address) == 0) found.push_back(address);
      }
    }
  }
  return found;
}

/// A text that is equal for processes that share a kernel and a network namespace.
inline std::string machine_identity(std::string_view host_name) {
  const std::string boot = read_attribute("/proc/sys/kernel/random/boot_id").value_or("");
  struct stat network{};
  if (::stat("/proc/thread-self/ns/net", &network) != 0) network.st_ino = 0;
  return concat(boot.empty() ? host_name : std::string_view(boot), "/", network.st_ino);
}

/// The address for listening on every interface, with IPv6 too where the kernel has it.
inline std::string wildcard_address(std::uint16_t port) {
  return concat(kernel_has_ipv6() ? "[::]:" : "0.0.0.0:", port);
}

/// Whether `failure` is the peer's own answer, which would be the same at any of its addresses.
inline bool is_refusal(const error& failure) {
  return failure.code() == errc::no_lane || failure.code() == errc::authentication_failed ||
         failure.code() == errc::version_mismatch || failure.code() == errc::invalid_argument;
}

/// Opens a channel to the first of a rank's addresses that answers. If `peer_id` is not empty, a
/// process that answers with another id counts as a failed attempt.
inline task<channel> connect_to_rank(context& owner, const std::vector<socket_address>& addresses,
                                     const channel_options& options, std::string_view peer_id) {
  const auto connect_at = [&owner, &options, peer_id](socket_address at) -> task<channel> {
    const std::string address = at.text();
    channel link = co_await connect(owner, address, options);
    if (peer_id.empty() || link.peer_id() == peer_id) co_return link;
    throw error(errc::connection_refused, concat(address, " belongs to ", link.peer_id()));
  };
  // Most link-local addresses are on another cable, and stay silent. All are tried within a second.
  const duration delay =
      duration(std::chrono::seconds(1)) / std::max<std::size_t>(addresses.size(), 5);
  return race_addresses(addresses, delay, connect_at, is_refusal);
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
