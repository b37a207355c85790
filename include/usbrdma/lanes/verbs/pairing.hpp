#pragma once

// Guessing which RDMA port of this machine reaches which of the peer's. Only hints: the handshake
// proves a pairing.

#include <optional>
#include <span>
#include <string>
#include <vector>

#include <usbrdma/core/detail/sort.hpp>
#include <usbrdma/lanes/transport.hpp>
#include <usbrdma/verbs/detail/port_facts.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A GID with the length of its subnet's prefix, out of 128 bits.
struct gid_offer {
  verbs::gid value{};
  gid_kind kind = gid_kind::ipv4;
  std::uint8_t prefix = 0;
};

/// What one side tells the other of a port.
struct port_offer {
  static constexpr std::uint8_t max_gids = 16;

  bool usb4 = false;
  std::string cable;
  /// The routers at the two ends of a USB4 cable, where they are known.
  std::string near;
  std::string far;
  /// In the order of `port_facts::gids`.
  std::vector<gid_offer> gids;

  void write(record_writer& record) const {
    record.put(static_cast<std::uint8_t>(usb4)).put(cable).put(near).put(far);
    record.put(static_cast<std::uint8_t>(gids.size()));
    for (const gid_offer& each : gids) record.put(each.value).put(each.kind).put(each.prefix);
  }

  static port_offer read(record_reader& record) {
    port_offer offer;
    offer.usb4 = record.get<std::uint8_t>("usb4", 1) != 0;
    offer.cable = record.get_text("cable");
    offer.near = record.get_text("near router");
    offer.far = record.get_text("far router");
    offer.gids.resize(record.get<std::uint8_t>("gid count", max_gids));
    for (gid_offer& each : offer.gids) {
      each.value = record.get<verbs::gid>("gid");
      each.kind = record.get<gid_kind>("gid kind", gid_kind::infiniband);
      each.prefix = record.get<std::uint8_t>("gid prefix", 128);
    }
    return offer;
  }
};

inline port_offer offer_of(const port_facts& facts) {
  port_offer offer{facts.info.usb4, facts.cable, facts.usb4.near, facts.usb4.far, {}};
  for (const gid_entry& row : facts.gids) {
    if (offer.gids.size() == port_offer::max_gids) break;
    offer.gids.push_back({row.value, row.kind, row.prefix});
  }
  return offer;
}

/// A port as an endpoint. Its details are the offer, and then the cable's `usb4_plug_order`.
inline endpoint endpoint_of(const port_facts& facts) {
  constexpr std::size_t longest_wire = 256;
  std::string wire;
  for (const std::string& interface : facts.interfaces) {
    if (wire.size() + 1 + interface.size() > longest_wire) break;
    wire += concat(wire.empty() ? "" : " ", interface);
  }
  record_writer details;
  offer_of(facts).write(details);
  details.put(facts.usb4.plug_order);
  return {lane_kind::verbs, facts.info.name, facts.info.port, wire, details.data()};
}

inline bool on_link(const gid_offer& one, const gid_offer& other) noexcept {
  if (one.kind != other.kind) return false;
  if (one.kind == gid_kind::roce_v1)
    return true;  // RoCE v1 is not routed and has no subnets to compare.
  return subnet{one.value, std::max(one.prefix, other.prefix)}.contains(other.value);
}

/// Positions in the two sides' lists of GIDs.
struct gid_choice {
  std::size_t connecting = 0;
  std::size_t accepting = 0;
};

/// The pairs of GIDs that may reach each other, best first. Both sides compute the same list.
inline std::vector<gid_choice> gid_choices(const port_offer& connecting,
                                           const port_offer& accepting) {
  // Few, because each that fails takes half a second, and all are tried before a channel is
  // refused.
  constexpr std::size_t most = 4;
  if (connecting.usb4 != accepting.usb4 || connecting.gids.empty() || accepting.gids.empty())
    return {};
  if (connecting.usb4) return {gid_choice{}};  // The device chooses the cable, and any GID will do.
  std::vector<gid_choice> choices;
  for (std::size_t ours = 0; ours < connecting.gids.size(); ++ours) {
    for (std::size_t theirs = 0; theirs < accepting.gids.size() && choices.size() < most;
         ++theirs) {
      if (on_link(connecting.gids[ours], accepting.gids[theirs])) choices.push_back({ours, theirs});
    }
  }
  return choices;
}

inline std::string gids_text(const port_offer& offer) {
  constexpr std::array kinds{"RoCE v2", "RoCE v2", "RoCE v2", "RoCE v1", "InfiniBand"};
  std::string text;
  for (const gid_offer& each : offer.gids) {
    text += concat(text.empty() ? "" : ", ", gid_text(each.value), " (",
                   offer.usb4 ? "USB4" : kinds.at(static_cast<std::size_t>(each.kind)), ")");
  }
  return text.empty() ? "no GID" : text;
}

/// The evidence that two ports are connected, from the strongest to the weakest.
enum class hint : std::uint8_t { same_cable, same_port, none, impossible };

inline hint hint_for(const port_offer& ours, const port_offer& theirs) {
  const std::vector<gid_choice> choices = gid_choices(ours, theirs);
  if (choices.empty()) return hint::impossible;
  if (ours.usb4) {
    // Rails on two different cables between the same hosts pass the handshake, each direction on
    // its sender's cable. Pulling either would then break both, so the routers' ids decide.
    const auto known = [](const port_offer& port) {
      return !port.near.empty() && !port.far.empty();
    };
    if (!known(ours) || !known(theirs)) return hint::none;
    return ours.near == theirs.far && ours.far == theirs.near ? hint::same_cable : hint::impossible;
  }
  const gid_offer& own = ours.gids[choices.front().connecting];
  if (own.value == theirs.gids[choices.front().accepting].value) return hint::same_port;
  return own.kind <= gid_kind::ipv6 ? hint::same_cable : hint::none;
}

