#pragma once

// `topology`: the links between the ranks of a group, their rates, and shortest paths over them.

#include <algorithm>
#include <chrono>
#include <limits>
#include <span>
#include <string>
#include <vector>

#include <usbrdma/channel/options.hpp>
#include <usbrdma/core/error.hpp>
#include <usbrdma/memory/region.hpp>

namespace usbrdma::inline USBRDMA_ABI {

/// What joins two ranks, as it was when their group formed.
struct link_info {
  /// The lanes, named as the first rank sees them. Empty if the two have no link.
  std::vector<lane_info> lanes;
  /// Bytes a second over all lanes together. Measured once, and the same in both directions.
  double rate = 0;
  std::chrono::nanoseconds round_trip{};
  /// Whether collectives go round this link, because a path through others is over twice as fast.
  bool avoided = false;
  /// Why there is no link.
  std::string problem;
};

namespace detail {

inline constexpr int max_ranks = 256;
inline constexpr int no_rank = -1;

/// A vector that is indexed by rank.
template <class T>
class per_rank : public std::vector<T> {
 public:
  per_rank() = default;
  explicit per_rank(int size) : std::vector<T>(static_cast<std::size_t>(size)) {}
  per_rank(int size, const T& value) : std::vector<T>(static_cast<std::size_t>(size), value) {}

  int ranks() const noexcept { return static_cast<int>(this->size()); }
  T& operator[](int rank) noexcept { return this->begin()[rank]; }
  const T& operator[](int rank) const noexcept { return this->begin()[rank]; }
};

/// The rate of the link between each two ranks: negative if there is none.
using rate_table = std::vector<std::vector<double>>;

/// For each two ranks, the rate of the slowest link on the fastest path between them.
inline rate_table widest_paths(rate_table rates) {
  for (std::size_t via = 0; via < rates.size(); ++via) {
    for (std::vector<double>& row : rates) {
      for (std::size_t to = 0; to < rates.size(); ++to) {
        row[to] = std::max(row[to], std::min(row[via], rates[via][to]));
      }
    }
  }
  return rates;
}

/// Where a rank runs.
struct rank_location {
  std::string host;
  std::string name;
  std::string machine;  ///< Equal for ranks that share a kernel and a network namespace.
};

/// "rank 2 (box-c/4711)".
inline std::string rank_title(int rank, std::string_view name) {
  return concat("rank ", rank, " (", name, ")");
}

/// "rank 2" or "ranks 1, 4-7 and 9". They must be in order.
inline std::string list_ranks(std::span<const int> ranks) {
  std::vector<std::string> items;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (last == first + 1) last = first;
    items.push_back(first == last ? concat(ranks[first]) : concat(ranks[first], "-", ranks[last]));
  }
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (i > 0) text += i + 1 == items.size() ? " and " : ", ";
    text += items[i];
  }
  return text;
}

class topology_access;

}  // namespace detail

/// Which lanes join which ranks of a group, and how fast. Every rank holds the same.
///
/// A rank out of range throws `errc::invalid_argument`.
class topology {
 public:
  int size() const noexcept { return locations_.ranks(); }

  const std::string& host(int rank) const { return locations_[checked(rank)].host; }

  /// "HOST/PID", as errors name it.
  const std::string& name(int rank) const { return locations_[checked(rank)].name; }

  const link_info& link(int from, int to) const { return links_[checked(from)][checked(to)]; }
  bool linked(int one, int other) const { return !link(one, other).lanes.empty(); }

  /// Each rank's next step on a shortest way to `root` that takes no avoided link, and -1 for
  /// `root` itself.
  std::vector<int> tree(int root) const { return parents(checked(root), 1); }

 private:
  friend detail::internal;
  friend detail::topology_access;

  template <class T>
  using per_rank = detail::per_rank<T>;

  topology(per_rank<detail::rank_location> locations, per_rank<per_rank<link_info>> links)
      : locations_(std::move(locations)),
        links_(std::move(links)),
        bridged_(size(), per_rank<char>(size())) {
    avoid_slow_links();
  }

  int checked(int rank) const {
    if (rank >= 0 && rank < size()) return rank;
    throw error(
        errc::invalid_argument,
        detail::concat("there is no rank ", rank, ": the group has the ranks 0 to ", size() - 1));
  }

  // No link of the fastest spanning tree has a faster detour, so none of them is avoided, and the
  // group stays connected.
  void avoid_slow_links() {
    detail::rate_table widths(locations_.size());
    for (int from = 0; from < size(); ++from) {
      for (int to = 0; to < size(); ++to) widths[from].push_back(width(from, to));
    }
    const detail::rate_table widest = detail::widest_paths(widths);
    for (int from = 0; from < size(); ++from) {
      for (int to = 0; to < size(); ++to) {
        links_[from][to].avoided = linked(from, to) && widest[from][to] > 2 * widths[from][to];
      }
    }
  }

