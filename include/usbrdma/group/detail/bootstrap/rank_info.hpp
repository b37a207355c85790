#pragma once

// What ranks tell each other while their group forms.

#include <cstdint>
#include <string>
#include <vector>

#include <usbrdma/core/detail/record.hpp>
#include <usbrdma/group/topology.hpp>
#include <usbrdma/io/detail/net/interfaces.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The version of all that ranks exchange after their `rank_info`: collectives, notices and `sync`.
inline constexpr std::uint32_t group_version = 2;

inline error group_version_mismatch(std::string_view who, std::uint32_t version) {
  return {errc::version_mismatch,
          concat(who, " forms groups by version ", version, ", and this rank by version ",
                 group_version, ": run the same release of usbrdma on both")};
}

inline constexpr std::size_t max_subnets = 256;
inline constexpr std::size_t longest_problem = 2048;

/// Who a rank is, and where it listens.
struct rank_info {
  static rank_info decode(std::string data) {
    record_reader fields(std::move(data));
    rank_info found;
    found.where.host = printable(fields.get_text("host"));
    found.where.name = printable(fields.get_text("name"));
    found.where.machine = fields.get_text("machine");
    found.id = fields.get_text("id", 1024);
    found.join_id = fields.get<std::uint64_t>("join id");
    found.port = fields.get<std::uint16_t>("port");
    found.local = fields.get<std::uint8_t>("local") != 0;
    found.routed = fields.get<socket_address::octets>("routed address");
    found.subnets.resize(fields.get<std::uint32_t>("address count", max_subnets));
    for (subnet& each : found.subnets) each = fields.get<subnet>("address");
    const std::uint32_t version = fields.at_end() ? 1 : fields.get<std::uint32_t>("version");
    if (version == group_version) return found;
    throw group_version_mismatch(found.where.name, version);
  }

  std::string encode() const {
    record_writer fields;
    fields.put(where.host).put(where.name).put(where.machine).put(id).put(join_id).put(port);
    fields.put(static_cast<std::uint8_t>(local)).put(routed);
    fields.put(static_cast<std::uint32_t>(subnets.size()));
    for (const subnet& each : subnets) fields.put(each);
    return fields.put(group_version).data();
  }

  rank_location where;
  std::string id;  ///< The `peer_id` of channels to it.
  std::uint64_t join_id = 0;
  std::uint16_t port = 0;
  bool local = false;               ///< Whether it listens on loopback alone.
  socket_address::octets routed{};  ///< The address by which it reaches its coordinator, or zeros.
  std::vector<subnet> subnets;
};

inline void put_link(record_writer& fields, const link_info& link) {
  fields.put(static_cast<std::uint64_t>(link.rate)).put(link.round_trip.count());
  fields.put(static_cast<std::uint32_t>(link.lanes.size()));
  for (const lane_info& lane : link.lanes) {
    fields.put(lane.name).put(lane.peer_name).put(lane.kind).put(lane.state);
    fields.put(static_cast<std::uint64_t>(lane.rate));
    fields.put(std::chrono::nanoseconds(lane.round_trip).count());
  }
}

inline link_info get_link(record_reader& fields) {
  const auto figure = [&fields](const char* name) {
    return fields.get<std::int64_t>(name, INT64_MAX);
  };
  link_info link;
  link.rate = static_cast<double>(figure("rate"));
  link.round_trip = std::chrono::nanoseconds(figure("round trip"));
  link.lanes.resize(fields.get<std::uint32_t>("lane count", 1024));
  for (lane_info& lane : link.lanes) {
    lane.name = printable(fields.get_text("lane"));
    lane.peer_name = printable(fields.get_text("far end"));
    lane.kind = fields.get("lane kind", last_lane_kind);
    lane.state = fields.get("lane state", lane_state::down);
    lane.rate = static_cast<double>(figure("lane rate"));
    lane.round_trip = std::chrono::nanoseconds(figure("lane round trip"));
  }
  return link;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
