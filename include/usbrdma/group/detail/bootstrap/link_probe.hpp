#pragma once

// Measures the round trip and the rate of a channel. One end leads, and tells the other the result.

#include <algorithm>
#include <cstdint>
#include <vector>

#include <usbrdma/channel/channel.hpp>
#include <usbrdma/core/when.hpp>
#include <usbrdma/io/context.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class link_probe {
 public:
  struct measurement {
    std::int64_t bytes_per_second = 0;
    std::int64_t round_trip_nanoseconds = 0;
  };

  explicit link_probe(context& owner) : block_(owner.allocate<std::byte>(block_size)) {}

  /// Doubles a burst until it lasts `burst_time`, and takes the best of `samples` that do. With one
  /// sample, a moment in which the process was not scheduled would look like a slow link.
  task<measurement> lead(channel& link, duration burst_time, int samples) {
    duration round_trip = duration::max();
    for (int ping = 0; ping <= 2 * samples; ++ping) {
      const duration time = co_await time_burst(link, 0);
      round_trip = std::min(round_trip, time);
    }
    double rate = 0;
    for (std::uint32_t blocks = 1; samples > 0 && burst_time > duration::zero();) {
      const duration time = co_await time_burst(link, blocks);
      if (time < burst_time && blocks < most_blocks) {
        blocks *= 2;
        continue;
      }
      const double seconds = to_seconds(std::max(time - round_trip, time / 2));
      rate = std::max(rate, static_cast<double>(blocks * block_size) / seconds);
      --samples;
    }
    const measurement found{static_cast<std::int64_t>(rate),
                            std::chrono::nanoseconds(round_trip).count()};
    co_await link.send_value(end_marker, control_tag);
    co_await link.send_value(found, control_tag);
    co_return found;
  }

  task<measurement> follow(channel& link) {
    for (;;) {
      auto blocks = co_await link.recv_value<std::uint32_t>(control_tag);
      if (blocks > most_blocks) break;
      co_await burst(link, blocks, false);
      co_await link.send_value(blocks, control_tag);
    }
    const auto found = co_await link.recv_value<measurement>(control_tag);
    if (found.bytes_per_second >= 0 && found.round_trip_nanoseconds >= 0) co_return found;
    throw error(errc::protocol_error,
                concat(printable(link.peer_id()), " reports a negative rate or round trip"));
  }

 private:
  static constexpr std::size_t block_size = std::size_t{256} << 10;
  static constexpr std::uint32_t most_blocks = 1 << 16;
  static constexpr std::uint32_t end_marker = most_blocks + 1;
  static constexpr std::uint32_t in_flight = 8;
  static inline const tag control_tag{1};
  static inline const tag data_tag{2};

  task<duration> time_burst(channel& link, std::uint32_t blocks) {
    const time_point start = clock::now();
    co_await link.send_value(blocks, control_tag);
    co_await burst(link, blocks, true);
    co_await link.recv_value<std::uint32_t>(control_tag);
    co_return clock::now() - start;
  }

  /// Counts `blocks` down to zero.
  task<> burst(channel& link, std::uint32_t& blocks, bool sending) {
    std::vector<task<>> workers;
    while (workers.size() < in_flight) workers.push_back(move_blocks(link, blocks, sending));
    return when_all(std::move(workers));
  }

  // Every block holds only zeros, so all the transfers can share one buffer.
  task<> move_blocks(channel& link, std::uint32_t& left, bool sending) {
    while (left > 0) {
      --left;
      if (sending) co_await link.send(block_, data_tag);
      if (!sending) co_await link.recv(block_, data_tag);
    }
  }

  region<std::byte> block_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
