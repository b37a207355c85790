#pragma once

// The policy of the scheduler: which lane gets the next segment or fragment, and how large that is.

#include <algorithm>
#include <limits>
#include <optional>

#include <usbrdma/protocol/striping/lane_ranking.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The session on which a segment of `size` bytes would arrive first. The stream stays with
/// `preferred` unless another is clearly better, since a lane that is in use is also being polled,
/// and its acknowledgements are piggybacked on its data.
inline lane_session* session_for_segment(const session_set& sessions, std::size_t size,
                                         std::uint32_t preferred, time_point now) {
  // One late segment holds up all that follow it, so a distant lane has to allow for its jitter.
  constexpr double round_trips_of_jitter = 4;
  duration shortest = duration::max();
  for (const auto& each : sessions.all()) {
    if (!each->takes_data()) continue;
    if (sessions.all().size() == 1) return each.get();
    shortest = std::min(shortest, each->metrics().latency.value());
  }
  lane_session* best = nullptr;
  double best_cost = std::numeric_limits<double>::infinity();
  for (const auto& each : sessions.all()) {
    if (!each->takes_data()) continue;
    const lane_metrics& metrics = each->metrics();
    const double queued =
        std::max(metrics.outbound.seconds_in_flight(), to_seconds(metrics.busy_until - now));
    const double rate =
        queued > 0 ? metrics.outbound.rate() : metrics.probes.capacity(metrics.outbound);
    double cost = queued + (static_cast<double>(size) / rate) + (metrics.latency.seconds() / 2);
    if (metrics.latency.value() - shortest > distant_beyond)
      cost += round_trips_of_jitter * metrics.latency.seconds();
    cost += each->silence().ticks() * to_seconds(tick_period);
    if (each->id() == preferred) cost *= 0.5;
    if (cost < best_cost) {
      best = each.get();
      best_cost = cost;
    }
  }
  return best;
}

/// Whether striping a message would save less than a transfer costs: an acknowledgement and, unless
/// its receive `is_ready`, a round trip. On shared memory and RDMA those are quicker than a copy.
inline bool gains_little_as_a_transfer(const session_set& sessions, std::size_t size,
                                       bool is_ready) noexcept {
  constexpr double acknowledgement = 10e-6;
  const lane_ranking ranking(sessions, false, size);
  const lane_metrics* fastest = nullptr;
  double total_rate = 0;
  for (const auto& each : sessions.all()) {
    if (!each->takes_data()) continue;
    if (each->traits().cheap_sends || each->traits().max_direct > 0) return false;
    if (ranking.of(*each) != lane_rank::primary) continue;
    const lane_metrics& metrics = each->metrics();
    total_rate += metrics.outbound.rate();
    if (fastest == nullptr || metrics.outbound.rate() > fastest->outbound.rate())
      fastest = &metrics;
  }
  if (fastest == nullptr) return false;
  const double saved =
      fastest->outbound.seconds_for(size) - (static_cast<double>(size) / total_rate);
  return saved < acknowledgement + (is_ready ? 0 : fastest->latency.seconds());
}

/// Shares the bytes that wait in one direction among the lanes, so that all finish together.
class fragment_planner {
 public:
  struct choice {
    lane_session* over = nullptr;
    std::size_t size = 0;
    const registration* local = nullptr;  // Set if the fragment goes directly,
    std::uint32_t remote_key = 0;         // with this key.
  };

  /// The bytes that wait for a lane.
  struct backlog {
    std::uint64_t all = 0;
    std::uint64_t as_urgent = 0;  // Those of the transfer's priority, and above.
  };

  /// `slack` is the queue, in seconds, that a lane may hold beyond its round trip.
  fragment_planner(const session_set& sessions, const lane_ranking& ranking, const transfer& work,
                   backlog waiting, double slack, time_point now)
      : sessions_(&sessions),
        ranking_(&ranking),
        work_(&work),
        waiting_(waiting),
        slack_(slack),
        now_(now) {
    survey_primary_lanes();
  }

  /// A lane and a size for the front of `run` consecutive bytes. It chooses none if every lane is
  /// full, or would finish later than one that is.
  choice choose(std::uint64_t run) const {
    const double finish = common_finish();
    choice best;
    double best_start = std::numeric_limits<double>::infinity();
    for (const auto& each : sessions_->all()) {
      const std::optional<forecast> expected = forecast_for(*each);
      if (!expected || expected->start >= best_start || !has_room(*each)) continue;
      const std::size_t share = expected->bytes_by(finish);
      if (share < expected->least_share && each.get() != quickest_) continue;
      choice next = choice_for(*each);
      if (next.local != nullptr && each->on_device() >= each->traits().direct_depth) continue;
      next.size = size_for(next, share, run);
      best = next;
      best_start = expected->start;
    }
    return best;
  }

