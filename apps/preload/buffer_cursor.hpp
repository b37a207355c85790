// Steps through the buffers of one read or write.
#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

namespace preload {

class buffer_cursor {
 public:
  explicit buffer_cursor(std::span<const iovec> buffers) noexcept : buffers_(buffers) {
    for (const iovec& each : buffers) size_ += each.iov_len;
  }

  std::size_t done() const noexcept { return done_; }
  std::size_t left() const noexcept { return size_ - done_; }

  // Each of these moves as many bytes as both sides allow, and returns how many.

  std::size_t copy_to(std::span<std::byte> target) noexcept {
    return advance(target.size(), [&](std::span<std::byte> piece, std::size_t at) {
      std::memcpy(target.data() + at, piece.data(), piece.size());
    });
  }

  std::size_t copy_from(std::span<const std::byte> source) noexcept {
    return advance(source.size(), [&](std::span<std::byte> piece, std::size_t at) {
      std::memcpy(piece.data(), source.data() + at, piece.size());
    });
  }

  std::size_t skip(std::size_t count) noexcept {
    return advance(count, [](std::span<std::byte>, std::size_t) {});
  }

 private:
  template <std::invocable<std::span<std::byte>, std::size_t> Visit>
  std::size_t advance(std::size_t most, Visit visit) noexcept {
    const std::size_t count = std::min(most, left());
    for (std::size_t at = 0; at < count;) {
      while (offset_ == buffers_.front().iov_len) {
        buffers_ = buffers_.subspan(1);
        offset_ = 0;
      }
      const std::size_t size = std::min(count - at, buffers_.front().iov_len - offset_);
      visit({static_cast<std::byte*>(buffers_.front().iov_base) + offset_, size}, at);
      offset_ += size;
      at += size;
    }
    done_ += count;
    return count;
  }

  std::span<const iovec> buffers_;
  std::size_t offset_ = 0;  // In the first of them.
  std::size_t size_ = 0;
  std::size_t done_ = 0;
};

}  // namespace preload
