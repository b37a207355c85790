#pragma once

// Interfaces of one machine that are on the same subnet, as all with a 169.254/16 address are. The
// routing table sends everything through the first, so a socket must be bound to use another.

#include <net/if_arp.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <string>
#include <vector>

#include <usbrdma/io/detail/descriptor.hpp>
#include <usbrdma/io/detail/net/interfaces.hpp>
#include <usbrdma/memory/numa.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The value in force for one of `net.ipv4.conf`, which is the greater of two. Zero if unknown.
[[gnu::cold]] inline int ipv4_setting(const std::string& interface, const char* name) {
  const auto read = [name](const std::string& folder) {
    const auto text = read_attribute(concat("/proc/sys/net/ipv4/conf/", folder, "/", name));
    return parse_number<int>(text.value_or("")).value_or(0);
  };
  return std::max(read("all"), read(interface));
}

/// Fills in the `sharing` of each. It may block.
[[gnu::cold]] inline void mark_shared_subnets(std::vector<network_interface>& interfaces) {
  std::vector<std::pair<network_interface*, subnet>> reached;
  for (network_interface& each : interfaces) {
    for (const subnet& own : each.subnets) {
      if (!own.is_scoped() && own.prefix < 128) reached.emplace_back(&each, own);
    }
    for (const point_to_point& link : each.peers) reached.emplace_back(&each, link.far);
  }
  for (const auto& one : reached) {
    const auto is_alike = [&one](const auto& other) {
      return other.first != one.first && other.second.prefix == one.second.prefix &&
             other.second.covers(one.second.address());
    };
    if (std::ranges::none_of(reached, is_alike)) continue;
    network_interface& shared = *one.first;
    shared.sharing.is_shared = true;
    if (!one.second.address().is_v4()) continue;
    shared.sharing.mixes_arp = ipv4_setting(shared.name, "arp_ignore") == 0;
    shared.sharing.filters_strictly = ipv4_setting(shared.name, "rp_filter") == 1;
  }
}

using hardware_address = std::array<char, 6>;

/// Who has answered for the IPv4 address `far` on `interface`, if the kernel knows. Nothing is
/// sent.
[[gnu::cold]] inline std::optional<hardware_address> neighbour_at(const std::string& interface,
                                                                  const socket_address& far) {
  const descriptor socket(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  arpreq entry{};
  if (!socket || !far.is_v4() || interface.size() >= sizeof entry.arp_dev) return std::nullopt;
  std::memcpy(&entry.arp_pa, far.to_native().get(), sizeof entry.arp_pa);
  interface.copy(entry.arp_dev, interface.size());
  if (::ioctl(socket.get(), SIOCGARP, &entry) != 0 || (entry.arp_flags & ATF_COM) == 0)
    return std::nullopt;
  hardware_address found{};
  std::memcpy(found.data(), entry.arp_ha.sa_data, found.size());
  return found;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
