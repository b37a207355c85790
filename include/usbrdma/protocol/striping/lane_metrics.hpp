#pragma once

// What is measured of a lane: its rates, its round trip and its totals.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <usbrdma/core/detail/time.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// When something left, how much its lane had delivered by then, and how long it should take.
struct flight_mark {
  time_point time;
  std::uint64_t delivered = 0;
  double expected_seconds = 0;
};

/// Measures how fast one direction of a lane delivers, counting only the time for which it has
/// work and the loops at both ends run.
///
/// A window of this rate times the round trip, plus some slack, regulates itself: while the queue
/// is shorter than the slack the measured rate rises, and with it the window.
class rate_estimator {
 public:
  /// Fewer bytes than this on an idle lane time its round trip, and say nothing of its rate.
  static constexpr std::size_t least_sample = 4096;

  void on_sent(std::size_t size, time_point now) noexcept {
    if (in_flight_ == 0) {
      if (now - last_ > stale_after) forget_for(size);
      last_ = now;
      since_idle_ = 0;
    }
    in_flight_ += size;
    since_idle_ += size;
  }

  flight_mark mark(time_point now) const noexcept { return {now, delivered_, seconds_in_flight()}; }

  /// The bytes that are in flight may have waited for up to `length` for a loop that was away.
  void on_absence(duration length) noexcept {
    delayed_ = in_flight_;
    delay_ = length;
  }

  void on_delivered(std::size_t size, time_point now,
                    const flight_mark* departure = nullptr) noexcept {
    in_flight_ -= size;
    delivered_ += size;
    const duration elapsed = now - std::exchange(last_, now);
    const bool was_delayed = delayed_ > 0;
    delayed_ -= std::min(delayed_, size);
    if (since_idle_ < least_sample) return;
    if (!was_delayed) return add_sample(size, elapsed);
    if (departure != nullptr) add_delayed_flight(*departure);
  }

  /// A probe has arrived. Nobody waited for it, so a loop may have seen it late, and it is no
  /// sample.
  void on_probe_delivered(std::size_t size, time_point now) noexcept {
    in_flight_ -= size;
    delayed_ -= std::min(delayed_, size);
    last_ = now;
  }

  /// Takes `rate` in place of all that went before, unless it is lower. Samples soon outweigh it.
  void raise_to(double rate) noexcept {
    if (std::exchange(measured_, true) && rate <= rate_) return;
    rate_ = rate;
    seconds_ = memory / 32;
    bytes_ = rate_ * seconds_;
  }

  /// How long the loops have lately left the lane to itself, with bytes in flight.
  duration absence() const noexcept { return absence_; }

  /// Whether it has yet to deliver bytes that were in flight during the last absence.
  bool is_behind() const noexcept { return delayed_ > 0; }

  /// In bytes a second. It is a guess until it has been measured.
  double rate() const noexcept { return rate_; }
  bool is_measured() const noexcept { return measured_; }
  std::size_t in_flight() const noexcept { return in_flight_; }
  std::uint64_t delivered() const noexcept { return delivered_; }

  double seconds_for(std::size_t size) const noexcept { return static_cast<double>(size) / rate_; }
  double seconds_in_flight() const noexcept { return seconds_for(in_flight_); }

  std::size_t bytes_in(double seconds) const noexcept {
    return static_cast<std::size_t>(std::clamp(rate_ * seconds, 0.0, 1e12));
  }

 private:
  static constexpr double memory = 0.02;  // Seconds of work that the rate reflects.
  static constexpr double first_guess = 1e9;
  static constexpr double least_seconds = 1e-5;
  static constexpr duration stale_after = std::chrono::milliseconds(50);
  static constexpr duration longest_absence = std::chrono::milliseconds(250);

  void add_sample(std::size_t size, duration elapsed) noexcept {
    bytes_ += static_cast<double>(size);
    seconds_ += to_seconds(elapsed);
    if (seconds_ > memory) scale(memory / seconds_);
    rate_ = bytes_ / seconds_;
    measured_ = true;
    attended_ += elapsed;
    if (2 * attended_ > absence_) absence_ = {};
  }