 private:
  static constexpr std::size_t smallest_fragment = std::size_t{16} << 10;
  static constexpr std::size_t largest_window = std::size_t{16} << 20;
  static constexpr std::size_t first_window = std::size_t{128} << 10;
  /// A longer queue is out of the CPU cache by the time it is read, so a fast lane queues only this
  /// much, or a millisecond's worth if that is more.
  static constexpr std::size_t cached_queue = std::size_t{1} << 20;
  static constexpr std::size_t most_fragments = 256;
  /// Each extent is a packet, so this keeps a session well within `limits::packets`.
  static constexpr std::size_t most_extents = 1024;
  /// Both limits are this many times as high while a loop is away.
  static constexpr std::size_t absence_factor = 4;
  /// While a loop is away, any lane is trusted with this many bytes a second: 80 Mb/s.
  static constexpr double least_rate = 10e6;
  /// Urgent data may queue behind bulk for as long as it waits for the loops anyway, but not after
  /// the short absences of a busy machine.
  static constexpr duration shortest_urgent_absence = std::chrono::milliseconds(10);
  /// Below this much time on the wire, a fragment is not worth its system call.
  static constexpr double shortest_fragment = 20e-6;
  /// A secondary lane has to deliver in this part of the time that the others take, so that it is
  /// not the last even if its rate is somewhat lower than was measured.
  static constexpr double secondary_margin = 0.75;
  /// It is left out unless it saves this many seconds, since using a lane costs time too.
  static constexpr double least_saving = 100e-6;
  /// Where the hosts are the limit all lanes seem to finish together, whatever their shares, and
  /// the shares would drift apart. So a primary lane counts as this much faster, up to the fastest.
  static constexpr double evening_factor = 1.125;

  /// What a lane is counted on for. Times are seconds from now.
  struct forecast {
    std::size_t bytes_by(double time) const noexcept {
      return static_cast<std::size_t>(std::clamp((std::min(time, end) - start) * rate, 0.0, 1e12));
    }

    double start = 0;
    double end = std::numeric_limits<double>::infinity();
    double rate = 0;
    std::size_t least_share = smallest_fragment / 2;
  };

  const rate_estimator& estimator(const lane_session& which) const noexcept {
    return ranking_->estimator(which);
  }

  double drain_time(const lane_session& which) const noexcept {
    return estimator(which).seconds_in_flight() + (which.metrics().latency.seconds() / 2);
  }

  double lateness(const lane_session& which) const noexcept {
    return which.metrics().lateness.seconds(which.metrics().latency, now_);
  }

  /// The time that a window has to cover: the least round trip, and some of a distant lane's
  /// jitter.
  double usual_round_trip(const lane_session& which) const noexcept {
    const double least = which.metrics().latency.seconds();
    return ranking_->is_distant(which) ? least + std::min(lateness(which), 2 * least) : least;
  }

  void survey_primary_lanes() noexcept {
    double earliest = std::numeric_limits<double>::infinity();
    auto load = static_cast<double>(waiting_.as_urgent);
    double rate = 0;
    for (const auto& each : sessions_->all()) {
      if (!each->takes_data() || ranking_->of(*each) != lane_rank::primary) continue;
      const rate_estimator& measured = estimator(*each);
      const double start = drain_time(*each);
      const double one_fragment = start + measured.seconds_for(smallest_fragment);
      if (one_fragment < earliest) quickest_ = each.get();
      earliest = std::min(earliest, one_fragment);
      load += (start + to_seconds(measured.absence())) * measured.rate();
      rate += measured.rate();
      top_rate_ = std::max(top_rate_, measured.rate());
      primary_capacity_ += ranking_->capacity(*each);
    }
    if (quickest_ != nullptr) primary_finish_ = load / rate;
  }

  forecast primary_forecast(const lane_session& which) const noexcept {
    const rate_estimator& measured = estimator(which);
    const double rate = std::min(evening_factor * measured.rate(), top_rate_);
    // The rate of a share includes its round trip, which is measured less often and less well.
    const bool is_shared = waiting_.all >= smallest_fragment;
    const double latency = is_shared ? 0 : which.metrics().latency.seconds() / 2;
    return {.start = latency + (static_cast<double>(measured.in_flight()) / rate), .rate = rate};
  }

  /// Nothing, if the lane is to have no part of this transfer.
  std::optional<forecast> forecast_for(const lane_session& which) const noexcept {
    if (!which.takes_data()) return {};
    const lane_rank rank = ranking_->of(which);
    if (rank == lane_rank::primary) return primary_forecast(which);
    const double capacity = ranking_->capacity(which);
    const double saving = primary_finish_ * capacity / (primary_capacity_ + capacity);
    if (rank == lane_rank::unmeasured || saving < least_saving) return {};
    const double start =
        std::max(drain_time(which), estimator(which).seconds_in_flight() + lateness(which));
    return forecast{.start = start / secondary_margin,
                    .end = primary_finish_,
                    .rate = estimator(which).rate() * secondary_margin,
                    .least_share = smallest_fragment};
  }

