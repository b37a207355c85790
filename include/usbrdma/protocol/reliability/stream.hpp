#pragma once

// The stream carries small messages and all control frames, exactly once and in order, over
// whichever lanes are best. Both ends have a ring of one size, and a segment has the same place in
// each, so one that arrives early needs no allocation.

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include <usbrdma/core/detail/fifo.hpp>
#include <usbrdma/memory/detail/mapping.hpp>
#include <usbrdma/protocol/wire.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

constexpr std::size_t frame_size(std::size_t body_and_tail) noexcept {
  return round_up(sizeof(frame_header) + body_and_tail, 8);
}

/// The sending half. The ring keeps each segment until it is acknowledged, for replay.
class outgoing_stream : immovable {
 public:
  struct segment {
    std::uint32_t position = 0;
    std::uint32_t size = 0;
    bool acknowledged = false;
    list<request, request> sends;  // They complete when a lane has taken it.
  };

  explicit outgoing_stream(request_table& requests) : requests_(&requests) {}

  /// Adds a small message, unless that would leave control frames no room.
  bool try_put(request& send) {
    const frame::message body{send.key, send.type};
    const scattered_bytes payload = send.payload();
    const std::size_t size = frame_size(sizeof body + payload.size());
    std::byte* room = overflow_.empty() ? reserve(size, control_reserve) : nullptr;
    if (room == nullptr) return false;
    payload.gather(encode(room, body, payload.size()));
    send.where = request::stage::copied;
    send.segment = segments_.next() - 1;
    if (send.holds_up_flush) flush_segments_ = segments_.next();
    segments_.back().sends.push_back(send);
    return true;
  }

  /// Adds a control frame. If the ring is full it waits, for acknowledgements and never for credit.
  template <wire_struct Body>
  void put(const Body& body, const_bytes tail = {}) {
    if (sealed_) return;
    sealed_ = Body::kind == frame_kind::close;
    const std::size_t size = frame_size(sizeof body + tail.size());
    std::byte* room = overflow_.empty() ? reserve(size, 0) : nullptr;
    if (room == nullptr) {
      overflow_.resize(overflow_.size() + size);
      room = &overflow_[overflow_.size() - size];
    }
    copy_bytes(tail, encode(room, body, tail.size()).data());
  }

  /// The bytes of control frames that wait for room.
  std::size_t overflow() const noexcept { return overflow_.size() - overflow_taken_; }

  /// The bytes of the ring that wait for acknowledgements.
  std::size_t taken() noexcept {
    if (segments_.empty()) return 0;
    const std::size_t tail = segments_.front().position;
    return head_ > tail ? head_ - tail : limits::stream_bytes + head_ - tail;
  }

  /// Whether half the ring is taken. One unacknowledged segment would then soon block the stream.
  bool is_crowded() noexcept {
    return 2 * taken() > limits::stream_bytes || 2 * segments_.size() > limits::segments;
  }

  bool has_unsent() const noexcept { return !replays_.empty() || handed_ != segments_.next(); }

  /// The segment that should go next. There must be one.
  std::uint64_t peek() noexcept { return replays_.empty() ? handed_ : replays_.front(); }

  void mark_handed() noexcept {
    if (replays_.empty()) {
      ++handed_;
    } else {
      replays_.pop();
    }
  }

  std::uint32_t position_of(std::uint64_t number) noexcept { return segments_[number].position; }

  const_bytes bytes_of(std::uint64_t number) noexcept {
    return {&ring_[segments_[number].position], segments_[number].size};
  }

  void on_written(std::uint64_t number) noexcept {
    while (request* send = segments_[number].sends.pop_front()) requests_->complete(*send, success);
  }

  void on_acknowledged(std::uint64_t number) {
    on_written(number);
    segments_[number].acknowledged = true;
    while (!segments_.empty() && segments_.front().acknowledged) segments_.pop();
    if (!overflow_.empty()) drain_overflow();
  }

  void replay(std::uint64_t number) { replays_.push(number); }

  /// Detaches a copied send from its segment. The message is still sent.
  void forget(request& send) noexcept { segments_[send.segment].sends.erase(send); }

  /// How many segments the peer must acknowledge to have every message that was put so far.
  std::uint64_t flush_segments() const noexcept { return flush_segments_; }
  bool acknowledged(std::uint64_t count) const noexcept { return segments_.first() >= count; }
  bool drained() const noexcept { return segments_.empty() && overflow_.empty(); }

 private:
  static constexpr std::size_t control_reserve = std::size_t{64} << 10;

  /// Writes a frame but for its tail, and returns the place for that.
  template <wire_struct Body>
  static bytes encode(std::byte* to, const Body& body, std::size_t tail_size) noexcept {
    const std::size_t size = sizeof body + tail_size;
    const frame_header header{.kind = Body::kind, .size = static_cast<std::uint32_t>(size)};
    std::memset(to + frame_size(size) - 8, 0, 8);
    std::memcpy(to, &header, sizeof header);
    std::memcpy(to + sizeof header, &body, sizeof body);
    return {to + sizeof header + sizeof body, tail_size};
  }

