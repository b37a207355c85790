#pragma once

// Random lists of extents, and their contents.

#include <numeric>
#include <vector>

#include "protocol/sim/memory.hpp"

namespace sim {

using extent_vector = std::vector<byte_extent>;

inline std::vector<std::size_t> random_order(random_source& rng, std::size_t count) {
  std::vector<std::size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (std::size_t left = count; left > 1; --left)
    std::swap(order[left - 1], order[rng.below(left)]);
  return order;
}

/// Two times in three, nothing. Otherwise extents that cover `memory` in a random order, and that
/// cover as many remote bytes in order, as those of a message do.
inline extent_vector maybe_split(random_source& rng, bytes memory) {
  if (memory.empty() || !rng.one_in(3)) return {};
  const std::size_t longest = 1 + (2 * memory.size() / rng.spread(1, 200));
  extent_vector list;
  for (std::size_t offset = 0; offset < memory.size(); offset += list.back().local.size()) {
    const std::size_t size = std::min(1 + rng.below(longest), memory.size() - offset);
    list.push_back({memory.first(size), offset, offset});
  }
  for (const std::size_t index : random_order(rng, list.size())) {
    list[index].local = memory.first(list[index].local.size());
    memory = memory.subspan(list[index].local.size());
  }
  return list;
}

/// The same extents in another order, which only a write or a read may have.
inline extent_vector shuffled(random_source& rng, const extent_vector& list) {
  extent_vector result;
  std::uint64_t offset = 0;
  for (const std::size_t index : random_order(rng, list.size())) {
    result.push_back({list[index].local, offset, list[index].remote});
    offset += list[index].local.size();
  }
  return result;
}

/// Fills the extents so that the remote bytes will be the pattern `id`.
inline void fill(const extent_vector& list, std::uint64_t id) {
  for (const byte_extent& each : list) {
    const std::size_t size = each.local.size();
    copy_bytes(user_memory::pattern(id, each.remote + size).last(size), each.local.data());
  }
}

/// Whether `list`, or `whole` if that is empty, holds the first `size` bytes of the pattern `id`.
inline bool holds(const_bytes whole, const extent_vector& list, std::size_t size,
                  std::uint64_t id) {
  if (list.empty()) return user_memory::holds(whole.first(size), id);
  const const_bytes expected = user_memory::pattern(id, size);
  return std::ranges::all_of(list, [&](const byte_extent& each) {
    return each.remote >= size || std::memcmp(each.local.data(), &expected[each.remote],
                                              std::min(each.local.size(), size - each.remote)) == 0;
  });
}

}  // namespace sim
