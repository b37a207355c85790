#pragma once

// The local memory of a request, which is one buffer or a list of extents, and a cursor over it.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>

#include <usbrdma/memory/element.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Bytes of a request that are contiguous at both ends.
struct byte_extent {
  bytes local;
  std::uint64_t offset = 0;  // The sum of the sizes of the extents before it.
  std::uint64_t remote = 0;  // From the request's remote address. In a message it equals `offset`.
};

/// Walks a request's bytes in order. The caller keeps it from passing their end.
class extent_cursor {
 public:
  extent_cursor(const byte_extent& first, const byte_extent* next) noexcept
      : current_(first), next_(next) {}

  /// What is left of the current extent.
  const byte_extent& peek() noexcept {
    if (current_.local.empty()) current_ = *next_++;
    return current_;
  }

  /// Takes the rest of the current extent, or `most` bytes of it.
  byte_extent take(std::uint64_t most) noexcept {
    byte_extent taken = peek();
    const std::size_t count = std::min<std::uint64_t>(most, taken.local.size());
    taken.local = taken.local.first(count);
    current_ = {current_.local.subspan(count), taken.offset + count, taken.remote + count};
    return taken;
  }

  /// Copies `data` to the next bytes.
  void scatter(const_bytes data) noexcept {
    while (!data.empty()) {
      const bytes to = take(data.size()).local;
      std::memcpy(to.data(), data.data(), to.size());
      data = data.subspan(to.size());
    }
  }

  /// Fills `to` from the next bytes.
  void gather(bytes to) noexcept {
    while (!to.empty()) {
      const bytes from = take(to.size()).local;
      std::memcpy(to.data(), from.data(), from.size());
      to = to.subspan(from.size());
    }
  }

 private:
  byte_extent current_;
  const byte_extent* next_;
};

/// A view of the bytes that a request moves. They are all of `buffer`, unless there are `extents`.
/// Then `buffer` is either empty or holds them all, and none of them is empty.
class scattered_bytes {
 public:
  scattered_bytes() = default;

  scattered_bytes(bytes buffer, std::span<const byte_extent> extents) noexcept
      : buffer_(buffer),
        extents_(extents),
        size_(extents.empty() ? buffer.size()
                              : extents.back().offset + extents.back().local.size()) {}

  std::uint64_t size() const noexcept { return size_; }
  bool is_list() const noexcept { return !extents_.empty(); }

  /// One buffer that holds all the bytes, if there is any.
  bytes enclosing() const noexcept { return buffer_; }

  extent_cursor from(std::uint64_t offset) const noexcept {
    if (!is_list()) return {{buffer_.subspan(offset), offset, offset}, nullptr};
    const auto starts_by = [offset](const byte_extent& each) { return each.offset <= offset; };
    const byte_extent& holder = *(std::ranges::partition_point(extents_, starts_by) - 1);
    const std::size_t skipped = offset - holder.offset;
    return {{holder.local.subspan(skipped), offset, holder.remote + skipped}, &holder + 1};
  }

  /// Copies all the bytes to `to`, which has room for just that many.
  void gather(bytes to) const noexcept {
    if (is_list()) return from(0).gather(to);
    if (!to.empty()) std::memcpy(to.data(), buffer_.data(), to.size());
  }

  /// Copies `data`, which is no longer than these bytes, to their front.
  void scatter(const_bytes data) const noexcept {
    if (is_list()) return from(0).scatter(data);
    if (!data.empty()) std::memcpy(buffer_.data(), data.data(), data.size());
  }

  /// As many of the `count` bytes at `offset` as are contiguous. `count` is not zero.
  bytes contiguous(std::uint64_t offset, std::uint64_t count) const noexcept {
    return from(offset).take(count).local;
  }

 private:
  bytes buffer_;
  std::span<const byte_extent> extents_;
  std::uint64_t size_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
