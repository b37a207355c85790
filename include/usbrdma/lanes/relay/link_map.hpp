#pragma once

// What a rank knows of all the links of its group, from each rank's latest report on its own.

#include <algorithm>
#include <cstring>
#include <limits>
#include <span>
#include <vector>

#include <usbrdma/lanes/relay/wire.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::relay {

/// From best to worst. A link has the worse of the states that its two ends report.
enum class link_state : std::uint8_t {
  up,
  away,    // It has no lane, but heartbeats show that the far rank lives and computes.
  down,    // It has no lane or is silent, and may come back.
  lost,    // Its channel has failed.
  exited,  // The far rank's process has ended, or has dropped the channel.
  closed,  // The far rank has closed it.
  absent,  // The two ranks never had a link.
};

using path = std::vector<rank_id>;

/// What it costs to cross the link between each two ranks, or zero if they have none.
using cost_table = std::vector<std::vector<std::uint32_t>>;

class link_map {
 public:
  link_map(cost_table costs, rank_id self) : costs_(std::move(costs)), self_(self) {
    for (const std::vector<std::uint32_t>& row : costs_) {
      report& first = reports_.emplace_back();
      for (const std::uint32_t cost : row)
        first.links.push_back(cost > 0 ? link_state::up : link_state::absent);
    }
  }

  rank_id size() const noexcept { return static_cast<rank_id>(costs_.size()); }
  bool linked(rank_id one, rank_id other) const noexcept { return costs_[one][other] > 0; }
  link_state reported(rank_id by, rank_id far) const noexcept { return reports_[by].links[far]; }

  link_state state(rank_id one, rank_id other) const noexcept {
    return std::max(reported(one, other), reported(other, one));
  }

  /// Whether `rank` has closed the group, and stays only to relay.
  bool has_left(rank_id rank) const noexcept { return reports_[rank].has_left; }

  /// Whether a neighbour saw `rank` exit. To drop one channel looks the same from its far end, but
  /// then `rank` lives to report the end of that link itself.
  bool was_seen_to_exit(rank_id rank) const noexcept {
    for (rank_id witness = 0; witness < size(); ++witness) {
      if (reported(witness, rank) == link_state::exited && !has_ended_link(rank, witness))
        return true;
    }
    return false;
  }

  /// Whether `by` reports that the channel on its link to `far` has ended.
  bool has_ended_link(rank_id by, rank_id far) const noexcept {
    return linked(by, far) && reported(by, far) > link_state::down;
  }

  /// False if that is no change.
  bool set_own(rank_id far, link_state next) noexcept {
    if (std::exchange(reports_[self_].links[far], next) == next) return false;
    ++reports_[self_].version;
    return true;
  }

  void leave() noexcept {
    reports_[self_].has_left = true;
    ++reports_[self_].version;
  }

  cell_header header_for(rank_id origin) const noexcept {
    return {.kind = cell_kind::report,
            .circuit = {origin, reports_[origin].has_left ? rank_id{1} : rank_id{0},
                        reports_[origin].version}};
  }

  const_bytes payload_for(rank_id origin) const noexcept {
    return std::as_bytes(std::span(reports_[origin].links));
  }

  /// Takes a cell of the kind `report`. False if it is no news.
  bool take(const cell_header& header, const_bytes payload) {
    const rank_id origin = header.circuit.opener;
    expect(origin < size() && payload.size() == size(), "report on links");
    report& known = reports_[origin];
    if (origin == self_ || header.circuit.serial <= known.version) return false;
    for (rank_id far = 0; far < size(); ++far) {
      const auto next = static_cast<link_state>(payload[far]);
      expect(linked(origin, far) ? next < link_state::absent : next == link_state::absent,
             "state of a link");
    }
    std::memcpy(known.links.data(), payload.data(), payload.size());
    known.version = header.circuit.serial;
    known.has_left = header.circuit.target != 0;
    return true;
  }

  /// For each rank, whether links that are no worse than `worst` lead there from this one.
  std::vector<bool> reachable(link_state worst) const {
    std::vector<bool> found(size());
    found[self_] = true;
    for (path next{self_}; !next.empty();) {
      const rank_id from = next.back();
      next.pop_back();
      for (rank_id to = 0; to < size(); ++to) {
        if (found[to] || state(from, to) > worst) continue;
        found[to] = true;
        next.push_back(to);
      }
    }
    return found;
  }

  bool is_up(const path& way) const noexcept {
    for (std::size_t step = 1; step < way.size(); ++step) {
      if (state(way[step - 1], way[step]) != link_state::up) return false;
    }
    return true;
  }

  /// The cheapest path from this rank through others to `target`, or none. It takes a first hop for
  /// which `is_doubtful` holds, or a rank that has left, only if it must. `turn` breaks ties.
  template <class IsDoubtful>
  path detour(rank_id target, std::uint32_t turn, IsDoubtful is_doubtful) const {
    std::vector<std::uint64_t> cost(size(), unreached);
    std::vector<bool> is_final(size());
    path previous(size());
    cost[self_] = 0;
    for (rank_id from = self_; from != target;) {
      is_final[from] = true;
      rank_id nearest = target;
      for (std::uint32_t step = 0; step < size(); ++step) {
        const auto to = static_cast<rank_id>((self_ + (turn % size()) + step) % size());
        if (is_final[to]) continue;
        if (state(from, to) == link_state::up && (from != self_ || to != target)) {
          const bool is_last_resort = has_left(from) || (from == self_ && is_doubtful(to));
          const std::uint64_t sum = cost[from] + costs_[from][to] + (is_last_resort ? penalty : 0);
          if (sum < cost[to]) previous[to] = from;
          cost[to] = std::min(cost[to], sum);
        }
        if (cost[to] < cost[nearest]) nearest = to;
      }
      from = nearest;
    }
    if (cost[target] == unreached) return {};
    path backwards{target};
    while (backwards.back() != self_) backwards.push_back(previous[backwards.back()]);
    return {backwards.rbegin(), backwards.rend()};
  }

  /// Reads the payload of a cell that opens `circuit`.
  path read_path(const circuit_id& circuit, const_bytes payload) const {
    path way;
    while (!payload.empty()) {
      const auto next = detail::take<rank_id>(payload, "path of a circuit");
      expect(next < size() && std::ranges::count(way, next) == 0 &&
                 (way.empty() || linked(way.back(), next)),
             "path of a circuit");
      way.push_back(next);
    }
    expect(way.size() > 2 && way.front() == circuit.opener && way.back() == circuit.target,
           "ends of a circuit");
    return way;
  }

 private:
  static constexpr std::uint64_t unreached = std::numeric_limits<std::uint64_t>::max();
  static constexpr std::uint64_t penalty = std::uint64_t{1} << 40;

  struct report {
    std::uint32_t version = 0;
    bool has_left = false;
    std::vector<link_state> links;
  };

  cost_table costs_;
  rank_id self_;
  std::vector<report> reports_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::relay
