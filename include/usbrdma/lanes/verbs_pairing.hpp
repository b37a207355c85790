#pragma once

// Guessing which RDMA port of this machine reaches which of the peer's. Only hints: the handshake
// proves a pairing.

#include <ifaddrs.h>
#include <netinet/in.h>

#include <bit>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <usbrdma/lanes/transport.hpp>
#include <usbrdma/verbs/port.hpp>

namespace usbrdma::detail {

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

/// An IP address or mask in the form of a GID. `filler` is what goes before an IPv4 one.
inline std::optional<verbs::gid> as_gid(const sockaddr* address, std::uint8_t filler) {
  verbs::gid value{};
  if (address != nullptr && address->sa_family == AF_INET6) {
    std::memcpy(value.data(), &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr, 16);
    return value;
  }
  if (address == nullptr || address->sa_family != AF_INET) return std::nullopt;
  value.fill(filler);
  value[10] = value[11] = 0xff;
  std::memcpy(&value[12], &reinterpret_cast<const sockaddr_in*>(address)->sin_addr, 4);
  return value;
}

/// The prefix of the interface address that `row` was made from, or else the usual one.
inline std::uint8_t prefix_of(const gid_entry& row, const ifaddrs* addresses) {
  for (const ifaddrs* each = addresses; each != nullptr; each = each->ifa_next) {
    const std::optional<verbs::gid> mask = as_gid(each->ifa_netmask, 0xff);
    if (!mask || as_gid(each->ifa_addr, 0) != row.value) continue;
    int bits = 0;
    for (const std::uint8_t part : *mask) bits += std::popcount(part);
    return static_cast<std::uint8_t>(bits);
  }
  return row.kind == gid_kind::ipv4 ? 96 + 24 : 64;
}

inline port_offer offer_of(const port_facts& facts) {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) first = nullptr;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> addresses(first, ::freeifaddrs);
  port_offer offer{facts.info.usb4, facts.cable, facts.usb4.near, facts.usb4.far, {}};
  for (const gid_entry& row : facts.gids) {
    if (offer.gids.size() == port_offer::max_gids) break;
    offer.gids.push_back({row.value, row.kind, prefix_of(row, addresses.get())});
  }
  return offer;
}

inline bool on_link(const gid_offer& one, const gid_offer& other) noexcept {
  if (one.kind != other.kind) return false;
  if (one.kind == gid_kind::roce_v1)
    return true;  // It is not routed, so it is on the link or lost.
  int shared = 0;
  for (std::size_t i = 0; i < one.value.size() && shared == static_cast<int>(8 * i); ++i) {
    shared += std::countl_zero(static_cast<std::uint8_t>(one.value.at(i) ^ other.value.at(i)));
  }
  return shared >= std::max(one.prefix, other.prefix);
}

/// Positions in the two sides' lists of GIDs.
struct gid_choice {
  std::size_t dialler = 0;
  std::size_t answerer = 0;
};

/// The best two GIDs that can talk. Both sides work it out, and come to the same.
inline std::optional<gid_choice> choose_gids(const port_offer& dialler,
                                             const port_offer& answerer) {
  if (dialler.usb4 != answerer.usb4 || dialler.gids.empty() || answerer.gids.empty()) return {};
  if (dialler.usb4) return gid_choice{};  // The device chooses the cable, and any GID will do.
  for (std::size_t ours = 0; ours < dialler.gids.size(); ++ours) {
    for (std::size_t theirs = 0; theirs < answerer.gids.size(); ++theirs) {
      if (on_link(dialler.gids[ours], answerer.gids[theirs])) return gid_choice{ours, theirs};
    }
  }
  return std::nullopt;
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

/// How strongly the hints speak for two ports, from the best to the worst.
enum class hint : std::uint8_t { same_cable, same_port, none, impossible };

inline hint hint_for(const port_offer& ours, const port_offer& theirs) {
  const std::optional<gid_choice> choice = choose_gids(ours, theirs);
  if (!choice) return hint::impossible;
  if (ours.usb4) {
    // Rails on two different cables between the same hosts pass the handshake, each direction on
    // its sender's cable. Pulling either would then break both, so the routers have the last word.
    const auto known = [](const port_offer& port) {
      return !port.near.empty() && !port.far.empty();
    };
    if (!known(ours) || !known(theirs)) return hint::none;
    return ours.near == theirs.far && ours.far == theirs.near ? hint::same_cable : hint::impossible;
  }
  const gid_offer& own = ours.gids[choice->dialler];
  if (own.value == theirs.gids[choice->answerer].value) return hint::same_port;
  return own.kind <= gid_kind::ipv6 ? hint::same_cable : hint::none;
}

/// An offered endpoint, understood.
struct offered_port {
  const endpoint* place;
  port_offer offer;
  /// Its place among the ports of its cable.
  std::size_t rail = 0;
  bool taken = false;
};

inline std::vector<offered_port> read_offers(std::span<const endpoint> places) {
  std::vector<offered_port> ports;
  for (const endpoint& place : places) {
    try {
      record_reader details(place.details);
      offered_port port{&place, port_offer::read(details)};
      for (const offered_port& earlier : ports)
        port.rail += earlier.offer.cable == port.offer.cable;
      ports.push_back(std::move(port));
    } catch (const error& malformed) {
      log(log_level::info, "ignoring the offer of ", quote(place.name), ": ", malformed.what());
    }
  }
  return ports;
}

/// Pairs rail with rail, so that a USB4 cable gets one queue pair for each. No port is in more than
/// one likely pairing.
inline std::vector<pairing> pair_ports(std::span<const endpoint> local,
                                       std::span<const endpoint> remote) {
  std::vector<offered_port> here = read_offers(local);
  std::vector<offered_port> there = read_offers(remote);
  const auto one_cable = [](const std::vector<offered_port>& ports) {
    return std::ranges::count(ports, 0U, &offered_port::rail) == 1;
  };
  const bool no_choice = one_cable(here) && one_cable(there);
  std::vector<pairing> pairings;
  std::vector<pairing> unlikely;
  for (const hint wanted : {hint::same_cable, hint::same_port, hint::none}) {
    for (offered_port& ours : here) {
      for (offered_port& theirs : there) {
        if (ours.rail != theirs.rail || hint_for(ours.offer, theirs.offer) != wanted) continue;
        const bool likely = (wanted != hint::none || no_choice) && !ours.taken && !theirs.taken;
        if (likely) ours.taken = theirs.taken = true;
        (likely ? pairings : unlikely).push_back({*ours.place, *theirs.place, likely});
      }
    }
  }
  pairings.insert(pairings.end(), unlikely.begin(), unlikely.end());
  return pairings;
}

}  // namespace usbrdma::detail
