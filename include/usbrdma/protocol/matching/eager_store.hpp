#pragma once

// Storage for small messages that arrive before their receive is posted.

#include <algorithm>
#include <cstdint>
#include <memory>

#include <usbrdma/core/detail/assert.hpp>
#include <usbrdma/protocol/wire.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Holds the small messages that no receive has asked for yet, as chains of equal blocks. So it
/// cannot fragment, and the sender's credit is exactly its free room.
class eager_store {
 public:
  using handle = std::uint16_t;

  handle store(const_bytes message) noexcept {
    const handle first = take_block();
    for (handle block = first;; block = next_[block] = take_block()) {
      const std::size_t count = std::min(message.size(), limits::eager_block);
      copy_bytes(message.first(count), memory_of(block));
      message = message.subspan(count);
      if (message.empty()) return first;
    }
  }

  /// Frees a message of `size` bytes, after copying it to `to`, if that is not null.
  void fetch(handle first, std::size_t size, extent_cursor* to) noexcept {
    handle block = first;
    for (std::size_t done = 0;; block = next_[block]) {
      const std::size_t count = std::min(size - done, limits::eager_block);
      if (to != nullptr) to->scatter({memory_of(block), count});
      done += count;
      if (done == size) break;
    }
    next_[block] = std::exchange(free_, first);
  }

 private:
  static constexpr handle none = limits::eager_blocks;

  std::byte* memory_of(handle block) noexcept { return &memory_[block * limits::eager_block]; }

  handle take_block() noexcept {
    if (free_ != none) return std::exchange(free_, next_[free_]);
    ensure(touched_ < none, "credit keeps the eager store from overflowing");
    return touched_++;
  }

  std::unique_ptr<std::byte[]> memory_ =
      std::make_unique_for_overwrite<std::byte[]>(limits::eager_blocks * limits::eager_block);
  std::unique_ptr<handle[]> next_ = std::make_unique_for_overwrite<handle[]>(limits::eager_blocks);
  handle free_ = none;
  handle touched_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
