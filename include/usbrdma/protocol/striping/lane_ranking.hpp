#pragma once

// Tells the lanes that may carry any bytes from those that would keep a receiver waiting.

#include <algorithm>
#include <limits>

#include <usbrdma/protocol/reliability/session_set.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A lane is distant if its round trip exceeds that of another by this much.
inline constexpr duration distant_beyond = std::chrono::microseconds(500);

enum class lane_rank : std::uint8_t {
  primary,     // The best lane, and those that are much like it.
  secondary,   // It is much slower, or has a much longer round trip.
  unmeasured,  // It may be either, and a message is no way to find out.
};

/// Ranks the lanes of one direction against the best: the one that would deliver `backlog` bytes
/// first on its own. So there is a primary lane whenever any takes data.
///
/// A lane can be slow by its rate or by its capacity. Rates alone would not do: where the hosts are
/// the limit, a slow lane's packets take their time from all lanes, and all then seem as slow.
class lane_ranking {
 public:
  lane_ranking(const session_set& sessions, bool reads, std::uint64_t backlog) noexcept
      : reads_(reads) {
    double lowest_rate = std::numeric_limits<double>::infinity();
    for (const auto& each : sessions.all()) {
      if (!each->takes_data() || !estimator(*each).is_measured()) continue;
      lowest_rate = std::min(lowest_rate, estimator(*each).rate());
      top_capacity_ = std::max(top_capacity_, capacity(*each));
    }
    double earliest = std::numeric_limits<double>::infinity();
    for (const auto& each : sessions.all()) {
      if (!each->takes_data() || lacks_capacity(*each)) continue;
      const rate_estimator& measured = estimator(*each);
      // An unmeasured lane can beat a measured one only if that is distant.
      const double sending = measured.is_measured() ? measured.seconds_for(backlog)
                                                    : (static_cast<double>(backlog) / lowest_rate) +
                                                          to_seconds(distant_beyond / 2);
      const double time = sending + (each->metrics().latency.seconds() / 2);
      if (time < earliest) best_ = each.get();
      earliest = std::min(earliest, time);
    }
  }

  bool is_for_reads() const noexcept { return reads_; }

  /// Some lane must take data.
  const lane_session& best() const noexcept { return *best_; }

  const rate_estimator& estimator(const lane_session& which) const noexcept {
    return reads_ ? which.metrics().inbound : which.metrics().outbound;
  }

  double capacity(const lane_session& which) const noexcept {
    return which.metrics().probes.capacity(estimator(which));
  }

  /// `which` must take data. While the best lane is unmeasured too, only round trips can tell.
  lane_rank of(const lane_session& which) const noexcept {
    if (&which == best_) return lane_rank::primary;
    const rate_estimator& best = estimator(*best_);
    if (!estimator(which).is_measured())
      return best.is_measured() || is_distant(which) ? lane_rank::unmeasured : lane_rank::primary;
    const bool is_slow =
        estimator(which).rate() < slow_below * best.rate() || lacks_capacity(which);
    return is_slow || is_distant(which) ? lane_rank::secondary : lane_rank::primary;
  }

  bool is_distant(const lane_session& which) const noexcept {
    return which.metrics().latency.value() > best_->metrics().latency.value() + distant_beyond;
  }

 private:
  /// Equal lanes differ by less than this, even on a busy machine.
  static constexpr double slow_below = 0.4;

  bool lacks_capacity(const lane_session& which) const noexcept {
    return which.metrics().probes.knows_capacity() && capacity(which) < slow_below * top_capacity_;
  }

  bool reads_;
  double top_capacity_ = 0;
  const lane_session* best_ = nullptr;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
