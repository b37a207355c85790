#pragma once

// The connecting side's routes to a peer, and the rules for which of them should have a lane.

#include <algorithm>
#include <list>
#include <vector>

#include <usbrdma/channel/detail/setup/route.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class route_table {
 public:
  explicit route_table(connection& channel) : channel_(&channel) {}

  std::list<route>& all() noexcept { return routes_; }
  const std::list<route>& all() const noexcept { return routes_; }

  const lane_record* lane_on(const route& way) const noexcept {
    return channel_->lanes().find(way.ends);
  }

  bool is_open(const route& way) const noexcept {
    const lane_record* lane = lane_on(way);
    return lane != nullptr && lane->session_id != 0;
  }

  bool has_been_up(const route& way) const noexcept {
    const lane_record* lane = lane_on(way);
    return lane != nullptr && lane->has_been_up;
  }

  /// Whether no lane, other than one to a given address, uses either of its ends.
  bool has_idle_ends(const route& way) const noexcept {
    return !is_in_use(way.ends.local, &pairing::local) &&
           !is_in_use(way.ends.remote, &pairing::remote);
  }

  /// Adds a route to an address that the user gave, or that stands in for one. It follows the
  /// routing table, which now leads through `way.interface`, unless the filter confines it there.
  [[gnu::cold]] route& add_given(const tcp_way& way) {
    route& added = routes_.emplace_back();
    const auto index = ++given_count_;
    added.ends = {control_transport::dialled_endpoint(way.interface, index),
                  control_transport::dialled_endpoint("", index), true};
    added.ways = {{{}, {}, way.to}};
    if (filter().confines_to(way.interface)) added.ways.front().interface = way.interface;
    added.was_given = true;
    return added;
  }

  /// Makes sure of a route to the subnet of `way` that is bound to no interface, and so takes
  /// packets from any. Returns it if it is new. There is none if the routing table would take it
  /// through an interface that the filter rules out.
  [[gnu::cold]] route* fall_back_from(const route& way) {
    const network_interface here = interface_of(way.ends.local);
    if (filter().confines_to(here.name) && !is_routed_by_an_end(way.ways.front().to))
      return nullptr;
    const auto unbind = [](tcp_way& given) { given = {{}, {}, given.to, true}; };
    for (route& each : routes_) {
      if (!each.was_given || !here.address_toward(each.ways.front().to)) continue;
      if (!each.ways.front().interface.empty()) unbind(each.ways.front());
      each.was_replaced = false;
      return nullptr;
    }
    route& added = add_given(way.ways.front());
    unbind(added.ways.front());
    return &added;
  }

  /// Whether a route is still of use. One that has worked stays when it is no longer offered, since
  /// the peer's note that it is back might have no other route to arrive by.
  bool is_kept(const route& way) const noexcept {
    const auto takes_over = [&](const route& other) {
      return other.offered && other.is_found_interface() && other.shares_address_with(way);
    };
    return way.offered || is_open(way) ||
           (has_been_up(way) && std::ranges::none_of(routes_, takes_over));
  }

  /// Its heartbeat connection may survive, so a later route between the same ends takes that over.
  [[gnu::cold]] void remove(const route& way) {
    std::erase_if(removed_, [](const route& each) { return each.heartbeat.connection.expired(); });
    if (!way.heartbeat.connection.expired()) removed_.push_back(way);
    routes_.remove_if([&](const route& each) { return &each == &way; });
  }

  /// Once for each session of its lane: forgets a heartbeat connection on another interface.
  [[gnu::cold]] void check_heartbeat(route& way) const noexcept {
    if (!is_open(way)) return;
    const std::uint32_t session = lane_on(way)->session_id;
    if (std::exchange(way.heartbeat.checked_session, session) == session) return;
    if (way.heartbeat.interface_index != way.interface_index()) way.heartbeat.connection.reset();
  }

  /// Whether to dial a route that has no lane.
  bool is_wanted(const route& way) const noexcept {
    if (way.was_given) return needs_own_lane(way);
    if (way.fault != setting_fault::none) return !channel_->lanes().any_carries();
    if (way.is_exclusive()) {
      return !any_conflicting(way, [this](const route& other) { return is_open(other); }) &&
             !waits_for_others(way);
    }
    return way.ends.likely || !is_in_use(way.ends.local, &pairing::local) ||
           !is_in_use(way.ends.remote, &pairing::remote);
  }

  /// Whether a route that is not wanted now may be, once the attempts of others are over.
  ///
  /// An exclusive end has one lane and one handshake at a time, and its likely route goes first.
  bool waits_for_others(const route& way) const noexcept {
    if (way.was_given) {
      return std::ranges::any_of(routes_, [](const route& other) {
        return !other.was_given && !other.ways.empty() && other.ends.likely && !other.tried;
      });
    }
    if (is_guess(way) && !has_been_up(way)) {
      const auto is_dialling = [](const route& other) { return other.opening && is_guess(other); };
      // On a switch every pairing works, and two lanes on one port only get in each other's way.
      const auto goes_first = [](const route& other) { return is_expected(other) && !other.tried; };
      return std::ranges::count_if(routes_, is_dialling) >= max_guesses_at_once ||
             any_conflicting(way, goes_first);
    }
    const auto has_lane = [this](const route& other) { return is_open(other); };
    return way.is_exclusive() && any_conflicting(way, [&](const route& other) {
             const bool goes_first = is_expected(other) && !is_expected(way) &&
                                     (!other.is_failing() || !other.tried) && !is_open(other) &&
                                     !any_conflicting(other, has_lane);
             return other.opening || goes_first;
           });
  }

  /// The ways for a handshake that may take any: those that have a lane now, or else the given
  /// ones.
  [[gnu::cold]] std::vector<tcp_way> any_ways() const {
    std::vector<tcp_way> ways;
    for (const bool open : {true, false}) {
      for (const route& each : routes_) {
        if (open ? is_open(each) : each.was_given && !is_open(each))
          ways.insert(ways.end(), each.ways.begin(), each.ways.end());
      }
    }
    return ways;
  }

  /// Brings the routes in line with both sides' endpoints, and returns those that are new.
  [[gnu::cold]] std::vector<route*> update(const std::vector<endpoint>& local,
                                           const std::vector<endpoint>& remote) {
    const auto pair_kind = [&](lane_kind kind, std::span<const pairing> wires) {
      const std::vector<endpoint> here = of_kind(local, kind);
      if (here.empty()) return std::vector<pairing>();
      return transport_for(channel_->loop(), kind).pair(here, of_kind(remote, kind), wires);
    };
    std::vector<pairing> open;
    for (const lane_record& lane : channel_->lanes().all()) {
      if (lane.proven) open.push_back(lane.ends);
    }
    const std::vector<pairing> interfaces = without_idle_guesses(pair_kind(control_kind, open));
    const std::vector<pairing> wires = joined_wires(interfaces);
    std::vector<route*> fresh;
    for (route& each : routes_) {
      // The failures of a cable that was out do not count against it when it is back.
      if (!std::exchange(each.offered, each.was_given)) each.failing_since = never;
    }
    for (const lane_kind_traits& each : lane_kinds) {
      for (const pairing& ends :
           each.kind == control_kind ? interfaces : pair_kind(each.kind, wires)) {
        route* known = find(ends);
        if (known == nullptr && routes_.size() >= (ends.likely ? max_routes : max_routes / 2))
          continue;
        if (known == nullptr) {
          fresh.push_back(known = &routes_.emplace_back());
          known->heartbeat = take_heartbeat_left_at(ends);
        }
        if (each.kind == control_kind) known->ways = control_transport::ways_for(ends);
        if (known->ends.local != ends.local || known->ends.remote != ends.remote) {
          known->mtu = 0;
          known->fault = setting_fault::none;
          known->variant = 0;
          known->first_variant_works = false;
        }
        known->ends = ends;
        known->offered = true;
      }
    }
    return fresh;
  }

  /// Ends the lanes whose exclusive ends are now paired otherwise. Such a lane works, with each
  /// direction on another USB4 cable, but would be lost with either.
  [[gnu::cold]] void close_crossed_lanes() noexcept {
    for (const route& way : routes_) {
      if (way.offered || !way.is_exclusive() || !is_open(way)) continue;
      if (!any_conflicting(way, is_expected)) continue;
      for (route& other : routes_) {
        if (share_an_end(way, other)) other.failing_since = never;  // So that they go first.
      }
      channel_->protocol().fail_session(lane_on(way)->session_id,
                                        "its two ends are on different cables");
    }
  }

  /// Ends the lanes to addresses that a lane between two current interfaces now reaches: those from
  /// before an interface was renamed, and those to a given address. A lane that ARP will soon break
  /// replaces none.
  [[gnu::cold]] void close_replaced_lanes() noexcept {
    for (route& way : routes_) {
      if (way.offered && !way.was_given) continue;
      const auto replaces_it = [&](const route& other) {
        return other.offered && other.is_found_interface() && other.shares_address_with(way) &&
               other.fault != setting_fault::arp_flux && is_open(other) && lane_on(other)->proven;
      };
      if (std::ranges::none_of(routes_, replaces_it)) continue;
      way.was_replaced = true;
      if (!is_open(way)) continue;
      channel_->protocol().fail_session(lane_on(way)->session_id, "another lane has replaced it");
    }
  }

  /// Ends the lanes of which an end's name has passed to another interface. Such a lane may still
  /// work, but would be taken for that of the cable that has the name now.
  [[gnu::cold]] void close_misnamed_lanes(const std::vector<endpoint>& local,
                                          const std::vector<endpoint>& remote) {
    for (route& way : routes_) {
      if (!way.is_found_interface() || !is_open(way)) continue;
      const lane_record& lane = *lane_on(way);
      if (!has_lost_name(lane.ends.local, local) && !has_lost_name(lane.ends.remote, remote))
        continue;
      way.heartbeat = {};
      channel_->protocol().fail_session(lane.session_id, "its interface has been renamed");
    }
  }

 private:
  /// Unlikely routes get half, so that they cannot keep out a cable that is plugged in later.
  static constexpr std::size_t max_routes = 384;
  /// Each holds a descriptor, and a rank has a channel to every other.
  static constexpr std::ptrdiff_t max_guesses_at_once = 16;

  static bool is_guess(const route& way) noexcept {
    return way.is_found_interface() && !way.ends.likely;
  }

  const lane_filter& filter() const noexcept { return channel_->settings().lanes; }

  /// Whether the routing table leads to `far` from an interface that this side offers.
  [[gnu::cold]] bool is_routed_by_an_end(const socket_address& far) const {
    const std::optional<socket_address> source = source_toward(far);
    return source && std::ranges::any_of(routes_, [&](const route& each) {
             return each.is_found_interface() && interface_of(each.ends.local).owns(source->host());
           });
  }

  /// An address that the user gave needs no lane of its own if it is at the end of a cable. But
  /// when no lane is left, it is tried wherever the routing table now leads.
  bool needs_own_lane(const route& given) const noexcept {
    const auto any_to_it = [&](auto holds) {
      return std::ranges::any_of(routes_, [&](const route& other) {
        return !other.was_given && other.shares_address_with(given) && holds(other);
      });
    };
    if (any_to_it([this](const route& other) { return !other.tried || is_open(other); }))
      return false;
    if (!given.was_replaced) return true;
    if (channel_->lanes().any_carries()) return false;
    const std::optional<socket_address> source = source_toward(given.ways.front().to);
    if (!source) return false;
    const auto starts_there = [&](const tcp_way& way) {
      return way.from->host() == source->host();
    };
    return !any_to_it([&](const route& other) {
      return has_been_up(other) && std::ranges::any_of(other.ways, starts_there);
    });
  }

  /// Leaves out the link-local pairings of interfaces that a subnet has paired, unless that pairing
  /// fails, as it does when two cables have changed places at one end.
  [[gnu::cold]] std::vector<pairing> without_idle_guesses(std::vector<pairing> interfaces) {
    const auto is_link_local = [](const pairing& ends) {
      return are_link_local(ways_between(interface_of(ends.local), interface_of(ends.remote)));
    };
    std::vector<pairing> sound;
    for (const pairing& ends : interfaces) {
      if (!ends.likely || is_link_local(ends)) continue;
      const route* way = find(ends);
      if (way == nullptr || is_open(*way) || !way->is_failing()) sound.push_back(ends);
    }
    std::erase_if(interfaces, [&](const pairing& ends) {
      const auto takes_an_end = [&](const pairing& other) {
        return same_place(other.local, ends.local) || same_place(other.remote, ends.remote);
      };
      return !ends.likely && std::ranges::any_of(sound, takes_an_end) && is_link_local(ends);
    });
    return interfaces;
  }

  /// Whether an interface among `current` has the name of `end`, and none of its addresses.
  [[gnu::cold]] static bool has_lost_name(const endpoint& end,
                                          const std::vector<endpoint>& current) {
    const auto namesake =
        std::ranges::find_if(current, [&](const endpoint& each) { return same_place(each, end); });
    if (namesake == current.end()) return false;
    const network_interface now = interface_of(*namesake);
    return std::ranges::none_of(interface_of(end).subnets,
                                [&](const subnet& own) { return now.owns(own.host); });
  }

  static bool is_expected(const route& way) noexcept { return way.offered && way.ends.likely; }

  static bool share_an_end(const route& one, const route& other) noexcept {
    return &one != &other && (same_place(one.ends.local, other.ends.local) ||
                              same_place(one.ends.remote, other.ends.remote));
  }

  /// Whether `holds` for some other route that shares an end with `way`.
  template <std::predicate<const route&> Predicate>
  bool any_conflicting(const route& way, Predicate holds) const noexcept {
    return std::ranges::any_of(
        routes_, [&](const route& other) { return share_an_end(way, other) && holds(other); });
  }

  bool is_in_use(const endpoint& end, endpoint pairing::* side) const noexcept {
    return std::ranges::any_of(routes_, [&](const route& each) {
      return same_place(each.ends.*side, end) && is_open(each);
    });
  }

  route* find(const pairing& ends) noexcept {
    const auto at = std::ranges::find_if(
        routes_, [&](const route& each) { return same_places(each.ends, ends); });
    return at == routes_.end() ? nullptr : &*at;
  }

  route_heartbeat take_heartbeat_left_at(const pairing& ends) noexcept {
    for (route& each : removed_) {
      if (same_places(each.ends, ends) && !each.heartbeat.connection.expired())
        return std::exchange(each.heartbeat, {});
    }
    return {};
  }

  static std::vector<endpoint> of_kind(std::vector<endpoint> ends, lane_kind kind) {
    std::erase_if(ends, [kind](const endpoint& end) { return end.kind != kind; });
    return ends;
  }

  /// The pairs of interfaces that a lane joins now, and then those that one can be expected to.
  [[gnu::cold]] std::vector<pairing> joined_wires(const std::vector<pairing>& interfaces) {
    std::vector<pairing> proven;
    std::vector<pairing> expected;
    for (const pairing& ends : interfaces) {
      const route* way = find(ends);
      if (way != nullptr && is_open(*way)) {
        proven.push_back(ends);
      } else if (way == nullptr ? ends.likely
                                : has_been_up(*way) || (ends.likely && !way->is_failing())) {
        expected.push_back(ends);
      }
    }
    proven.insert(proven.end(), expected.begin(), expected.end());
    return proven;
  }

  connection* channel_;
  std::list<route> routes_;
  std::list<route> removed_;
  std::uint32_t given_count_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
