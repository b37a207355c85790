#pragma once

// Picks the interfaces that may lead to another machine from among those of containers and virtual
// machines. A host can have hundreds of these, each with a link-local address, and trying every
// pair of them with a peer's would never end.

#include <algorithm>
#include <string_view>
#include <tuple>
#include <vector>

#include <usbrdma/core/detail/sort.hpp>
#include <usbrdma/io/detail/net/interfaces.hpp>
#include <usbrdma/io/detail/net/link_table.hpp>
#include <usbrdma/io/detail/net/shared_subnets.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Whether it ends in this machine's software. It may still be a container's only way out.
inline bool is_virtual(const link_facts& link, const std::vector<link_facts>& all) noexcept {
  const auto is_software = [](const link_facts& each) {
    return each.kind == "veth" || each.kind == "netkit" || each.kind == "tun";
  };
  if (link.kind != "bridge") return is_software(link);
  return std::ranges::all_of(
      all, [&](const link_facts& each) { return each.master != link.index || is_software(each); });
}

/// The interfaces with the addresses that are worth trying, the likeliest first.
[[gnu::cold]] inline std::vector<network_interface> choose_outward(
    std::vector<network_interface> interfaces, const std::vector<link_facts>& links) {
  // A container runtime names its interfaces alike: cali, lxc, tap, vnet, br-.
  constexpr std::size_t stem_size = 3;
  constexpr std::size_t most_cables_alike = 8;
  struct entry {
    network_interface* interface;
    bool is_virtual;
    bool is_bridge;
    std::size_t alike = 0;
  };
  std::vector<entry> entries;
  for (network_interface& each : interfaces) {
    const auto link = std::ranges::find(links, each.name, &link_facts::name);
    // What arrives at a port goes to its bridge or bond, so the port's own addresses are dead.
    if (link == links.end() || (!link->master_kind.empty() && link->master_kind != "vrf")) continue;
    entries.push_back({&each, is_virtual(*link, links), link->kind == "bridge"});
  }
  for (entry& each : entries) {
    const std::string_view stem = std::string_view(each.interface->name).substr(0, stem_size);
    for (const entry& other : entries) {
      if (other.is_virtual == each.is_virtual && other.interface->name.starts_with(stem))
        ++each.alike;
    }
  }
  const auto rank = [](const entry& each) {
    return std::tuple(each.is_virtual, each.is_virtual && each.is_bridge,
                      each.is_virtual || each.alike > most_cables_alike ? each.alike : 0);
  };
  insertion_sort(entries, [&](const entry& a, const entry& b) { return rank(a) < rank(b); });

  const auto is_link_local = [](const subnet& own) { return own.address().is_link_local(); };
  std::vector<network_interface> chosen;
  for (const entry& each : entries) {
    std::vector<subnet>& subnets = each.interface->subnets;
    const bool serves_guests = each.alike > most_cables_alike ||
                               (each.is_bridge && !std::ranges::all_of(subnets, is_link_local));
    if (each.is_virtual && serves_guests) std::erase_if(subnets, is_link_local);
    if (!subnets.empty()) chosen.push_back(std::move(*each.interface));
  }
  return chosen;
}

/// This machine's. It may block.
inline std::vector<network_interface> outward_interfaces() {
  std::vector<network_interface> interfaces = list_interfaces();
  interfaces = choose_outward(std::move(interfaces), list_links());
  mark_shared_subnets(interfaces);
  return interfaces;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