  /// Such a flight only bounds the rate: its bytes were on the wire for at most all of its time,
  /// and for at least that less the absence.
  void add_delayed_flight(const flight_mark& departure) noexcept {
    const duration flight = last_ - departure.time;
    const auto size = static_cast<double>(delivered_ - departure.delivered);
    rate_ = std::max(rate_, size / to_seconds(std::max(flight, delay_)));
    const duration on_wire = flight - (delay_ * 5 / 4);
    if (on_wire > duration::zero()) rate_ = std::min(rate_, size / to_seconds(on_wire));
    bytes_ = rate_ * seconds_;
    measured_ = true;
    absence_ = std::min({std::max(absence_, flight), delay_, longest_absence});
    attended_ = {};
  }

  /// After a pause the past counts for less, but still for several sends of `size`. Otherwise one
  /// that fitted a token bucket would earn the lane a share that does not.
  void forget_for(std::size_t size) noexcept {
    scale(std::clamp(8 * static_cast<double>(size) / bytes_, 1.0 / 8, 1.0));
  }

  void scale(double factor) noexcept {
    seconds_ = std::max(seconds_ * factor, least_seconds);
    bytes_ = std::max(bytes_ * factor, 1.0);
    if (seconds_ == least_seconds) bytes_ = rate_ * seconds_;
  }

  double rate_ = first_guess;
  double seconds_ = least_seconds;
  double bytes_ = first_guess * least_seconds;
  bool measured_ = false;
  std::size_t in_flight_ = 0;
  std::uint64_t since_idle_ = 0;  // The bytes sent since nothing was in flight.
  std::uint64_t delivered_ = 0;
  time_point last_;
  std::size_t delayed_ = 0;  // The bytes in flight that an absence may have held up,
  duration delay_{};         // and for how long.
  duration absence_{};
  duration attended_{};  // The time that has been measured since the last delayed flight.
};

/// The round trip of an empty lane. It falls at once and rises slowly, since a peer that was asleep
/// or busy says nothing about the lane.
class round_trip {
 public:
  /// Times packet `number`, which the peer acknowledges at once, unless another is being timed.
  void on_sent(std::uint64_t number, bool lane_is_empty, time_point now) noexcept {
    if (awaited_ != 0) return;
    awaited_ = number + 1;
    sent_at_ = now;
    may_rise_ = lane_is_empty;
  }

  void on_acknowledged(std::uint64_t count, time_point now) noexcept {
    if (count != awaited_) return;
    awaited_ = 0;
    const duration sample = now - sent_at_;
    if (sample < value_) {
      value_ = std::max(sample, shortest);
    } else if (may_rise_) {
      value_ += std::min(sample - value_, value_) / 8;
    }
  }

  void on_absence() noexcept { may_rise_ = false; }

  /// Until then, `value` is a guess.
  bool is_measured() const noexcept { return value_ != first_guess; }
  duration value() const noexcept { return value_; }
  double seconds() const noexcept { return to_seconds(value_); }

 private:
  static constexpr duration shortest = std::chrono::nanoseconds(100);
  static constexpr duration first_guess = std::chrono::milliseconds(100);

  duration value_ = first_guess;
  std::uint64_t awaited_ = 0;  // The acknowledgement that ends the timing, or zero.
  time_point sent_at_;
  bool may_rise_ = false;
};

/// The most by which fragments have lately been later than their lane's rate foretold. It fades
/// over a number of round trips, so Wi-Fi's jitter is remembered for seconds, and a moment's delay
/// on a cable for milliseconds.
class lateness_peak {
 public:
  void add(const flight_mark& departure, const round_trip& latency, time_point now) noexcept {
    const double late = to_seconds(now - departure.time) - departure.expected_seconds;
    if (late <= seconds(latency, now)) return;
    peak_ = late;
    when_ = now;
  }

  double seconds(const round_trip& latency, time_point now) const noexcept {
    return peak_ * std::max(0.0, 1 - (to_seconds(now - when_) / (memory * latency.seconds())));
  }

 private:
  static constexpr double memory = 512;  // In round trips.

  double peak_ = 0;
  time_point when_;
};

