#pragma once

// Cuts the bytes that arrive on a lane into packets.

#include <algorithm>
#include <utility>

#include <usbrdma/protocol/wire.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Reads one packet at a time, from bytes that are cut anywhere, and counts the packets.
class packet_reader {
 public:
  bool has_header() const noexcept { return header_fill_ == sizeof header_; }
  const packet_header& header() const noexcept { return header_; }

  /// Takes header bytes off the front of `data`. True if the header is now complete.
  bool read_header(const_bytes& data) {
    const std::size_t count = std::min(data.size(), sizeof header_ - header_fill_);
    copy_bytes(data.first(count), reinterpret_cast<std::byte*>(&header_) + header_fill_);
    data = data.subspan(count);
    header_fill_ += count;
    if (!has_header()) return false;
    expect(header_.kind >= packet_kind::ack && header_.kind <= packet_kind::fenced, "packet kind");
    expect(header_.size <= limits::chunk_bytes, "packet size");
    return true;
  }

  /// How much of the payload has arrived.
  std::size_t payload_fill() const noexcept { return payload_fill_; }

  /// Moves payload bytes from the front of `data` to `place`, as far as that reaches, or drops them
  /// if it is empty. True if the payload is now complete.
  bool read_payload(const_bytes& data, bytes place) noexcept {
    const std::size_t wanted =
        place.empty() ? header_.payload_size() - payload_fill_ : place.size();
    const std::size_t count = std::min(data.size(), wanted);
    if (place.empty()) {
      kept_ = false;
    } else {
      copy_bytes(data.first(count), place.data());
    }
    data = data.subspan(count);
    return advance(count);
  }

  /// Counts payload bytes that are in their place. True if the payload is now complete.
  bool advance(std::size_t count) noexcept {
    payload_fill_ += count;
    partial_progress_ = true;
    return payload_fill_ >= header_.payload_size();
  }

  /// False if any of the payload was dropped.
  bool kept() const noexcept { return kept_; }

  /// Counts the packet. Its header stays readable until more bytes come.
  void end_packet() noexcept {
    ++arrived_;
    header_fill_ = payload_fill_ = 0;
    kept_ = true;
    partial_progress_ = false;
  }

  std::uint64_t arrived() const noexcept { return arrived_; }

  /// Whether more of a still incomplete packet has arrived since the last call.
  bool take_partial_progress() noexcept { return std::exchange(partial_progress_, false); }

 private:
  packet_header header_;
  std::size_t header_fill_ = 0;
  std::size_t payload_fill_ = 0;
  std::uint64_t arrived_ = 0;
  bool kept_ = true;
  bool partial_progress_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
