#pragma once

// The routes that collectives take now: those of the topology, less the links that are down.

#include <array>
#include <cstdint>
#include <optional>
#include <utility>

#include <usbrdma/core/log.hpp>
#include <usbrdma/group/detail/collectives/routes.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// It is sent as it is.
class rank_set {
 public:
  bool operator==(const rank_set&) const = default;

  void insert(int rank) noexcept { words_.at(word_of(rank)) |= bit_of(rank); }
  bool contains(int rank) const noexcept { return (words_.at(word_of(rank)) & bit_of(rank)) != 0; }

 private:
  static std::size_t word_of(int rank) noexcept { return static_cast<std::size_t>(rank) / 64; }
  static std::uint64_t bit_of(int rank) noexcept { return std::uint64_t{1} << (rank % 64); }

  std::array<std::uint64_t, max_ranks / 64> words_{};
};

class plan : immovable {
 public:
  plan(const topology& whole, int rank)
      : whole_(&whole), rank_(rank), down_(whole.size()), trees_(whole, rank) {}

  const topology& map() const noexcept { return reduced_ ? *reduced_ : *whole_; }
  const routes& trees() const noexcept { return trees_; }

  /// `links_down_at(rank)` gives a `rank_set`, the same on all ranks. True if any has changed.
  template <class LinksDownAt>
  bool update(LinksDownAt links_down_at) {
    bool changed = false;
    for (int rank = 0; rank < down_.ranks(); ++rank) {
      const rank_set down = links_down_at(rank);
      changed |= std::exchange(down_[rank], down) != down;
    }
    if (changed) replan();
    return changed;
  }

 private:
  // A split group may be joined only through ranks outside it. It then keeps its links, and those
  // that are down are relayed.
  [[gnu::cold]] void replan() {
    reduced_ = topology_access::without(*whole_, [this](int from, int to) {
      return down_[from].contains(to) || down_[to].contains(from);
    });
    if (!topology_access::is_connected(*reduced_)) reduced_.reset();
    trees_ = routes(map(), rank_);
    log(log_level::debug, "rank ", rank_, " has planned its collectives anew");
  }

  const topology* whole_;
  int rank_;
  per_rank<rank_set> down_;
  std::optional<topology> reduced_;
  routes trees_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
