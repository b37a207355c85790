#pragma once

// The library's clock, and conversions of durations.

#include <chrono>
#include <ctime>

#include <usbrdma/version.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

using clock = std::chrono::steady_clock;
using duration = clock::duration;
using time_point = clock::time_point;

inline constexpr time_point never = time_point::max();

/// Converts a user's duration, so that `hours::max()` means a century and not an overflow.
template <class Rep, class Period>
constexpr duration saturate(std::chrono::duration<Rep, Period> time) {
  constexpr std::chrono::hours century{24 * 365 * 100};
  const std::chrono::duration<double> seconds = time;
  if (seconds >= century) return century;
  if (seconds.count() > 0) return std::chrono::ceil<duration>(time);
  return duration::zero();
}

constexpr timespec to_timespec(duration time) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(time);
  return {.tv_sec = seconds.count(), .tv_nsec = (time - seconds).count()};
}

constexpr double to_seconds(duration time) { return std::chrono::duration<double>(time).count(); }

}  // namespace usbrdma::inline USBRDMA_ABI::detail
