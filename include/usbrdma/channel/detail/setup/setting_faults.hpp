#pragma once

// Recognises the routes between interfaces on a shared IPv4 subnet that only a system setting can
// mend. A peer with IPv6 link-local addresses needs none.

#include <algorithm>
#include <optional>
#include <string_view>
#include <vector>

#include <usbrdma/channel/detail/setup/local_endpoints.hpp>
#include <usbrdma/channel/detail/setup/route_table.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

inline std::string_view describe(setting_fault fault) noexcept {
  ensure(fault != setting_fault::none, "there is a fault to describe");
  if (fault == setting_fault::arp_flux) {
    return "it is on one switch and subnet with another interface, and each answers ARP for both, "
           "so only one is used. Set net.ipv4.conf.all.arp_ignore=1 and arp_announce=2 on both "
           "machines, or turn on IPv6";
  }
  return "it shares a subnet with another interface, and strict reverse-path filtering drops what "
         "does not come by the first. Set net.ipv4.conf.all.rp_filter=2 on both machines, or turn "
         "on IPv6";
}

/// Whether the peer's one port has answered ARP both on the interface of `way` and on another. No
/// direct cable can show that.
[[gnu::cold]] inline bool is_on_a_switch_with_another(const route& way, const route_table& table) {
  std::vector<hardware_address> here;
  std::vector<hardware_address> elsewhere;
  for (const route& each : table.all()) {
    if (!each.is_found_interface()) continue;
    const tcp_way& first = each.ways.front();
    if (const std::optional<hardware_address> seen = neighbour_at(first.interface, first.to))
      (first.interface == way.ends.local.name ? here : elsewhere).push_back(*seen);
  }
  return std::ranges::find_first_of(here, elsewhere) != here.end();
}

/// For a route that has no lane, and that has been tried.
[[gnu::cold]] inline setting_fault find_setting_fault(const route& way, const route_table& table) {
  const auto is_v4 = [](const tcp_way& each) { return each.to.is_v4(); };
  if (!way.is_found_interface() || !std::ranges::all_of(way.ways, is_v4))
    return setting_fault::none;
  const subnet_sharing here = interface_of(way.ends.local).sharing;
  const subnet_sharing there = interface_of(way.ends.remote).sharing;
  if ((here.mixes_arp || there.mixes_arp) && is_on_a_switch_with_another(way, table))
    return setting_fault::arp_flux;

  if (!way.is_failing() || table.has_been_up(way)) return setting_fault::none;
  // An end that is in use may simply lead elsewhere than the other, unless that one is known to be
  // filtered.
  if (!table.has_idle_ends(way)) {
    const auto has_filtered_end = [&](const route& other) {
      return other.fault != setting_fault::none && (same_place(other.ends.local, way.ends.local) ||
                                                    same_place(other.ends.remote, way.ends.remote));
    };
    const bool is_filtered = (here.filters_strictly || there.filters_strictly) &&
                             std::ranges::any_of(table.all(), has_filtered_end);
    return is_filtered ? setting_fault::reverse_path_filter : setting_fault::none;
  }
  const std::optional<socket_address> source = source_toward(way.ways.front().to);
  const bool is_certain =
      here.filters_strictly && source && source->host() != way.ways.front().from->host();
  const bool is_probable =
      there.filters_strictly && clock::now() - way.failing_since >= cable_settling_time;
  return is_certain || is_probable ? setting_fault::reverse_path_filter : setting_fault::none;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