  // Within one machine a low rate only says that the processors were busy.
  double width(int from, int to) const {
    if (!linked(from, to)) return -1;
    const bool local = locations_[from].machine == locations_[to].machine;
    return local ? std::numeric_limits<double>::infinity() : links_[from][to].rate;
  }

  bool usable(int from, int to) const {
    return (linked(from, to) && !links_[from][to].avoided) || bridged_[from][to] != 0;
  }

  /// Each rank's parent in a tree of shortest paths to `root`. Among equally good parents a rank
  /// takes the first that it finds, counting from its own number in the direction `turn`: 1 or -1.
  per_rank<int> parents(int root, int turn) const {
    per_rank<int> hops(size(), size());
    hops[root] = 0;
    std::vector<int> reached{root};
    for (std::size_t next = 0; next < reached.size(); ++next) {
      for (int rank = 0; rank < size(); ++rank) {
        if (hops[rank] != size() || !usable(reached[next], rank)) continue;
        hops[rank] = hops[reached[next]] + 1;
        reached.push_back(rank);
      }
    }
    per_rank<int> found(size(), detail::no_rank);
    for (const int rank : reached) {
      for (int step = 1; step < size() && found[rank] == detail::no_rank; ++step) {
        const int other = (rank + size() + (turn * step)) % size();
        if (hops[other] + 1 == hops[rank] && usable(rank, other)) found[rank] = other;
      }
    }
    return found;
  }

  per_rank<detail::rank_location> locations_;
  per_rank<per_rank<link_info>> links_;
  per_rank<per_rank<char>> bridged_;  // See `topology_access::bridge`.
};

/// The operations on a topology that only the library uses.
class detail::topology_access {
 public:
  static per_rank<int> parents(const topology& map, int root, int turn) {
    return map.parents(root, turn);
  }

  /// The topology of `members` alone, which are numbered anew.
  static topology part(const topology& map, const per_rank<int>& members) {
    per_rank<rank_location> locations;
    per_rank<per_rank<link_info>> links;
    for (const int from : members) {
      locations.push_back(map.locations_[from]);
      links.emplace_back();
      for (const int to : members) links.back().push_back(map.link(from, to));
    }
    topology made(std::move(locations), std::move(links));
    for (int from = 0; from < made.size(); ++from) {
      for (int to = 0; to < made.size(); ++to)
        made.bridged_[from][to] = map.bridged_[members[from]][members[to]];
    }
    return made;
  }

  /// Lets routes take the relayed channel between any two ranks that the links of `map` do not
  /// join.
  static void bridge(topology& map) {
    per_rank<per_rank<char>> bridged = map.bridged_;
    for (int root = 0; root < map.size(); ++root) {
      const per_rank<int> ways = map.parents(root, 1);
      for (int rank = 0; rank < map.size(); ++rank) {
        if (rank != root && ways[rank] == no_rank) bridged[root][rank] = 1;
      }
    }
    map.bridged_ = std::move(bridged);
  }

  static bool is_bridged(const topology& map, int one, int other) {
    return map.bridged_[one][other] != 0;
  }

  /// `map` without the links for which `is_lost(from, to)` holds.
  template <class IsLost>
  static topology without(const topology& map, IsLost is_lost) {
    per_rank<per_rank<link_info>> links = map.links_;
    for (int from = 0; from < map.size(); ++from) {
      for (int to = 0; to < map.size(); ++to) {
        if (is_lost(from, to)) links[from][to] = {};
      }
    }
    topology made(map.locations_, std::move(links));
    made.bridged_ = map.bridged_;
    return made;
  }

  static bool is_connected(const topology& map) {
    return std::ranges::count(map.parents(0, 1), no_rank) == 1;
  }

  static bool share_machine(const topology& map, int one, int other) {
    return map.locations_[one].machine == map.locations_[other].machine;
  }

  /// Throws `errc::no_lane`, with the first cause, unless links lead from every rank to every
  /// other.
  static void require_connected(const topology& map, std::string_view step) {
    const per_rank<int> towards_first = map.parents(0, 1);
    std::vector<int> apart;
    for (int rank = 1; rank < map.size(); ++rank) {
      if (towards_first[rank] == no_rank) apart.push_back(rank);
    }
    if (apart.empty()) return;
    throw error(errc::no_lane,
                concat(step, ": no link leads from ", rank_title(0, map.name(0)), " to ",
                       list_ranks(apart), ": ", map.link(0, apart[0]).problem));
  }
};

}  // namespace usbrdma::inline USBRDMA_ABI
