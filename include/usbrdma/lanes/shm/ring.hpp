#pragma once

// The writer and the reader of a ring of records in shared memory. The reader polls the header of
// the next record itself, so a small message moves only its own cache lines between processors. It
// polls the lines after the header too, so that they all move at the same time.

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include <usbrdma/lanes/shm/layout.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Turns positions into addresses in a ring. A position is a count of bytes that never wraps, and
/// each end keeps its own in private memory.
class shm_cursor {
 protected:
  /// The cells that the reader polls, which hold a message of up to 112 bytes.
  static constexpr std::size_t polled_cells = 3;

  explicit shm_cursor(shm_pipe& pipe) noexcept : pipe_(&pipe) {}

  static constexpr std::size_t footprint(std::size_t payload) noexcept {
    return round_up(sizeof(shm_header) + payload, shm_pipe::cell);
  }

  shm_pipe& pipe() const noexcept { return *pipe_; }
  std::uint64_t& word_at(std::uint64_t at) const noexcept {
    return pipe_->ring[at % shm_pipe::size / 8];
  }
  std::byte* payload_at(std::uint64_t at) const noexcept {
    return reinterpret_cast<std::byte*>(&word_at(at) + 1);
  }

  /// The longest payload that can start at `at`, since a record never wraps round the ring's end.
  static std::size_t longest_at(std::uint64_t at) noexcept {
    return shm_pipe::size - at % shm_pipe::size - sizeof(shm_header);
  }

 private:
  shm_pipe* pipe_;
};

class shm_writer : shm_cursor {
 public:
  /// Short enough that the reader copies one record out while the next is copied in.
  static constexpr std::size_t longest_record = shm_pipe::size / 8 - sizeof(shm_header);

  explicit shm_writer(shm_pipe& pipe) noexcept : shm_cursor(pipe) {}

  /// Adds what fits of `data` to the open record, and returns the count of bytes.
  std::size_t append(const_bytes data) noexcept {
    const std::size_t wanted =
        std::min({filled_ + data.size(), longest_record, longest_at(start_)});
    if (wanted > room()) look_for_room();
    const std::size_t count = std::min(wanted, room()) - filled_;
    std::memcpy(payload_at(start_) + filled_, data.data(), count);
    filled_ += count;
    return count;
  }

  /// Makes all of `parts` the open record, which must be empty, and returns the count of bytes.
  /// Zero, unless they are whole words and fit the cells that the reader polls.
  ///
  /// Each poll takes those lines from this processor, and a store must then wait for them again. So
  /// no store spans two lines, as one of `memcpy`'s may, and those to the header's line come last.
  std::size_t fill_short(std::span<const const_bytes> parts) noexcept {
    constexpr std::size_t word_size = sizeof(std::uint64_t);
    std::size_t size = 0;
    for (const const_bytes part : parts) {
      size += part.size();
      if (part.size() % word_size != 0 || footprint(size) > polled_cells * shm_pipe::cell) return 0;
    }
    if (size > std::min(room(), longest_at(start_))) return 0;
    filled_ = size;
    std::uint64_t* to = &word_at(start_) + (size / word_size);
    for (std::size_t index = parts.size(); index-- != 0;) {
      const const_bytes part = parts[index];
      for (std::size_t end = part.size(); end != 0; end -= word_size) {
        std::uint64_t word = 0;
        std::memcpy(&word, &part[end - word_size], word_size);
        shm_word(*to--).store(word, std::memory_order_relaxed);
      }
    }
    return size;
  }

  /// Lets the reader see the open record. False if it is empty.
  bool publish(shm_header::kind what) noexcept {
    if (filled_ == 0) return false;
    const std::uint64_t next = start_ + footprint(filled_);
    cleared_ = std::max(cleared_, next);
    clear_headers_until(next + shm_pipe::cell);
    const shm_header header{what, static_cast<std::uint32_t>(filled_)};
    // A locked store would wait for the payload's stores, and lose the line to a poll meanwhile.
    shm_word(word_at(start_))
        .store(std::bit_cast<std::uint64_t>(header), std::memory_order_release);
    std::atomic_thread_fence(
        std::memory_order_seq_cst);  // For the check whether the reader sleeps.
    start_ = next;
    filled_ = 0;
    // Clear further headers in advance, so that the next small record does not have to wait for
    // that.
    clear_headers_until(std::min(next + 8 * shm_pipe::cell, consumed_ + shm_pipe::size));
    return true;
  }

  /// Whether any of a new record would fit.
  bool has_room() noexcept {
    if (room() == 0) look_for_room();
    return room() != 0;
  }

  /// Whether the reader has claimed progress that it cannot have made.
  bool saw_bad_progress() const noexcept { return saw_bad_progress_; }

 private:
  /// The longest payload of the open record. One cell stays free, for the next header.
  std::size_t room() const noexcept {
    const std::size_t free = consumed_ + shm_pipe::size - shm_pipe::cell - start_;
    return free == 0 ? 0 : free - sizeof(shm_header);
  }

  void look_for_room() noexcept {
    const std::uint64_t claimed = shm_word(pipe().consumed).load();
    saw_bad_progress_ |= claimed < consumed_ || claimed > start_ || claimed % shm_pipe::cell != 0;
    if (!saw_bad_progress_) consumed_ = claimed;
  }

  /// Zeroes the first word of each cell, so that payload from the last lap is not taken for a
  /// header.
  void clear_headers_until(std::uint64_t end) noexcept {
    for (; cleared_ < end; cleared_ += shm_pipe::cell) {
      shm_word(word_at(cleared_)).store(0, std::memory_order_relaxed);
    }
  }

  std::uint64_t start_ = 0;
  std::size_t filled_ = 0;
  std::uint64_t consumed_ = 0;
  std::uint64_t cleared_ = shm_pipe::size;
  bool saw_bad_progress_ = false;
};

class shm_reader : shm_cursor {
 public:
  explicit shm_reader(shm_pipe& pipe) noexcept : shm_cursor(pipe) {}

  /// The next header, unchecked. Its kind is `none` while there is no record.
  shm_header peek() const noexcept {
    prefetch_record();
    return std::bit_cast<shm_header>(shm_word(word_at(start_)).load());
  }

  /// Empty if `header` claims a size that no record there can have.
  const_bytes payload(shm_header header) const noexcept {
    if (header.size > longest_at(start_)) return {};
    return {payload_at(start_), header.size};
  }

  /// Steps over a record. True if that published a new `consumed`, which happens once in a
  /// sixteenth of the ring. That cannot stall a writer: one that waits has filled the ring, so the
  /// reader will get that far.
  bool advance(std::size_t payload_size) noexcept {
    start_ += footprint(payload_size);
    prefetch_record();
    if (start_ - announced_ < shm_pipe::size / 16) return false;
    announced_ = start_;
    shm_word(pipe().consumed).store(announced_);
    return true;
  }

 private:
  // Unless it is inlined early, GCC takes this for a function with no effect, and drops the call.
  [[gnu::always_inline]] void prefetch_record() const noexcept {
    for (std::size_t cell = 0; cell != polled_cells; ++cell)
      __builtin_prefetch(&word_at(start_ + (cell * shm_pipe::cell)));
  }

  std::uint64_t start_ = 0;
  std::uint64_t announced_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