  /// In how many seconds the backlog would be delivered, if each lane that can help took its share.
  double common_finish() const noexcept {
    double finish = std::numeric_limits<double>::infinity();
    // The second round leaves out the lanes that are busy beyond the first round's answer.
    for (int round = 0; round < 2; ++round) {
      auto load = static_cast<double>(waiting_.all);
      double rate = 0;
      for (const auto& each : sessions_->all()) {
        const std::optional<forecast> expected = forecast_for(*each);
        if (!expected || expected->start > std::min(finish, expected->end)) continue;
        load += expected->start * expected->rate;
        rate += expected->rate;
      }
      if (rate > 0) finish = load / rate;
    }
    return finish;
  }

  bool is_urgent() const noexcept { return slack_ < 1e-3; }

  /// A lone lane holds up no other, however slow it is. One of several has to earn its window.
  bool is_alone() const noexcept { return sessions_->count_taking_data() == 1; }

  /// A token bucket makes a slow lane look fast at first, so a window grows no faster than the
  /// lane has delivered.
  ///
  /// Acknowledgements queue behind the peer's data, so the two directions' rates follow the ratio
  /// of their windows. One part of the window does not depend on the rate, and that evens them out.
  std::size_t window(const lane_session& which) const noexcept {
    const std::size_t ample = std::max(cached_queue, estimator(which).bytes_in(1e-3));
    const std::size_t wanted = smallest_fragment +
                               estimator(which).bytes_in(usual_round_trip(which)) +
                               std::min(estimator(which).bytes_in(slack_), ample);
    const std::uint64_t growth_limit = first_window + estimator(which).delivered();
    const std::size_t least = is_urgent() ? 0 : which.traits().least_window;
    return std::clamp<std::uint64_t>(std::max(wanted, least), 2 * smallest_fragment,
                                     std::min<std::uint64_t>(growth_limit, largest_window));
  }

  /// What keeps a lane busy while a loop is away, beyond its window. It is twice what the rate
  /// calls for, so that a rate which is too low can rise.
  std::size_t window_for_absence(const lane_session& which) const noexcept {
    const rate_estimator& measured = estimator(which);
    // Nothing is known yet of the loops, and a socket's buffers grow only once they have been full.
    if (measured.delivered() == 0) return !is_urgent() && is_alone() ? cached_queue : 0;
    if (measured.absence() <= (is_urgent() ? shortest_urgent_absence : duration::zero())) return 0;
    const double seconds = to_seconds(measured.absence());
    const auto least = static_cast<std::uint64_t>(least_rate * seconds);
    const std::uint64_t wanted = least + measured.bytes_in(is_urgent() ? seconds : 2 * seconds);
    if (is_alone()) return wanted;
    const std::uint64_t delivered = measured.delivered();
    return std::min(wanted, measured.is_behind() ? delivered : least + (3 * delivered));
  }

  std::size_t full_fragment(const lane_session& which) const noexcept {
    return std::clamp(window(which) / 3, smallest_fragment, limits::chunk_bytes);
  }

  bool has_room(const lane_session& which) const noexcept {
    if (which.blocked()) return false;
    const std::size_t more = window_for_absence(which);
    const std::size_t factor = more > 0 ? absence_factor : 1;
    return which.fragment_count() < factor * most_fragments &&
           which.extent_count() < factor * most_extents &&
           estimator(which).in_flight() + (full_fragment(which) / 2) <=
               std::min(window(which) + more, largest_window);
  }

  choice choice_for(lane_session& which) const noexcept {
    const lane_traits& traits = which.traits();
    const bool able = traits.max_direct > 0 && (!work_->is_read() || traits.direct_reads);
    const session_rkey* key =
        able && work_->keys != nullptr ? work_->keys->find(which.id()) : nullptr;
    if (key == nullptr) return {.over = &which};
    const registration* local =
        which.carrier().registration_for(work_->memory_to_register(), region_use::local);
    if (local != nullptr && work_->is_read() && !local->writable) local = nullptr;
    return {.over = &which, .local = local, .remote_key = key->key};
  }

  // Cuts fall on multiples of 128 bytes, because a GPU may be polling lines of that size.
  std::size_t size_for(const choice& way, std::size_t share, std::uint64_t run) const noexcept {
    const std::size_t worthwhile =
        std::max(smallest_fragment, estimator(*way.over).bytes_in(shortest_fragment));
    const std::size_t largest = way.local == nullptr
                                    ? limits::chunk_bytes
                                    : std::min(limits::chunk_bytes, way.over->traits().max_direct);
    const std::size_t wanted = std::min(std::max(share, worthwhile), full_fragment(*way.over));
    if (run <= std::min(wanted + (worthwhile / 2), largest)) return run;
    const std::size_t nearest_pages = (wanted + 2048) / 4096 * 4096;
    return std::min({nearest_pages, largest / 128 * 128, std::size_t{run}});
  }

  const session_set* sessions_;
  const lane_ranking* ranking_;
  const transfer* work_;
  backlog waiting_;
  double slack_;
  time_point now_;
  const lane_session* quickest_ = nullptr;  // The primary lane that would deliver a fragment first.
  double top_rate_ = 0;
  double primary_capacity_ = 0;
  double primary_finish_ = 0;  // When the primary lanes alone would have delivered `as_urgent`.
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
