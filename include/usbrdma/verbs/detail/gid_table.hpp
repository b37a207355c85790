#pragma once

// GID tables: reading one, and telling which of its rows is likeliest to reach a peer.

#include <arpa/inet.h>
#include <infiniband/verbs.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include <usbrdma/core/detail/sort.hpp>
#include <usbrdma/io/detail/net/interfaces.hpp>
#include <usbrdma/verbs/detail/handle.hpp>
#include <usbrdma/verbs/gid.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// In order of preference. Two GIDs can reach each other only if they are of one kind.
enum class gid_kind : std::uint8_t { ipv4, ipv6, link_local, roce_v1, infiniband };

struct gid_entry {
  verbs::gid value{};
  gid_kind kind = gid_kind::ipv4;
  std::uint8_t index = 0;
  /// The network interface that the row belongs to, if any.
  std::string interface{};
  /// Whether that interface has this address. A row that was made from its MAC address is in the
  /// table even if not, and then no neighbour can resolve it.
  bool owned = false;
  /// The length of the subnet's prefix, out of 128 bits.
  std::uint8_t prefix = 64;
};

/// Fills in `owned` and `prefix`. An address that is not found is given the usual prefix.
inline void find_subnet(gid_entry& row, const std::vector<network_interface>& interfaces) {
  if (row.kind == gid_kind::ipv4) row.prefix = 96 + 24;
  const auto holder = std::ranges::find(interfaces, row.interface, &network_interface::name);
  if (holder == interfaces.end()) return;
  const auto address = std::ranges::find(holder->subnets, row.value, &subnet::host);
  row.owned = address != holder->subnets.end();
  if (row.owned) row.prefix = address->prefix;
}

inline gid_kind gid_kind_of(const verbs::gid& value, std::uint32_t type) {
  if (type == IBV_GID_TYPE_IB) return gid_kind::infiniband;
  if (type == IBV_GID_TYPE_ROCE_V1) return gid_kind::roce_v1;
  const socket_address address(value, 0);
  if (address.is_v4()) return gid_kind::ipv4;
  return address.is_link_local() ? gid_kind::link_local : gid_kind::ipv6;
}

inline std::string gid_text(const verbs::gid& value) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(AF_INET6, value.data(), text.data(), text.size());
  return text.data();
}

/// The rows that `port` has in use, best first. A table has holes, and its rows move when a link
/// flaps. `capacity` bounds the rows of all the device's ports.
inline std::vector<gid_entry> read_gid_table(ibv_context* opened, std::uint8_t port,
                                             std::size_t capacity) {
  std::vector<ibv_gid_entry> table(std::max<std::size_t>(capacity, 1));
  const ssize_t count = ibv_query_gid_table(opened, table.data(), table.size(), 0);
  if (count < 0) throw verbs_failure(opened, "ibv_query_gid_table", static_cast<int>(-count));
  table.resize(static_cast<std::size_t>(count));
  const std::vector<network_interface> interfaces = list_interfaces();
  std::vector<gid_entry> rows;
  for (const ibv_gid_entry& row : table) {
    const verbs::gid value = std::to_array(row.gid.raw);
    // An address vector has one byte for the index.
    if (row.port_num != port || row.gid_index > UINT8_MAX || value == verbs::gid{}) continue;
    const auto index = static_cast<std::uint8_t>(row.gid_index);
    rows.push_back(
        {value, gid_kind_of(value, row.gid_type), index, interface_name(row.ndev_ifindex)});
    find_subnet(rows.back(), interfaces);
  }
  insertion_sort(rows, [](const gid_entry& a, const gid_entry& b) {
    return std::tuple(a.kind, !a.owned, a.index) < std::tuple(b.kind, !b.owned, b.index);
  });
  return rows;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
