#pragma once

// Measures the rates of a group's links on demand. Measuring sends far more data than a rerun that
// has nothing to copy, so a group may be joined unmeasured, and measured when that is worth it.

#include <algorithm>
#include <chrono>
#include <vector>

#include <usbrdma/group/detail/bootstrap/link_probe.hpp>
#include <usbrdma/group/group.hpp>
#include <usbrdma/models/detail/relay_tree.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

inline rate_table rates_of(const topology& links) {
  rate_table rates(links.size(), std::vector<double>(links.size(), -1));
  for (int from = 0; from < links.size(); ++from) {
    for (int to = 0; to < links.size(); ++to) {
      if (links.linked(from, to) || topology_access::is_bridged(links, from, to))
        rates[from][to] = links.link(from, to).rate;
    }
  }
  return rates;
}

/// Whether the unmeasured links offer a choice of routes, and enough data is missing to matter.
inline bool worth_measuring(const rate_table& rates, std::uint64_t bytes_missing) {
  std::size_t unmeasured = 0;
  for (const std::vector<double>& row : rates) unmeasured += std::ranges::count(row, 0.0);
  return unmeasured / 2 >= rates.size() && bytes_missing >= 128 << 20;
}

/// A collective that measures the links in `rates` whose figure is at most `limit`, and keeps the
/// better one. Both ends of a link get the same.
inline task<> measure_up_to(double limit, int samples, link_probe& probe, group& ranks,
                            rate_table& rates) {
  std::vector<double> own = rates[ranks.rank()];
  for (int other = 0; other < ranks.size(); ++other) {
    if (own[other] < 0 || own[other] > limit) continue;
    link_probe::measurement found;
    if (ranks.rank() < other) {
      found = co_await probe.lead(ranks.peer(other), std::chrono::milliseconds(10), samples);
    } else {
      found = co_await probe.follow(ranks.peer(other));
    }
    own[other] = std::max(own[other], static_cast<double>(found.bytes_per_second));
  }
  std::vector<double> all(own.size() * own.size());
  co_await ranks.all_gather(own, all);
  for (std::size_t i = 0; i < all.size(); ++i) {
    double& rate = rates[i / own.size()][i % own.size()];
    if (rate >= 0) rate = std::max(0.0, all[i]);
  }
}

/// A collective that measures the links in `rates` that have no figure.
inline task<> measure_links(context& ctx, group& ranks, rate_table& rates) {
  link_probe probe(ctx);
  co_await measure_up_to(0, 2, probe, ranks, rates);
  if (relay_trees(rates).size() > 1) co_return;
  // A busy processor can make a link seem slow, and a ring would then lose half its speed.
  co_await measure_up_to(std::ranges::min(widest_paths(rates)[0]) / 2, 6, probe, ranks, rates);
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