/// What a probe's result is used for, besides the lane's capacity.
struct probe_purpose {
  bool for_reads = false;  // The peer cannot be asked for padding, so the lane counts as symmetric.
  double efficiency = 0;   // The lane's rate rises to this part of the result, unless it is 0.
};

/// The probes of one lane: what they found, and when the next may go. That is soon at first, and
/// rarely once nothing changes.
class probe_record {
 public:
  bool is_due(time_point now) const noexcept { return now >= sent_at_ + interval_; }
  bool was_sent_since(time_point when) const noexcept { return sent_at_ >= when; }
  unsigned count() const noexcept { return count_; }
  const probe_purpose& purpose() const noexcept { return purpose_; }

  /// Whether a loop was away while the last probe was in flight.
  bool met_absence() const noexcept { return met_absence_; }

  /// Until a probe has had the attention of both loops, `capacity` is only a lower bound.
  bool knows_capacity() const noexcept { return knows_capacity_; }

  /// The bytes a second that the lane carries when it has the hosts to itself. A probe can only
  /// seem too slow, so the better of the last two counts, unless the rate has since fallen far
  /// below it.
  double capacity(const rate_estimator& measured) const noexcept {
    return std::clamp(std::max(latest_, previous_), measured.rate(),
                      most_above_rate * measured.rate());
  }

  /// Whether the rate has fallen that far.
  bool is_outdated(const rate_estimator& measured) const noexcept {
    return std::max(latest_, previous_) > most_above_rate * measured.rate();
  }

  void on_sent(const probe_purpose& purpose, time_point now) noexcept {
    interval_ = std::clamp(4 * interval_, first_interval, longest_interval);
    sent_at_ = now;
    purpose_ = purpose;
  }

  /// Returns the probe's rate.
  double on_delivered(std::size_t size, bool met_absence, time_point now) noexcept {
    const duration flight = std::max<duration>(now - sent_at_, std::chrono::microseconds(1));
    const double rate = static_cast<double>(size) / to_seconds(flight);
    if (count_++ > 0 && rate > 2 * std::max(latest_, previous_)) interval_ = first_interval;
    met_absence_ = met_absence;
    knows_capacity_ |= !met_absence;
    if (!met_absence || rate > latest_) previous_ = std::exchange(latest_, rate);
    return rate;
  }

 private:
  static constexpr double most_above_rate = 8;
  static constexpr duration first_interval = std::chrono::milliseconds(100);
  static constexpr duration longest_interval = std::chrono::seconds(2);

  duration interval_{};
  time_point sent_at_;
  probe_purpose purpose_;
  unsigned count_ = 0;
  bool met_absence_ = false;
  bool knows_capacity_ = false;
  double latest_ = 0;
  double previous_ = 0;
};

/// Only its session changes this.
struct lane_metrics {
  void on_absence(duration length) noexcept {
    outbound.on_absence(length);
    inbound.on_absence(length);
    latency.on_absence();
  }

  void on_fragment_delivered(const flight_mark& departure, std::size_t size, bool is_read,
                             time_point now) noexcept {
    rate_estimator& measured = is_read ? inbound : outbound;
    if (!measured.is_behind()) lateness.add(departure, latency, now);
    measured.on_delivered(size, now, &departure);
    (is_read ? bytes_received : bytes_sent) += size;
  }

  void on_probe_delivered(std::size_t size, time_point now) noexcept {
    const double rate = probes.on_delivered(size, outbound.is_behind(), now);
    outbound.on_probe_delivered(size, now);
    const auto [for_reads, efficiency] = probes.purpose();
    if (efficiency > 0) (for_reads ? inbound : outbound).raise_to(efficiency * rate);
    for (rate_estimator* direction : {&outbound, &inbound}) {
      if (!direction->is_measured() && !probes.met_absence()) direction->raise_to(rate);
    }
  }

  rate_estimator outbound;
  rate_estimator inbound;  // Of the reads that this side asked for.
  round_trip latency;
  lateness_peak lateness;
  probe_record probes;
  time_point busy_until;  // When the packets that `outbound` does not measure should have left.
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
