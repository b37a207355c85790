#pragma once

// What is measured of a lane: its rates, its round trip and its totals.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <usbrdma/core/detail/time.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// When something left, and how much its lane had delivered by then.
struct flight_mark {
  time_point time;
  std::uint64_t delivered = 0;
};

/// Measures how fast one direction of a lane delivers, counting only the time for which it has
/// work and the loops at both ends run.
///
/// A window of this rate times the round trip, plus some slack, regulates itself: while the queue
/// is shorter than the slack the measured rate rises, and with it the window.
class rate_estimator {
 public:
  void on_sent(std::size_t size, time_point now) noexcept {
    if (in_flight_ == 0) {
      if (now - last_ > stale_after) scale(1.0 / 8);
      last_ = now;
    }
    in_flight_ += size;
  }

  flight_mark mark(time_point now) const noexcept { return {now, delivered_}; }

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
    if (delayed_ == 0) return add_sample(size, elapsed);
    delayed_ -= std::min(delayed_, size);
    if (departure != nullptr) add_delayed_flight(*departure);
  }

  /// How long the loops have lately left the lane to itself, with bytes in flight.
  duration absence() const noexcept { return absence_; }

  /// Whether it has yet to deliver bytes that were in flight during the last absence.
  bool is_behind() const noexcept { return delayed_ > 0; }

  /// In bytes a second. It is a guess until something has been delivered.
  double rate() const noexcept { return rate_; }
  std::size_t in_flight() const noexcept { return in_flight_; }
  std::uint64_t delivered() const noexcept { return delivered_; }
  time_point last_used() const noexcept { return last_; }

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
    absence_ = std::min({std::max(absence_, flight), delay_, longest_absence});
    attended_ = {};
  }

  void scale(double factor) noexcept {
    seconds_ = std::max(seconds_ * factor, least_seconds);
    bytes_ = std::max(bytes_ * factor, 1.0);
    if (seconds_ == least_seconds) bytes_ = rate_ * seconds_;
  }

  double rate_ = first_guess;
  double seconds_ = least_seconds;
  double bytes_ = first_guess * least_seconds;
  std::size_t in_flight_ = 0;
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

  duration value() const noexcept { return value_; }
  double seconds() const noexcept { return to_seconds(value_); }

 private:
  static constexpr duration shortest = std::chrono::nanoseconds(100);

  duration value_ = std::chrono::milliseconds(100);
  std::uint64_t awaited_ = 0;  // The acknowledgement that ends the timing, or zero.
  time_point sent_at_;
  bool may_rise_ = false;
};

/// Only its session changes this.
struct lane_metrics {
  void on_absence(duration length) noexcept {
    outbound.on_absence(length);
    inbound.on_absence(length);
    latency.on_absence();
  }

  rate_estimator outbound;
  rate_estimator inbound;  // Of the reads that this side asked for.
  round_trip latency;
  time_point busy_until;  // When the packets that `outbound` does not measure should have left.
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
