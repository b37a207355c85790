#pragma once

// A pipe of bytes over SEND and RECV: the buffers, and the credits that guard them. It makes no
// verbs call itself.
//
// A SEND that finds no receive can kill a USB4 queue pair, so each needs a credit: one receive that
// the peer has posted and told of. Every message carries its sender's running total of them.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>
#include <vector>

#include <usbrdma/memory/mapping.hpp>

namespace usbrdma::detail {

struct pipe_header {
  /// How many messages came before this one, and how many receives its sender has posted. Both
  /// wrap.
  std::uint32_t sequence;
  std::uint32_t receives_posted;
};

/// The receive buffers of one end.
struct pipe_shape {
  static constexpr std::uint32_t fewest_slots = 8;
  static constexpr std::uint32_t most_slots = 32;
  static constexpr std::uint32_t smallest_slot = 4096;
  static constexpr std::uint32_t largest_slot = 16384;

  std::uint32_t slots = 0;
  std::uint32_t slot_size = 0;

  constexpr std::size_t size() const noexcept { return std::size_t{slots} * slot_size; }
};

/// Packs outgoing bytes into messages, in a ring from which the device sends them.
class pipe_sender {
 public:
  /// A message may be opened while there are more credits than its purpose's number. So data can
  /// never use up those that the two ends need in order to get going again.
  enum class purpose : std::uint8_t { credits = 0, probe = 1, data = 2 };

  static constexpr std::uint32_t max_in_flight = 2 * pipe_shape::most_slots;

  pipe_sender(bytes ring, std::uint32_t peer_slots, std::size_t largest_message) noexcept
      : ring_(ring), largest_(largest_message), peer_slots_(peer_slots), granted_(peer_slots) {}

  bool is_open() const noexcept { return !open_.empty(); }

  bool can_open(purpose why) const noexcept {
    return granted_ - sequence_ > static_cast<std::uint32_t>(why) && in_flight_ < max_in_flight &&
           tail_ - head_ < ring_.size();
  }

  void open() noexcept {
    // Starting again at the front keeps small messages in the cache, and large ones whole.
    if (in_flight_ == 0) head_ = tail_ = round_up(tail_, ring_.size());
    const std::size_t at = tail_ % ring_.size();
    const std::size_t room = std::min(ring_.size() - at, ring_.size() - (tail_ - head_));
    open_ = ring_.subspan(at, std::min(room, largest_));
    used_ = sizeof(pipe_header);
  }

  /// Copies what fits into the open message, and returns the count.
  std::size_t append(const_bytes data) noexcept {
    const std::size_t count = std::min(data.size(), open_.size() - used_);
    std::memcpy(open_.data() + used_, data.data(), count);
    used_ += count;
    return count;
  }

  /// Returns the finished message. Until `release` is given `end()`, it stays as it is.
  const_bytes close(std::uint32_t receives_posted) noexcept {
    const pipe_header header{sequence_++, receives_posted};
    std::memcpy(open_.data(), &header, sizeof header);
    tail_ += round_up(used_, alignment);
    ++in_flight_;
    return std::exchange(open_, {}).first(used_);
  }

  /// The position after the last message that was closed. It only grows.
  std::uint64_t end() const noexcept { return tail_; }

  void release(std::uint64_t position) noexcept {
    head_ = position;
    --in_flight_;
  }

  bool released(std::uint64_t position) const noexcept { return head_ >= position; }

  /// Takes the peer's running total. False if it shrinks, or promises more than the peer has.
  bool grant(std::uint32_t total) noexcept {
    const std::uint32_t credits = total - sequence_;
    if (credits > peer_slots_ || credits < granted_ - sequence_) return false;
    granted_ = total;
    return true;
  }

 private:
  static constexpr std::size_t alignment = 64;

  bytes ring_;
  std::size_t largest_;
  std::uint32_t peer_slots_;
  std::uint32_t granted_;
  std::uint32_t sequence_ = 0;
  std::uint32_t in_flight_ = 0;
  std::uint64_t head_ = 0;
  std::uint64_t tail_ = 0;
  bytes open_;
  std::size_t used_ = 0;
};

/// The slots that messages arrive in. Each goes round: posted, arrived, consumed, posted again.
class pipe_receiver {
 public:
  /// The count of slots is a power of two, so that the running totals may wrap.
  pipe_receiver(bytes memory, pipe_shape shape)
      : memory_(memory), shape_(shape), announced_(shape.slots), lengths_(shape.slots) {}

  /// Notes a message of `length` bytes in the next slot. Nothing if it is not the next message.
  std::optional<pipe_header> arrive(std::uint32_t length) noexcept {
    pipe_header header{};
    if (length < sizeof header || length > shape_.slot_size) return std::nullopt;
    std::memcpy(&header, slot(arrived_).data(), sizeof header);
    if (header.sequence != arrived_) return std::nullopt;
    lengths_[arrived_++ % shape_.slots] = length;
    return header;
  }

  bool has_message() const noexcept { return consumed_ != arrived_; }

  /// The bytes of the oldest message, which stay until its slot is posted again.
  const_bytes consume() noexcept {
    const std::uint32_t number = consumed_++;
    return slot(number).first(lengths_[number % shape_.slots]).subspan(sizeof(pipe_header));
  }

  /// How many slots to post now: none, until there are enough to be worth a system call.
  std::uint32_t slots_to_post() const noexcept {
    const std::uint32_t free = shape_.slots - (posted_ - consumed_);
    return free >= shape_.slots / 4 ? free : 0;
  }

  bytes post_next() noexcept { return slot(posted_++); }

  /// The total to put in a message.
  std::uint32_t announce() noexcept { return announced_ = posted_; }

  /// Whether the peer is running out of credit, and so should not wait for a message to bring more.
  bool owes_credits() const noexcept {
    return announced_ != posted_ && announced_ - arrived_ <= shape_.slots / 2;
  }

 private:
  bytes slot(std::uint32_t number) const noexcept {
    return memory_.subspan(std::size_t{number % shape_.slots} * shape_.slot_size, shape_.slot_size);
  }

  bytes memory_;
  pipe_shape shape_;
  std::uint32_t posted_ = 0;
  std::uint32_t arrived_ = 0;
  std::uint32_t consumed_ = 0;
  std::uint32_t announced_;
  std::vector<std::uint32_t> lengths_;
};

}  // namespace usbrdma::detail
