#pragma once

// Measures lanes with padding, which nobody waits for.

#include <algorithm>
#include <array>
#include <memory>
#include <optional>

#include <usbrdma/protocol/striping/lane_ranking.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Decides when to probe which lane. A primary lane is probed until its capacity is known. Any
/// other is probed again and again, since it may get no work that would show it to have become
/// fast.
///
/// Only traffic leads to probes, so an idle channel sends none, and nor does one with a single
/// lane.
class prober {
 public:
  prober(const session_set& sessions, const time_point& now) : sessions_(&sessions), now_(&now) {}

  /// `size` bytes have been offered to the lanes. Probes those that were left idle, if they cannot
  /// wait for a pause: there may be none, or the loops may leave in every one.
  void on_traffic(bool reads, std::uint64_t size) {
    if (size < rate_estimator::least_sample || sessions_->count_taking_data() < 2) return;
    busy_since_ = std::min(busy_since_, *now_);
    traffic_ = {reads, size, *now_};
    const bool is_stream = *now_ - busy_since_ > longest_burst;
    for (const auto& each : sessions_->all()) {
      const lane_metrics& metrics = each->metrics();
      if (!each->takes_data() || each->awaits_answer()) continue;
      if (!(is_stream || metrics.probes.met_absence()) || !metrics.probes.is_due(*now_)) continue;
      const lane_ranking ranking(*sessions_, reads, size);
      if (ranking.of(*each) != lane_rank::primary) probe(*each, ranking);
    }
  }

  /// Ends a pump. In a pause after traffic it probes one lane at a time, which so has the hosts to
  /// itself.
  void pump() {
    if (!traffic_ || std::ranges::any_of(sessions_->all(), is_busy)) return;
    busy_since_ = never;
    for (const auto& each : sessions_->all()) {
      const probe_record& probes = each->metrics().probes;
      if (!each->takes_data() || !probes.is_due(*now_) || probes.was_sent_since(traffic_->when))
        continue;
      const lane_ranking ranking(*sessions_, traffic_->reads, traffic_->size);
      if (lacks_capacity_figure(probes, ranking.estimator(*each)) ||
          ranking.of(*each) != lane_rank::primary)
        return probe(*each, ranking);
    }
    traffic_.reset();
  }

 private:
  static constexpr unsigned first_probes = 2;
  static constexpr unsigned most_spoiled_probes = 8;
  static constexpr duration longest_burst = std::chrono::milliseconds(20);
  /// A probe is large, to outlast a token bucket, but does not occupy a slow lane for long.
  static constexpr std::size_t largest = std::size_t{512} << 10;
  static constexpr std::size_t smallest = std::size_t{64} << 10;
  static constexpr double longest_seconds = 0.02;

  struct demand {
    bool reads;
    std::uint64_t size;
    time_point when;
  };

  static bool is_busy(const std::unique_ptr<lane_session>& which) noexcept {
    return which->takes_data() && which->awaits_answer();
  }

  static bool lacks_capacity_figure(const probe_record& probes,
                                    const rate_estimator& measured) noexcept {
    return probes.count() < (probes.knows_capacity() ? first_probes : most_spoiled_probes) ||
           probes.is_outdated(measured);
  }

  static void probe(lane_session& which, const lane_ranking& ranking) {
    const rate_estimator& measured = ranking.estimator(which);
    const std::size_t size =
        !measured.is_measured() && ranking.is_distant(which)
            ? smallest
            : std::clamp(measured.bytes_in(longest_seconds), smallest, largest);
    // A lane without work of its own is taken to reach as much of its capacity as the best does.
    const bool is_in_use = ranking.of(which) == lane_rank::primary;
    const lane_session& best = ranking.best();
    const double efficiency = ranking.estimator(best).rate() / ranking.capacity(best);
    which.probe(std::span(padding).first(size),
                {ranking.is_for_reads(), is_in_use ? 0 : efficiency});
  }

  /// Nothing writes to it, so it takes neither memory nor room in the program's file.
  static constinit inline std::array<std::byte, largest> padding{};

  const session_set* sessions_;
  const time_point* now_;
  std::optional<demand> traffic_;  // The latest, until the pause after it has no more to probe.
  time_point busy_since_ = never;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
