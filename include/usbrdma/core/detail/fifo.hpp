#pragma once

// A growable ring buffer whose items can be looked up by sequence number.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include <usbrdma/version.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A queue that gives its items consecutive numbers from zero, which are never reused. It keeps its
/// storage once it has grown.
template <class T>
class fifo {
 public:
  /// `capacity` is a power of two.
  explicit fifo(std::size_t capacity) : items_(capacity), mask_(capacity - 1) {}

  bool empty() const noexcept { return first_ == next_; }
  std::size_t size() const noexcept { return next_ - first_; }

  /// The number of the oldest item, and the number that the next will get.
  std::uint64_t first() const noexcept { return first_; }
  std::uint64_t next() const noexcept { return next_; }

  T& operator[](std::uint64_t number) noexcept { return items_[(number - base_) & mask_]; }
  const T& operator[](std::uint64_t number) const noexcept {
    return items_[(number - base_) & mask_];
  }
  T& front() noexcept { return (*this)[first_]; }
  T& back() noexcept { return (*this)[next_ - 1]; }

  /// Invalidates references to other items.
  T& push(T item) { return extend() = std::move(item); }

  /// Like `push`, but the new item is a default or moved-from one, for the caller to fill in.
  T& extend() {
    if (empty()) base_ = next_;  // A short queue then stays in the same few cache lines.
    if (size() > mask_) grow();
    return (*this)[next_++];
  }

  T pop() noexcept { return std::move((*this)[first_++]); }

 private:
  void grow() {
    std::vector<T> larger(items_.size() * 2);
    const std::size_t mask = larger.size() - 1;
    for (std::uint64_t number = first_; number != next_; ++number) {
      larger[(number - base_) & mask] = std::move((*this)[number]);
    }
    items_ = std::move(larger);
    mask_ = mask;
  }

  std::vector<T> items_;
  std::size_t mask_;
  std::uint64_t base_ = 0;  // The number of an item that lies at the front of the storage.
  std::uint64_t first_ = 0;
  std::uint64_t next_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
