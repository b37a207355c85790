#pragma once

// A loop's timers, ordered by deadline.

#include <cstddef>
#include <cstdint>
#include <limits>
#include <tuple>
#include <vector>

#include <usbrdma/core/detail/assert.hpp>
#include <usbrdma/core/detail/time.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class timer : immovable {
 public:
  virtual void on_expiry() noexcept = 0;

  bool pending() const noexcept { return position_ != nowhere; }
  time_point deadline() const noexcept { return deadline_; }

 protected:
  ~timer() { ensure(!pending(), "a timer is cleared before it is destroyed"); }

 private:
  friend class timer_heap;
  static constexpr std::size_t nowhere = std::numeric_limits<std::size_t>::max();

  time_point deadline_;
  std::size_t position_ = nowhere;
};

/// A binary heap whose timers know their place in it, so that clearing one takes logarithmic time.
class timer_heap {
 public:
  timer_heap() { heap_.reserve(64); }

  time_point earliest() const noexcept { return heap_.empty() ? never : heap_.front().deadline; }

  void set(timer& entry, time_point deadline) {
    if (!entry.pending()) {
      heap_.emplace_back();
      entry.position_ = heap_.size() - 1;
    }
    entry.deadline_ = deadline;
    settle({deadline, ++orders_, &entry}, entry.position_);
  }

  void clear(timer& entry) noexcept {
    if (!entry.pending()) return;
    const node last = heap_.back();
    heap_.pop_back();
    if (last.entry != &entry) settle(last, entry.position_);
    entry.position_ = timer::nowhere;
  }

  bool expire(time_point now) noexcept {
    if (earliest() > now) return false;
    do {
      timer& entry = *heap_.front().entry;
      clear(entry);
      entry.on_expiry();
    } while (earliest() <= now);
    return true;
  }

 private:
  /// It has its own copy of the key, since a look at each timer would miss the cache.
  struct node {
    time_point deadline;
    std::uint64_t order = 0;  // Equal deadlines expire in the order in which they were set.
    timer* entry = nullptr;
  };

  static bool before(const node& left, const node& right) noexcept {
    return std::tie(left.deadline, left.order) < std::tie(right.deadline, right.order);
  }

  void place(const node& item, std::size_t position) noexcept {
    heap_[position] = item;
    item.entry->position_ = position;
  }

  /// Moves the hole up or down to where `item` belongs, and puts it there.
  void settle(const node& item, std::size_t hole) noexcept {
    while (hole > 0 && before(item, heap_[(hole - 1) / 2])) {
      place(heap_[(hole - 1) / 2], hole);
      hole = (hole - 1) / 2;
    }
    for (std::size_t child = (2 * hole) + 1; child < heap_.size(); child = (2 * hole) + 1) {
      if (child + 1 < heap_.size() && before(heap_[child + 1], heap_[child])) ++child;
      if (!before(heap_[child], item)) break;
      place(heap_[child], hole);
      hole = child;
    }
    place(item, hole);
  }

  std::vector<node> heap_;
  std::uint64_t orders_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
