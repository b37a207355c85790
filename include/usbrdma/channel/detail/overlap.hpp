#pragma once

// Finds overlapping intervals in linear time.

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include <usbrdma/version.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Keeps its storage between uses.
class overlap_finder {
 public:
  using index_pair = std::pair<std::size_t, std::size_t>;

  void clear() noexcept { intervals_.clear(); }

  /// The interval is not empty, and its end does not overflow.
  void add(std::uint64_t start, std::uint64_t size, std::size_t index) {
    intervals_.push_back({start, size, index});
  }

  /// The indices of two intervals that overlap, the lower first.
  std::optional<index_pair> find() {
    if (first_out_of_order() == intervals_.end() || are_disjoint_in_bitmap()) return {};
    sort();
    const auto found = first_out_of_order();
    if (found == intervals_.end()) return {};
    return std::minmax(found[0].index, found[1].index);
  }

 private:
  struct interval {
    std::uint64_t start;
    std::uint64_t size;
    std::size_t index;
  };

  static constexpr int digit_bits = 8;
  static constexpr std::size_t digits = std::size_t{1} << digit_bits;

  /// The first interval that does not end before the next starts.
  std::vector<interval>::iterator first_out_of_order() noexcept {
    return std::ranges::adjacent_find(intervals_, [](const interval& left, const interval& right) {
      return left.start + left.size > right.start;
    });
  }

  /// The quick test for shuffled blocks, which lie close together on a coarse grid: it marks each
  /// cell of the grid. False if two overlap, or if the grid has too many cells.
  bool are_disjoint_in_bitmap() {
    std::uint64_t low = UINT64_MAX;
    std::uint64_t high = 0;
    std::uint64_t used_bits = 0;
    for (const interval& each : intervals_) {
      low = std::min(low, each.start);
      high = std::max(high, each.start + each.size);
      used_bits |= (each.start - intervals_.front().start) | each.size;
    }
    const int grid = std::countr_zero(used_bits);
    const std::uint64_t words = ((high - low) >> grid) / 64 + 1;
    if (words > 2 * intervals_.size()) return false;
    bitmap_.assign(words, 0);
    return std::ranges::all_of(intervals_, [&](const interval& each) {
      return mark((each.start - low) >> grid, each.size >> grid);
    });
  }

  /// False if any of the cells was marked already.
  bool mark(std::uint64_t first, std::uint64_t count) noexcept {
    while (count > 0) {
      const std::uint64_t in_word = std::min(count, 64 - (first % 64));
      const std::uint64_t bits = (UINT64_MAX >> (64 - in_word)) << (first % 64);
      if ((bitmap_[first / 64] & bits) != 0) return false;
      bitmap_[first / 64] |= bits;
      first += in_word;
      count -= in_word;
    }
    return true;
  }

  /// A radix sort over the bits in which the starts differ.
  void sort() {
    std::uint64_t differing = 0;
    for (const interval& each : intervals_) differing |= each.start ^ intervals_.front().start;
    spare_.resize(intervals_.size());
    while (differing != 0) {
      const int shift = std::countr_zero(differing);
      sort_by_digit(shift);
      differing &= ~(std::uint64_t{digits - 1} << shift);
    }
  }

  void sort_by_digit(int shift) noexcept {
    std::array<std::size_t, digits> places{};
    for (const interval& each : intervals_) ++places[(each.start >> shift) % digits];
    std::size_t total = 0;
    for (std::size_t& place : places) total += std::exchange(place, total);
    for (const interval& each : intervals_) spare_[places[(each.start >> shift) % digits]++] = each;
    intervals_.swap(spare_);
  }

  std::vector<interval> intervals_;
  std::vector<interval> spare_;
  std::vector<std::uint64_t> bitmap_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
