#pragma once

// A channel's lanes by name, with their state and statistics across reconnections.

#include <algorithm>
#include <list>
#include <string>
#include <vector>

#include <usbrdma/channel/detail/settings.hpp>
#include <usbrdma/core/detail/sort.hpp>
#include <usbrdma/protocol/reliability/session_set.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

inline bool same_place(const endpoint& left, const endpoint& right) noexcept {
  return left.kind == right.kind && left.name == right.name && left.index == right.index;
}

inline bool same_places(const pairing& left, const pairing& right) noexcept {
  return same_place(left.local, right.local) && same_place(left.remote, right.remote);
}

inline bool shares_wire(const endpoint& end, std::string_view interface) {
  if (end.wire == every_wire) return true;
  return !interface.empty() && std::ranges::count(split(end.wire, ' '), interface) != 0;
}

/// How fast a count of bytes grew between its last two samples.
struct sampled_rate {
  void sample(std::uint64_t bytes, double elapsed_seconds) noexcept {
    const auto added = static_cast<double>(bytes - std::exchange(total, bytes));
    rate = static_cast<std::uint64_t>(added / elapsed_seconds);
  }

  std::uint64_t total = 0;
  std::uint64_t rate = 0;
};

/// One lane, across all its sessions.
struct lane_record {
  /// Whether users are shown it.
  bool is_listed() const noexcept { return has_been_up && may_carry; }

  pairing ends;
  lane_info info;                // Its counts cover the sessions that have ended.
  std::uint32_t session_id = 0;  // Its current session, or 0.
  bool proven = false;           // Whether that session has come up.
  bool has_been_up = false;
  bool may_carry = true;           // False for TCP that either side allows only for control.
  time_point warned_down = never;  // When a warning said that it is down, unless it is back.
  sampled_rate sending;
  sampled_rate receiving;
};

/// What a channel knows of its lanes beyond the engine: names, history, and which are spares.
class lane_table {
 public:
  static constexpr std::size_t max_lanes = 256;

  std::list<lane_record>& all() noexcept { return records_; }

  lane_record* find(std::uint32_t session_id) noexcept {
    const auto at = std::find_if(records_.begin(), records_.end(), [&](const lane_record& each) {
      return each.session_id == session_id;
    });
    return at == records_.end() ? nullptr : &*at;
  }

  const lane_record* find(const pairing& ends) const noexcept {
    const auto at = std::find_if(records_.begin(), records_.end(), [&](const lane_record& each) {
      return same_places(each.ends, ends);
    });
    return at == records_.end() ? nullptr : &*at;
  }

  lane_record& record_for(const pairing& ends) {
    std::size_t same_name_count = 0;
    for (lane_record& each : records_) {
      if (same_places(each.ends, ends)) return each;
      if (each.ends.local.kind == ends.local.kind && each.ends.local.name == ends.local.name)
        ++same_name_count;
    }
    if (records_.size() == max_lanes)
      throw error(errc::limit_exceeded, "a channel has at most 256 lanes");
    lane_record& added = records_.emplace_back();
    added.info.kind = ends.local.kind;
    added.info.name = lane_name(ends.local);
    if (same_name_count > 0) added.info.name += concat("#", same_name_count + 1);
    added.ends = ends;
    return added;
  }

  /// Two kinds of lane on one wire share its bandwidth, so the slower kind is kept as a spare.
  lane_state state_for(const lane_record& record) const noexcept {
    if (!record.proven) return lane_state::down;
    const auto outranks = [&](const lane_record& other) {
      return other.proven && rank_of(other.info.kind) < rank_of(record.info.kind) &&
             shares_wire(other.ends.local, record.ends.local.wire);
    };
    return std::any_of(records_.begin(), records_.end(), outranks) ? lane_state::spare
                                                                   : lane_state::up;
  }

  bool any_carries() const noexcept {
    return std::any_of(records_.begin(), records_.end(),
                       [](const lane_record& each) { return each.proven && each.may_carry; });
  }

  static void add_session_stats(lane_info& info, const lane_session& session) noexcept {
    const lane_metrics& metrics = session.metrics();
    const rate_estimator& busier = metrics.inbound.delivered() > metrics.outbound.delivered()
                                       ? metrics.inbound
                                       : metrics.outbound;
    if (busier.delivered() > 0) info.rate = busier.rate();
    if (metrics.latency.is_measured()) info.round_trip = metrics.latency.value();
    info.bytes_sent += metrics.bytes_sent;
    info.bytes_received += metrics.bytes_received;
  }

  /// A lane's `lane_info` without the names, which would allocate.
  static lane_info measure(const lane_record& record, const session_set& sessions) noexcept {
    const lane_info& past = record.info;
    lane_info info{.name = {},
                   .peer_name = {},
                   .kind = past.kind,
                   .state = past.state,
                   .rate = past.rate,
                   .round_trip = past.round_trip,
                   .bytes_sent = past.bytes_sent,
                   .bytes_received = past.bytes_received,
                   .recoveries = past.recoveries};
    if (const lane_session* session = record.proven ? sessions.find(record.session_id) : nullptr)
      add_session_stats(info, *session);
    return info;
  }

  static lane_info describe(const lane_record& record, const session_set& sessions) {
    lane_info info = measure(record, sessions);
    info.name = record.info.name;
    info.peer_name = record.info.peer_name;
    return info;
  }

  std::vector<lane_info> describe(const session_set& sessions) const {
    std::vector<lane_info> lanes;
    for (const lane_record& record : records_) {
      if (record.is_listed()) lanes.push_back(describe(record, sessions));
    }
    insertion_sort(lanes, [](const lane_info& a, const lane_info& b) { return a.name < b.name; });
    return lanes;
  }

 private:
  std::list<lane_record> records_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
