// Test data that shows when bytes are missing, misplaced, stale or changed.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>

namespace cli {

/// A sequence of 64-bit words that differs for every stream, message and position.
///
/// Writing and reading every byte would cost as much as sending it, so a `sampled` pattern covers
/// only the first word of each 4 KiB, and the end.
class pattern {
 public:
  enum class cover : bool { sampled, whole };

  pattern(std::uint64_t stream, std::uint64_t message, cover coverage = cover::whole)
      : first_(scramble(scramble(stream) + message)), coverage_(coverage) {}

  /// The pattern of what follows the first `offset` bytes, a multiple of 8.
  pattern from(std::size_t offset, cover coverage) const {
    pattern rest = *this;
    rest.first_ = word_at(offset);
    rest.coverage_ = coverage;
    return rest;
  }

  void fill(std::span<std::byte> bytes) const {
    visit(bytes.size(), [&](std::size_t offset, std::uint64_t word, std::size_t length) {
      std::memcpy(bytes.data() + offset, &word, length);
      return true;
    });
  }

  /// The offset of the first word that `fill` would not have written.
  std::optional<std::size_t> mismatch(std::span<const std::byte> bytes) const {
    std::optional<std::size_t> found;
    visit(bytes.size(), [&](std::size_t offset, std::uint64_t word, std::size_t length) {
      if (std::memcmp(bytes.data() + offset, &word, length) == 0) return true;
      found = offset;
      return false;
    });
    return found;
  }

 private:
  static constexpr std::size_t word_size = sizeof(std::uint64_t);
  static constexpr std::size_t sample_interval = 4096;
  static constexpr std::uint64_t odd_step = 0x9e3779b97f4a7c15;

  static std::uint64_t scramble(std::uint64_t value) {
    value = (value + 1) * odd_step;
    return (value ^ (value >> 29)) * odd_step;
  }

  std::uint64_t word_at(std::size_t offset) const { return first_ + offset / word_size * odd_step; }

  template <class Visitor>
  void visit(std::size_t size, Visitor keep_going) const {
    const bool whole = coverage_ == cover::whole || size <= sample_interval;
    const std::size_t stride = whole ? word_size : sample_interval;
    const std::size_t tail = size - size % word_size;
    for (std::size_t offset = 0; offset < tail; offset += stride) {
      if (!keep_going(offset, word_at(offset), word_size)) return;
    }
    if (!whole && !keep_going(tail - word_size, word_at(tail - word_size), word_size)) return;
    if (tail < size) keep_going(tail, word_at(tail), size - tail);
  }

  std::uint64_t first_;
  cover coverage_;
};

}  // namespace cli
