#pragma once

// The policy of the scheduler: which lane gets the next segment or fragment, and how large that is.

#include <algorithm>
#include <limits>

#include <usbrdma/memory/detail/mapping.hpp>
#include <usbrdma/protocol/reliability/session_set.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The session on which a segment of `size` bytes would arrive first. The stream stays with
/// `preferred` unless another is clearly better, since a lane that is in use is also being polled,
/// and its acknowledgements are piggybacked on its data.
inline lane_session* session_for_segment(const session_set& sessions, std::size_t size,
                                         std::uint32_t preferred, time_point now) {
  lane_session* best = nullptr;
  double best_cost = std::numeric_limits<double>::infinity();
  for (const auto& each : sessions.all()) {
    if (!each->takes_data()) continue;
    if (sessions.all().size() == 1) return each.get();
    const lane_metrics& metrics = each->metrics();
    const double queued =
        std::max(metrics.outbound.seconds_in_flight(), to_seconds(metrics.busy_until - now));
    double cost = queued + metrics.outbound.seconds_for(size) + (metrics.latency.seconds() / 2);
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
  const lane_metrics* fastest = nullptr;
  double total_rate = 0;
  for (const auto& each : sessions.all()) {
    if (!each->takes_data()) continue;
    if (each->traits().cheap_sends || each->traits().max_direct > 0) return false;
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

  /// `slack` is the queue, in seconds, that a lane may hold beyond its round trip.
  fragment_planner(const session_set& sessions, const transfer& work, double slack, time_point now)
      : sessions_(&sessions), work_(&work), slack_(slack), now_(now) {}

  /// A lane and a size for the front of `run` consecutive bytes, with `backlog` bytes waiting in
  /// all. It chooses none if every lane is full, or would finish later than one that is.
  choice choose(std::uint64_t run, std::uint64_t backlog) const {
    const lane_session* quickest = nullptr;
    const double finish = common_finish(backlog, quickest);
    choice best;
    for (const auto& each : sessions_->all()) {
      if (!each->takes_data() || !has_room(*each)) continue;
      if (best.over != nullptr && drain_time(*each) >= drain_time(*best.over)) continue;
      const std::size_t share = estimator(*each).bytes_in(finish - drain_time(*each));
      if (share < smallest_fragment / 2 && each.get() != quickest && !needs_measuring(*each))
        continue;
      choice next = choice_for(*each);
      if (next.local != nullptr && each->on_device() >= each->traits().direct_depth) continue;
      next.size = size_for(next, share, run);
      best = next;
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

  const rate_estimator& estimator(const lane_session& which) const noexcept {
    return work_->is_read() ? which.metrics().inbound : which.metrics().outbound;
  }

  double drain_time(const lane_session& which) const noexcept {
    return estimator(which).seconds_in_flight() + (which.metrics().latency.seconds() / 2);
  }

  /// In how many seconds the backlog would be delivered, if each lane that can help took its share.
  double common_finish(std::uint64_t backlog, const lane_session*& quickest) const noexcept {
    double earliest = std::numeric_limits<double>::infinity();
    double finish = earliest;
    for (const auto& each : sessions_->all()) {
      if (!each->takes_data()) continue;
      const double one_fragment =
          drain_time(*each) + estimator(*each).seconds_for(smallest_fragment);
      if (one_fragment < earliest) quickest = each.get();
      earliest = std::min(earliest, one_fragment);
    }
    // The second round leaves out the lanes that are busy beyond the first round's answer.
    for (int round = 0; round < 2 && quickest != nullptr; ++round) {
      auto load = static_cast<double>(backlog);
      double rate = 0;
      for (const auto& each : sessions_->all()) {
        if (!each->takes_data() || drain_time(*each) > finish) continue;
        load += drain_time(*each) * estimator(*each).rate();
        rate += estimator(*each).rate();
      }
      if (rate > 0) finish = load / rate;
    }
    return finish;
  }

  bool is_urgent() const noexcept { return slack_ < 1e-3; }

  /// A lone lane holds up no other, however slow it is. One of several has to earn its window.
  bool is_alone() const noexcept {
    return std::ranges::count_if(sessions_->all(), &lane_session::takes_data) == 1;
  }

  /// A token bucket makes a slow lane look fast at first, so a window grows no faster than the
  /// lane has delivered.
  std::size_t window(const lane_session& which) const noexcept {
    const std::size_t ample = std::max(cached_queue, estimator(which).bytes_in(1e-3));
    const std::size_t wanted = estimator(which).bytes_in(which.metrics().latency.seconds()) +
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

  /// A lane that was measured as slow would never get the work that shows it to be fast again. So
  /// it gets a small fragment now and then, for at most a hundredth of the time.
  bool needs_measuring(const lane_session& which) const noexcept {
    const double cost =
        which.metrics().latency.seconds() + estimator(which).seconds_for(smallest_fragment);
    return estimator(which).in_flight() == 0 &&
           to_seconds(now_ - estimator(which).last_used()) > std::clamp(100 * cost, 0.05, 5.0);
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
    return std::min({round_up(wanted, 4096), largest / 128 * 128, std::size_t{run}});
  }

  const session_set* sessions_;
  const transfer* work_;
  double slack_;
  time_point now_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
