// Percentiles of any number of durations, in fixed memory.
#pragma once

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <vector>

namespace cli {

/// Exact below 512 ns, and within 0.2% above.
class histogram {
 public:
  void add(std::chrono::nanoseconds duration) {
    const auto value = static_cast<std::uint64_t>(std::max<std::int64_t>(duration.count(), 0));
    const auto shift = static_cast<unsigned>(std::bit_width(value / (2 * steps)));
    ++buckets_[shift * steps + (value >> shift)];
    ++count_;
  }

  /// The duration that `percent` of the samples do not exceed, or zero if there are none.
  std::chrono::duration<double> percentile(double percent) const {
    const double wanted = std::ceil(static_cast<double>(count_) * percent / 100);
    std::uint64_t bucket = 0;
    std::uint64_t seen = buckets_[0];
    while (static_cast<double>(seen) < wanted) seen += buckets_[++bucket];
    const std::uint64_t shift = std::max<std::uint64_t>(bucket / steps, 1) - 1;
    const std::uint64_t lowest = (bucket - shift * steps) << shift;
    return std::chrono::nanoseconds(lowest + ((std::uint64_t{1} << shift) >> 1));
  }

 private:
  /// Buckets to each doubling.
  static constexpr std::uint64_t steps = 256;

  std::vector<std::uint64_t> buckets_ = std::vector<std::uint64_t>(64 * steps);
  std::uint64_t count_ = 0;
};

}  // namespace cli
