// The receiving half of a stream's flow control.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <vector>

#include "frames.hpp"

namespace streams {

/// The data frames of one stream that have arrived and are not yet consumed, back in order: frames
/// of different sizes overtake each other.
///
/// The far end sends only as many as fit here, so they can always be taken off the channel at once.
/// That is why a stream that nobody reads holds up no other.
class receive_window {
 public:
  /// The slots are a power of two, so that frame numbers may wrap round.
  explicit receive_window(std::uint32_t limit) : limit_(limit), slots_(std::bit_ceil(limit)) {}

  void add(frame data) {
    const std::uint32_t number = data.head().value;
    expect(number - consumed_ < limit_ && !slot(number), "data beyond its credit");
    slot(number).emplace(std::move(data));
    while (size() < limit_ && slot(in_order_)) ++in_order_;
  }

  /// How many frames are ready, with none missing before them.
  std::uint32_t size() const noexcept { return in_order_ - consumed_; }
  bool empty() const noexcept { return size() == 0; }
  frame& operator[](std::uint32_t index) noexcept { return *slot(consumed_ + index); }

  /// The number of the first frame that has not arrived.
  std::uint32_t next_number() const noexcept { return in_order_; }

  void pop() noexcept { slot(consumed_++).reset(); }

  void clear() noexcept {
    for (std::optional<frame>& each : slots_) each.reset();
    consumed_ = in_order_;
  }

  bool owes_credit() const noexcept { return consumed_ - credited_ >= credit_batch; }
  std::uint32_t take_credit() noexcept { return consumed_ - std::exchange(credited_, consumed_); }

 private:
  std::optional<frame>& slot(std::uint32_t number) noexcept {
    return slots_[number % slots_.size()];
  }

  std::uint32_t limit_;
  std::vector<std::optional<frame>> slots_;
  std::uint32_t in_order_ = 0;
  std::uint32_t consumed_ = 0;
  std::uint32_t credited_ = 0;
};

}  // namespace streams
