#pragma once

// The packets of one session, from when they are queued until they are acknowledged.

#include <algorithm>
#include <array>
#include <memory>

#include <usbrdma/core/detail/fifo.hpp>
#include <usbrdma/protocol/lane.hpp>
#include <usbrdma/protocol/striping/transfer.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

struct packet {
  packet_header header;
  const_bytes payload;
  fragment* part = nullptr;
  bool measured = false;
  std::unique_ptr<std::byte[]> spill;  // A copy of the payload, made by `detach`.
};

/// Numbers packets, writes them to a lane's pipe, and keeps each until the peer acknowledges it.
class send_window {
 public:
  const fifo<packet>& packets() const noexcept { return packets_; }

  /// Returns the window's copy of `header`. The packet is built in its place, because moving one
  /// that was just written field by field stalls the CPU, and a list has one for each extent.
  packet_header& push(const packet_header& header, const_bytes payload, fragment* part,
                      bool measured) {
    if (header.has(packet_flag::prompt)) {
      last_prompt_ = packets_.next() + 1;
    } else if (header.kind != packet_kind::ack) {
      last_lazy_ = packets_.next() + 1;
      lazy_bytes_ += lazy_size(payload);
    }
    packet& entry = packets_.extend();
    entry.payload = {payload.data(), payload.size()};
    entry.part = part;
    entry.measured = measured;
    return entry.header = header;
  }

  bool has_unwritten() const noexcept { return written_ != packets_.next(); }

  /// Offers unwritten packets to the lane, and calls `on_written` for each that it has now taken
  /// whole. False if it took less than it was offered.
  template <class OnWritten>
  bool write_some(lane& to, OnWritten on_written) {
    std::size_t count = 0;
    std::size_t offered = 0;
    std::size_t skip = partly_;
    for (std::uint64_t number = written_; number != packets_.next() && count + 2 <= parts_.size();
         ++number) {
      for (const const_bytes part : {bytes_of(packets_[number].header), packets_[number].payload}) {
        const std::size_t skipped = std::min(skip, part.size());
        skip -= skipped;
        if (skipped == part.size()) continue;
        parts_[count++] = part.subspan(skipped);
        offered += part.size() - skipped;
      }
    }
    const std::size_t taken = to.send(std::span(parts_).first(count));
    count_written(taken, on_written);
    return taken == offered;
  }

  /// The lane has taken `count` more bytes. Calls `on_written` for each packet that they complete.
  template <class OnWritten>
  void count_written(std::size_t count, OnWritten on_written) {
    partly_ += count;
    while (has_unwritten()) {
      const std::size_t size = sizeof(packet_header) + packets_[written_].payload.size();
      if (partly_ < size) break;
      partly_ -= size;
      on_written(packets_[written_++]);
    }
  }

  /// Stops referring to the unwritten payloads for which `concerns` is true. A read reply that has
  /// not begun to leave becomes a refusal, and `on_refused` gets its size. Any other payload is
  /// copied, so that a packet is never torn.
  template <class Concerns, class OnRefused>
  void detach(Concerns concerns, OnRefused on_refused) {
    for (std::uint64_t number = written_; number != packets_.next(); ++number) {
      packet& entry = packets_[number];
      if (entry.payload.empty() || entry.spill || !concerns(entry)) continue;
      if (entry.header.kind == packet_kind::reply && (number != written_ || partly_ == 0)) {
        on_refused(std::exchange(entry.payload, {}).size());
        entry.header.flags |= packet_flag::refused;
        entry.header.size = 0;
        entry.measured = false;
        continue;
      }
      entry.spill = std::make_unique_for_overwrite<std::byte[]>(entry.payload.size());
      copy_bytes(entry.payload, entry.spill.get());
      entry.payload = {entry.spill.get(), entry.payload.size()};
    }
  }

  bool is_possible(std::uint64_t ack) const noexcept {
    return ack >= peer_ack_ && ack <= packets_.next();
  }

  /// False if `ack` is no news.
  bool acknowledge(std::uint64_t ack) noexcept { return std::exchange(peer_ack_, ack) != ack; }

  /// Whether the oldest packet is both acknowledged and written. If the peer copies bytes straight
  /// from our memory, the acknowledgement can come before the lane reports them as written.
  bool can_retire() const noexcept { return packets_.first() < std::min(peer_ack_, written_); }

  packet retire() noexcept {
    packet done = packets_.pop();
    if (!done.header.has(packet_flag::prompt)) lazy_bytes_ -= lazy_size(done.payload);
    return done;
  }

  /// The acknowledgement that covers every packet which the peer must acknowledge at once.
  std::uint64_t last_prompt() const noexcept { return last_prompt_; }

  /// Whether there are such packets.
  bool awaits_promptly() const noexcept { return last_prompt_ > packets_.first(); }

  /// Whether there are packets whose acknowledgement the peer may delay.
  bool awaits_lazily() const noexcept {
    return last_lazy_ > std::max(packets_.first(), last_prompt_);
  }

  /// Whether so much awaits a delayed acknowledgement that the next packet should ask for one.
  bool should_prompt() const noexcept {
    return lazy_bytes_ >= limits::segment_bytes || packets_.size() >= 64;
  }

 private:
  /// One long message alone would reach the limit, so it is left out. Few are in flight at once.
  static std::size_t lazy_size(const_bytes payload) noexcept {
    return payload.size() <= limits::segment_bytes ? payload.size() : 0;
  }

  fifo<packet> packets_{256};
  std::uint64_t written_ = 0;  // Packets that the lane has taken whole,
  std::size_t partly_ = 0;     // and bytes of the next.
  std::uint64_t peer_ack_ = 0;
  std::uint64_t last_prompt_ = 0;  // The ack that covers the last prompt, and lazy, packet.
  std::uint64_t last_lazy_ = 0;
  std::size_t lazy_bytes_ = 0;
  std::array<const_bytes, lane::max_parts> parts_;  // A local would be cleared on every call.
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