/// The offered endpoints of one cable: a card's port, or the rails of a USB4 cable.
struct offered_cable {
  port_offer offer;
  std::vector<const endpoint*> rails;
  /// See `usb4_plug_order`. Empty if the peer runs the first release, which does not send it.
  std::optional<std::uint32_t> plug_order;
  const offered_cable* partner = nullptr;
};

[[gnu::cold]] inline std::vector<offered_cable> read_offers(std::span<const endpoint> places) {
  std::vector<offered_cable> cables;
  for (const endpoint& place : places) {
    try {
      record_reader details(place.details);
      offered_cable cable{port_offer::read(details), {}, {}};
      if (!details.at_end()) cable.plug_order = details.get<std::uint32_t>("arrival");
      auto known = std::ranges::find(cables, cable.offer.cable,
                                     [](const offered_cable& each) { return each.offer.cable; });
      if (known == cables.end()) known = cables.insert(known, std::move(cable));
      known->rails.push_back(&place);
    } catch (const error& malformed) {
      log(log_level::info, "ignoring the offer of ", quote(place.name), ": ", malformed.what());
    }
  }
  return cables;
}

/// Pairs cable with cable, and then rail with rail, so that each rail gets one queue pair. No cable
/// is in more than one likely pairing.
///
/// Where a host's controllers share one `unique_id`, the routers cannot tell two cables between the
/// same hosts apart, and no handshake can. Their thunderbolt-net interfaces then decide, or else
/// the order in which the cables came up: both hosts see the same, once either has been replugged.
class port_pairing {
 public:
  port_pairing(std::span<const endpoint> local, std::span<const endpoint> remote)
      : here_(read_offers(local)), there_(read_offers(remote)) {
    if (!std::ranges::all_of(there_, [](const auto& each) { return each.plug_order.has_value(); }))
      return;
    for (std::vector<offered_cable>* cables : {&here_, &there_}) {
      insertion_sort(*cables, [](const offered_cable& a, const offered_cable& b) {
        return std::pair(a.plug_order, a.rails.front()) < std::pair(b.plug_order, b.rails.front());
      });
    }
  }

  std::vector<pairing> find(std::span<const pairing> wires) && {
    for (const pairing& wire : wires) {
      for_each_pair([&](offered_cable& ours, offered_cable& theirs, hint strength) {
        const bool joined = ours.offer.usb4 && ours.rails.front()->wire == wire.local.name &&
                            theirs.rails.front()->wire == wire.remote.name;
        if (joined && strength != hint::impossible) try_match(ours, theirs);
      });
    }
    const bool no_choice = here_.size() == 1 && there_.size() == 1;
    for (const hint wanted : {hint::same_cable, hint::same_port, hint::none}) {
      for_each_pair([&](offered_cable& ours, offered_cable& theirs, hint strength) {
        if (strength != wanted || ours.partner == &theirs) return;
        if ((wanted != hint::none || no_choice) && try_match(ours, theirs)) return;
        // If both hosts have equally many cables between these routers, all have been matched, and
        // any other pairing would join two different cables.
        const bool settled = ours.offer.usb4 && wanted == hint::same_cable &&
                             count_alike(here_, ours) == count_alike(there_, theirs);
        if (!settled) add_rails(ours, theirs, false);
      });
    }
    likely_.insert(likely_.end(), unlikely_.begin(), unlikely_.end());
    return std::move(likely_);
  }

 private:
  template <std::invocable<offered_cable&, offered_cable&, hint> Visit>
  void for_each_pair(Visit visit) {
    for (offered_cable& ours : here_) {
      for (offered_cable& theirs : there_) visit(ours, theirs, hint_for(ours.offer, theirs.offer));
    }
  }

  static std::ptrdiff_t count_alike(const std::vector<offered_cable>& all,
                                    const offered_cable& one) {
    return std::ranges::count_if(all, [&](const offered_cable& each) {
      return each.offer.near == one.offer.near && each.offer.far == one.offer.far;
    });
  }

  bool try_match(offered_cable& ours, offered_cable& theirs) {
    if (ours.partner != nullptr || theirs.partner != nullptr) return false;
    ours.partner = &theirs;
    theirs.partner = &ours;
    add_rails(ours, theirs, true);
    return true;
  }

  // Matches rails by number and not by position, since they appear and go one by one, in any order.
  [[gnu::cold]] void add_rails(const offered_cable& ours, const offered_cable& theirs,
                               bool likely) {
    const auto number = [](const endpoint* rail) {
      return usb4_position_of(rail->name).value_or(usb4_position{}).rail;
    };
    const auto variants = static_cast<unsigned>(gid_choices(ours.offer, theirs.offer).size());
    for (const endpoint* near : ours.rails) {
      const auto far = std::ranges::find(theirs.rails, number(near), number);
      if (far == theirs.rails.end()) continue;
      (likely ? likely_ : unlikely_).push_back({*near, **far, likely, ours.offer.cable, variants});
    }
  }

  std::vector<offered_cable> here_;
  std::vector<offered_cable> there_;
  std::vector<pairing> likely_;
  std::vector<pairing> unlikely_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