  /// Reserves `size` contiguous bytes in the ring if `spare` more could follow, or returns null.
  std::byte* reserve(std::size_t size, std::size_t spare) {
    // An empty ring starts again from the front, which is still in the cache.
    if (segments_.empty()) head_ = 0;
    const std::size_t tail = segments_.empty() ? 0 : segments_.front().position;
    const bool wrapped = !segments_.empty() && head_ <= tail;
    std::size_t at = head_;
    if (head_ + size + spare > (wrapped ? tail : limits::stream_bytes)) {
      if (wrapped || size + spare > tail) return nullptr;
      at = 0;
    }
    const bool extends = handed_ != segments_.next() && at == head_ &&
                         segments_.back().size + size <= limits::segment_bytes;
    if (!extends) {
      if (segments_.size() == limits::segments) return nullptr;
      segments_.push({}).position = static_cast<std::uint32_t>(at);
    }
    segments_.back().size += static_cast<std::uint32_t>(size);
    head_ = at + size;
    return &ring_[at];
  }

  void drain_overflow() {
    while (overflow_taken_ < overflow_.size()) {
      const const_bytes rest = std::span(overflow_).subspan(overflow_taken_);
      const_bytes cursor = rest;
      const std::size_t size = frame_size(take<frame_header>(cursor, "own frame").size);
      std::byte* room = reserve(size, 0);
      if (room == nullptr) break;
      copy_bytes(rest.first(size), room);
      overflow_taken_ += size;
    }
    if (2 * overflow_taken_ < overflow_.size()) return;
    overflow_.erase(overflow_.begin(),
                    overflow_.begin() + static_cast<std::ptrdiff_t>(overflow_taken_));
    overflow_taken_ = 0;
  }

  request_table* requests_;
  std::unique_ptr<std::byte[]> ring_ =
      std::make_unique_for_overwrite<std::byte[]>(limits::stream_bytes);
  std::size_t head_ = 0;
  fifo<segment> segments_{256};
  std::uint64_t handed_ = 0;  // The first segment that no session has had, and that can still grow.
  std::uint64_t flush_segments_ = 0;
  fifo<std::uint64_t> replays_{16};
  std::vector<std::byte> overflow_;
  std::size_t overflow_taken_ = 0;
  bool sealed_ = false;
};

/// The receiving half. It consumes each segment as soon as all earlier ones have arrived, so the
/// sender may reuse a place in the ring as soon as everything before it is acknowledged.
class incoming_stream : immovable {
 public:
  /// The place in the ring for a segment that cannot be read straight from the lane's buffer.
  bytes place_for(const packet_header& header) {
    check(header);
    return {&ring_[header.offset], header.size};
  }

  /// If this segment is the next in sequence, calls `read(kind, body)` for its frames and those
  /// that follow.
  template <class Read>
  bool try_read(const packet_header& header, const_bytes frames, Read read) {
    check(header);
    if (header.id != next_) return false;
    read_frames(frames, read);
    read_held(read);
    return true;
  }

  /// The same for a segment that has landed in the ring, where it waits for any earlier segment.
  template <class Read>
  void on_landed(const packet_header& header, Read read) {
    check(header);
    held_[header.id % limits::segments] = {static_cast<std::uint32_t>(header.offset), header.size};
    ++held_count_;
    read_held(read);
  }

 private:
  struct place {
    std::uint32_t position = 0;
    std::uint32_t size = 0;
  };

  // The count saves a cache miss for each segment that arrives in order.
  bool is_held(std::uint64_t number) const noexcept {
    return held_count_ > 0 && held_[number % limits::segments].size != 0;
  }

  void check(const packet_header& header) const {
    expect(header.size > 0 && header.size <= limits::longest_segment, "segment size");
    expect(fits(header.offset, header.size, limits::stream_bytes), "segment position");
    expect(header.id - next_ < limits::segments && !is_held(header.id), "segment number");
  }

  template <class Read>
  void read_held(Read& read) {
    while (is_held(next_)) {
      --held_count_;
      const place next = std::exchange(held_[next_ % limits::segments], {});
      read_frames({&ring_[next.position], next.size}, read);
    }
  }

  template <class Read>
  void read_frames(const_bytes frames, Read& read) {
    ++next_;
    while (!frames.empty()) {
      const auto header = take<frame_header>(frames, "frame header");
      const std::size_t padded = round_up(header.size, 8);
      expect(padded <= frames.size(), "frame size");
      read(header.kind, frames.first(header.size));
      frames = frames.subspan(padded);
    }
  }

  std::unique_ptr<std::byte[]> ring_ =
      std::make_unique_for_overwrite<std::byte[]>(limits::stream_bytes);
  std::uint64_t next_ = 0;
  std::size_t held_count_ = 0;
  std::array<place, limits::segments> held_{};
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
