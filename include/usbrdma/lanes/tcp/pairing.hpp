#pragma once

// Describes network interfaces as endpoints, and pairs this side's with the peer's.

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include <usbrdma/core/detail/sort.hpp>
#include <usbrdma/io/detail/net/interfaces.hpp>
#include <usbrdma/lanes/transport.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The interface and the addresses with which to try a TCP connection to the peer.
struct tcp_way {
  std::string interface;  // Empty to follow the routing table.
  std::optional<socket_address> from;
  socket_address to;
  /// Whether the routing table may not lead it through a gateway. Only for IPv4.
  bool stays_on_link = false;
};

inline constexpr std::uint8_t max_offered_addresses = 16;

[[gnu::cold]] inline endpoint endpoint_for(const network_interface& interface) {
  record_writer details;
  const std::size_t count = std::min<std::size_t>(interface.subnets.size(), max_offered_addresses);
  details.put(static_cast<std::uint8_t>(count));
  for (std::size_t i = 0; i < count; ++i) details.put(interface.subnets[i]);
  const auto [is_shared, mixes_arp, filters_strictly] = interface.sharing;
  for (const bool flag : {is_shared, mixes_arp, filters_strictly})
    details.put(static_cast<std::uint8_t>(flag));
  const std::size_t peers = std::min<std::size_t>(interface.peers.size(), max_offered_addresses);
  details.put(static_cast<std::uint8_t>(peers));
  for (std::size_t i = 0; i < peers; ++i) details.put(interface.peers[i]);
  return {lane_kind::tcp, interface.name, 0, interface.name, details.data()};
}

[[gnu::cold]] inline network_interface interface_of(const endpoint& end) {
  record_reader details(end.details);
  network_interface interface{end.name, {}};
  interface.subnets.resize(details.get<std::uint8_t>("count of addresses", max_offered_addresses));
  for (subnet& each : interface.subnets) each = details.get<subnet>("address");
  if (details.at_end()) return interface;  // The first release sends no more.
  auto& [is_shared, mixes_arp, filters_strictly] = interface.sharing;
  for (bool* flag : {&is_shared, &mixes_arp, &filters_strictly})
    *flag = details.get<std::uint8_t>("interface flag") != 0;
  interface.peers.resize(details.get<std::uint8_t>("count of peers", max_offered_addresses));
  for (point_to_point& each : interface.peers) each = details.get<point_to_point>("peer address");
  return interface;
}

/// The addresses of `there` that are on the link of `here`, best first, without ports or scopes.
[[gnu::cold]] inline std::vector<tcp_way> ways_between(const network_interface& here,
                                                       const network_interface& there) {
  constexpr std::size_t max_ways = 3;
  std::vector<tcp_way> ways;
  for (const subnet& far : there.subnets) {
    // Every Docker host has the same bridge address, which would lead back to ourselves.
    if (here.owns(far.host)) return {};
    if (const std::optional<socket_address> near = here.address_toward(far.address()))
      ways.push_back({here.name, near, far.address()});
  }
  // Only IPv6 link-local addresses keep to their interface whatever the routes and the settings of
  // ARP are. So they come first where a subnet is shared, and otherwise first among the link-local.
  const bool is_shared = here.sharing.is_shared || there.sharing.is_shared;
  const auto rank = [is_shared](const tcp_way& way) {
    if (!way.to.is_link_local()) return way.to.is_v4() ? 1 : 2;
    if (way.to.is_v4()) return 4;
    return is_shared ? 0 : 3;
  };
  insertion_sort(ways, [&](const auto& a, const auto& b) { return rank(a) < rank(b); });
  if (ways.size() > max_ways) ways.resize(max_ways);
  return ways;
}

/// Link-local addresses are in one subnet on every link, so they do not say which link it is.
inline bool are_link_local(std::span<const tcp_way> ways) noexcept {
  return std::ranges::all_of(ways, [](const tcp_way& way) { return way.to.is_link_local(); });
}

/// The pairs of interfaces that have a way between them. Those in `joined`, and then those that
/// share a subnet, are matched one to one, and are likely. Pairs with only link-local addresses in
/// common, which are all that a Thunderbolt cable has by default, come last.
[[gnu::cold]] inline std::vector<pairing> pair_interfaces(std::span<const endpoint> local,
                                                          std::span<const endpoint> remote,
                                                          std::span<const pairing> joined) {
  constexpr std::size_t max_guesses = 128;
  enum class evidence : std::uint8_t { lane, subnet, none };
  struct side {
    const endpoint* end;
    network_interface interface;
    bool is_matched = false;
  };
  struct candidate {
    side* here;
    side* there;
    evidence strength;
    bool is_taken = false;
  };
  const auto read = [](std::span<const endpoint> ends) {
    std::vector<side> sides;
    for (const endpoint& end : ends) sides.push_back({&end, interface_of(end)});
    return sides;
  };
  std::vector<side> ours = read(local);
  std::vector<side> theirs = read(remote);
  std::vector<candidate> candidates;
  const auto consider = [&](side& here, side& there) {
    const std::vector<tcp_way> ways = ways_between(here.interface, there.interface);
    if (ways.empty()) return;
    const bool has_lane = std::ranges::any_of(joined, [&](const pairing& wire) {
      return wire.local == *here.end && wire.remote == *there.end;
    });
    const evidence hint = are_link_local(ways) ? evidence::none : evidence::subnet;
    candidates.push_back({&here, &there, has_lane ? evidence::lane : hint});
  };
  // Each side lists its likeliest interfaces first, so all pairs of early ones precede any other.
  for (std::size_t last = 0; last < std::max(ours.size(), theirs.size()); ++last) {
    for (std::size_t i = 0; last < theirs.size() && i < std::min(last, ours.size()); ++i)
      consider(ours[i], theirs[last]);
    for (std::size_t i = 0; last < ours.size() && i < std::min(last + 1, theirs.size()); ++i)
      consider(ours[last], theirs[i]);
  }
  std::vector<pairing> found;
  const auto is_unmatched = [](const candidate& each) {
    return !each.here->is_matched && !each.there->is_matched;
  };
  for (const evidence wanted : {evidence::lane, evidence::subnet}) {
    for (candidate& each : candidates) {
      if (each.strength != wanted || !is_unmatched(each)) continue;
      each.here->is_matched = each.there->is_matched = each.is_taken = true;
      found.push_back({*each.here->end, *each.there->end, true});
    }
  }
  const std::size_t matches = found.size();
  const auto guess = [&](std::size_t limit, auto is_wanted) {
    for (candidate& each : candidates) {
      if (each.is_taken || found.size() - matches >= limit || !is_wanted(each)) continue;
      each.is_taken = true;
      found.push_back({*each.here->end, *each.there->end, false});
    }
  };
  // Pairs with a matched end matter only if that match is wrong, so they cannot take every place.
  const auto shares_subnet = [](const candidate& each) {
    return each.strength == evidence::subnet;
  };
  guess(max_guesses, [](const candidate& each) { return each.strength == evidence::lane; });
  guess(max_guesses / 2, shares_subnet);
  guess(max_guesses, is_unmatched);
  guess(max_guesses, shares_subnet);
  guess(max_guesses, [](const candidate& /*any*/) { return true; });
  return found;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
