#pragma once

// Chooses the tree along which `sync` relays a model.

#include <algorithm>
#include <vector>

#include <usbrdma/core/detail/assert.hpp>
#include <usbrdma/group/topology.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

/// Each rank's parent in the tree that carries a model from rank 0, whose own is -1.
///
/// Depth costs a few milliseconds a hop, while a second child may halve what a rank's port gives to
/// each. So this goes depth first, which makes a chain wherever it finds one, and keeps off links
/// that are much slower than they have to be.
inline std::vector<int> relay_tree(const rate_table& rates) {
  constexpr int unreached = -2;
  const int size = static_cast<int>(rates.size());
  const rate_table widest = widest_paths(rates);
  const double slowest = std::ranges::min(widest[0]) / 2;  // Measured rates are rough.
  ensure(size == 1 || slowest >= 0, "the ranks of a group are joined by links");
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
  return parents;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
