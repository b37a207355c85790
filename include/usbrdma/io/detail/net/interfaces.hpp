#pragma once

// Lists this machine's network interfaces and their subnets.

#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <usbrdma/io/detail/net/address.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// An address of an interface, with the length of its subnet's prefix in the mapped form.
struct subnet {
  socket_address address() const { return {host, 0}; }

  bool contains(const socket_address::octets& other) const noexcept {
    for (unsigned bit = 0; bit < std::min<unsigned>(prefix, 128); ++bit) {
      if (((host[bit / 8] ^ other[bit / 8]) & (0x80U >> (bit % 8))) != 0) return false;
    }
    return true;
  }

  bool covers(const socket_address& other) const noexcept {
    return contains(other.host()) && address().is_v4() == other.is_v4();
  }

  /// Whether this is an IPv6 link-local address, which does not identify the cable that it is on.
  bool is_scoped() const noexcept { return !address().is_v4() && address().is_link_local(); }

  socket_address::octets host{};
  std::uint8_t prefix = 0;
};

/// An address that was added with `peer`, which reaches `far` and not its own subnet.
struct point_to_point {
  socket_address::octets own{};
  subnet far;
};

/// What follows from an interface's being on one subnet with another of its machine.
struct subnet_sharing {
  bool is_shared = false;
  /// With `arp_ignore` at 0, it answers ARP requests for the other's address too.
  bool mixes_arp = false;
  /// With `rp_filter` at 1, it drops what the routing table would answer through the other.
  bool filters_strictly = false;
};

struct network_interface {
  bool owns(const socket_address::octets& host) const {
    return std::any_of(subnets.begin(), subnets.end(),
                       [&](const subnet& own) { return own.host == host; });
  }

  /// Its own address on the subnet of `far`, if it has one.
  std::optional<socket_address> address_toward(const socket_address& far) const {
    for (const subnet& own : subnets) {
      if (own.covers(far)) return own.address();
    }
    for (const point_to_point& link : peers) {
      if (link.far.covers(far)) return socket_address(link.own, 0);
    }
    return std::nullopt;
  }

  std::string name;
  std::vector<subnet> subnets;
  std::vector<point_to_point> peers{};
  subnet_sharing sharing{};
};

inline subnet subnet_of(const ifaddrs& entry) {
  const socket_address address(*entry.ifa_addr);
  const socket_address mask(*entry.ifa_netmask);
  int prefix = address.is_v4() ? 96 - 16 : 0;  // The mapped form of a mask has 16 ones of its own.
  for (const std::uint8_t octet : mask.host()) prefix += std::popcount(octet);
  return {address.host(), static_cast<std::uint8_t>(prefix)};
}

/// The interfaces that are up and have an address, except the loopback.
inline std::vector<network_interface> list_interfaces() {
  ifaddrs* first = nullptr;
  check(::getifaddrs(&first), "cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  std::vector<network_interface> found;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_netmask == nullptr) continue;
    if (entry->ifa_addr->sa_family != AF_INET && entry->ifa_addr->sa_family != AF_INET6) continue;
    if ((entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) continue;
    const std::string name(split(entry->ifa_name, ':').front());  // Drops an alias suffix.
    auto at = std::find_if(found.begin(), found.end(),
                           [&](const auto& each) { return each.name == name; });
    if (at == found.end()) at = found.insert(at, {name, {}});
    const subnet own = at->subnets.emplace_back(subnet_of(*entry));
    // Without a peer, this field has the address itself or its subnet's broadcast address.
    const sockaddr* far = entry->ifa_dstaddr;
    if (far != nullptr && far->sa_family == entry->ifa_addr->sa_family &&
        !own.covers(socket_address(*far))) {
      at->peers.push_back({own.host, {socket_address(*far).host(), own.prefix}});
    }
  }
  return found;
}

/// The name of the interface that has `address`, or "ip" if there is none.
inline std::string interface_with(const socket_address& address) {
  if (address.is_loopback()) return "lo";
  for (const network_interface& each : list_interfaces()) {
    if (each.owns(address.host())) return each.name;
  }
  return "ip";
}

/// The name of the interface with `index`, or nothing if there is none.
inline std::string interface_name(unsigned index) {
  std::array<char, IF_NAMESIZE> name{};
  return index != 0 && ::if_indextoname(index, name.data()) != nullptr ? name.data() : "";
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
