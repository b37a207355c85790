#pragma once

// Chooses the trees along which `sync` relays a model.

#include <algorithm>
#include <vector>

#include <usbrdma/core/detail/assert.hpp>
#include <usbrdma/group/topology.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

/// Each rank's parent in a tree that carries a model from rank 0, whose own is -1. It takes no link
/// below the rate `slowest`, and is empty if the others do not reach every rank.
///
/// Depth costs a few milliseconds a hop, while a second child may halve what a rank's port gives to
/// each. So this goes depth first, which makes a chain wherever it finds one.
inline std::vector<int> relay_tree(const rate_table& rates, double slowest) {
  constexpr int unreached = -2;
  const int size = static_cast<int>(rates.size());
  std::vector<int> parents(rates.size(), unreached);
  parents[0] = -1;
  for (int at = 0; at >= 0;) {
    int next = -1;
    for (int rank = 0; rank < size; ++rank) {
      if (parents[rank] != unreached || rates[at][rank] < slowest) continue;
      if (next < 0 || rates[at][rank] > rates[at][next]) next = rank;
    }
    if (next >= 0) parents[next] = at;
    at = next >= 0 ? next : parents[at];
  }
  if (std::ranges::count(parents, unreached) != 0) parents.clear();
  return parents;
}

/// One tree, or two that share no link in the same direction, as the two ways round a ring do. Each
/// then carries half of the model. They keep off links that are much slower than they have to be.
inline std::vector<std::vector<int>> relay_trees(rate_table rates) {
  if (rates.size() == 1) return {{-1}};
  const double slowest = std::ranges::min(widest_paths(rates)[0]) / 2;  // Measured rates are rough.
  ensure(slowest >= 0, "the ranks of a group are joined by links");
  std::vector<std::vector<int>> trees{relay_tree(rates, slowest)};
  for (std::size_t rank = 1; rank < rates.size(); ++rank) rates[trees[0][rank]][rank] = -1;
  std::vector<int> second = relay_tree(rates, slowest);
  if (!second.empty()) trees.push_back(std::move(second));
  return trees;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
