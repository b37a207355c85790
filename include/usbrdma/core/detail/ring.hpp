#pragma once

// The bounded ring under mpmc_queue and task_queue.
//
// Producers and consumers mirror each other. A thread claims a run of positions with one
// compare-and-swap, works on those slots alone, then writes the run's end into a mark at the
// run's start. The other side follows the marks to learn how far it may claim. So a batch costs
// the same two atomic writes as one item, items lie densely, and each array is written by one
// side only. Positions have 64 bits and never wrap.

#include <algorithm>
#include <atomic>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include <usbrdma/core/detail/sync.hpp>
#include <usbrdma/core/error.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Two cache lines, because processors fetch them in pairs.
inline constexpr std::size_t false_sharing_range = 128;

/// A claimed slot cannot be given back, so filling or emptying it must not throw.
template <class T>
concept queue_item = std::is_object_v<T> && !std::is_const_v<T> &&
                     std::is_nothrow_move_constructible_v<T> && std::is_nothrow_destructible_v<T>;

enum class ring_status : std::uint8_t {
  done,
  exhausted,  ///< Full for a push, empty for a pop.
  busy,       ///< The next slot is still being filled or emptied by the other side.
  closed,     ///< For a pop: closed, and nothing is left.
};

struct ring_outcome {
  ring_status status;
  std::size_t count = 0;
};

/// No call waits for another thread. `Finish` orders the write that ends a push or a pop.
template <queue_item T, class Sync, std::memory_order Finish>
class ring {
 public:
  static constexpr std::size_t max_capacity = std::size_t{1} << 30;

  explicit ring(std::size_t capacity)
      : capacity_(checked(capacity)),
        mask_(std::bit_ceil(capacity) - 1),
        slots_(std::allocator<T>().allocate(mask_ + 1), deallocate{mask_ + 1}),
        producers_(mask_ + 1, capacity),
        consumers_(mask_ + 1, 0) {}

  ring(const ring&) = delete;
  ring& operator=(const ring&) = delete;

  ~ring() {
    const position end = producers_.claimed.load(std::memory_order_relaxed) & ~closed_bit;
    for (position at = consumers_.claimed.load(std::memory_order_relaxed); at != end; ++at) {
      std::destroy_at(slot_at(at));
    }
  }

  std::size_t capacity() const noexcept { return capacity_; }

  /// Counts the items of pushes that have begun, less those of pops that have begun.
  std::size_t size() const noexcept {
    const position head = consumers_.claimed.load(std::memory_order_seq_cst);
    const position tail = producers_.claimed.load(std::memory_order_seq_cst) & ~closed_bit;
    return std::min<position>(tail - head, capacity_);
  }

  /// Moves from a prefix of `items`, which is not empty.
  ring_outcome push(std::span<T> items) noexcept {
    const run taken = claim(producers_, consumers_, items.size());
    if (taken.count == 0) return {taken.status};
    T* source = items.data();
    for_each_stretch(taken, [&](T* slots, std::size_t count) {
      std::uninitialized_move_n(source, count, slots);
      source += count;
    });
    finish(producers_, taken);
    return {ring_status::done, taken.count};
  }

  /// Assigns to a prefix of `items`, which is not empty.
  ring_outcome pop(std::span<T> items) noexcept {
    const run taken = claim(consumers_, producers_, items.size());
    if (taken.count == 0) return {taken.status};
    T* target = items.data();
    for_each_stretch(taken, [&](T* slots, std::size_t count) {
      target = std::move(slots, slots + count, target);
      std::destroy_n(slots, count);
    });
    finish(consumers_, taken);
    return {ring_status::done, taken.count};
  }

  ring_status push(T& item) noexcept {
    const run taken = claim(producers_, consumers_, 1);
    if (taken.count == 0) return taken.status;
    std::construct_at(slot_at(taken.start), std::move(item));
    finish(producers_, taken);
    return ring_status::done;
  }

  ring_status pop(std::optional<T>& item) noexcept {
    const run taken = claim(consumers_, producers_, 1);
    if (taken.count == 0) return taken.status;
    item.emplace(std::move(*slot_at(taken.start)));
    std::destroy_at(slot_at(taken.start));
    finish(consumers_, taken);
    return ring_status::done;
  }

  /// The closed flag shares a word with the producers' position, so a push either claims its slots
  /// before the close or is refused.
  void close() noexcept { producers_.claimed.fetch_or(closed_bit, std::memory_order_seq_cst); }

 private:
  using position = std::uint64_t;
  using shared_position = typename Sync::template atomic<position>;

  static constexpr position closed_bit = position{1} << 63;
  /// How far beyond its own need a thread follows the marks, so that later calls need not read
  /// them.
  static constexpr position look_ahead = 512;

  struct deallocate {
    std::size_t count;
    void operator()(T* slots) const noexcept { std::allocator<T>().deallocate(slots, count); }
  };

  struct side {
    side(std::size_t slots, position head_start) : marks(slots), lead(head_start) {}

    /// The end of each finished run, stored at the index of its start. A stale mark from an earlier
    /// lap is never greater than that start, which is how it is recognised.
    alignas(false_sharing_range) std::vector<shared_position> marks;
    /// How far this side may run ahead of the other.
    position lead;
    alignas(false_sharing_range) shared_position claimed{0};
    /// The other side has finished everything before this.
    shared_position cleared{0};
  };

  struct run {
    ring_status status;
    position start = 0;
    std::size_t count = 0;
  };

  static std::size_t checked(std::size_t capacity) {
    if (capacity == 0 || capacity > max_capacity) {
      throw error(errc::invalid_argument, concat("a queue's capacity must be from 1 to ",
                                                 max_capacity, ", not ", capacity));
    }
    return capacity;
  }

  run claim(side& ours, const side& theirs, std::size_t wanted) noexcept {
    for (unsigned round = 0;; Sync::back_off(round++)) {
      position start = ours.claimed.load(std::memory_order_seq_cst);
      if ((start & closed_bit) != 0) return {ring_status::closed};

      position limit = ours.cleared.load(std::memory_order_seq_cst) + ours.lead;
      if (limit < start + wanted) {
        limit = follow_marks(ours, theirs, limit - ours.lead, wanted + look_ahead) + ours.lead;
      }
      if (limit <= start) return {explain_shortage(ours, theirs, start)};

      const std::size_t count = std::min<position>(wanted, limit - start);
      if (ours.claimed.compare_exchange_weak(start, start + count, std::memory_order_seq_cst)) {
        return {ring_status::done, start, count};
      }
    }
  }

  /// Advances `ours.cleared` from `from` over the runs that the other side has finished.
  position follow_marks(side& ours, const side& theirs, position from, position distance) noexcept {
    for (;;) {
      position reached = from;
      while (reached - from < distance) {
        const position end = theirs.marks[reached & mask_].load(std::memory_order_seq_cst);
        if (end <= reached) break;
        reached = end;
      }
      // A mark is rewritten only after `cleared` has passed it. So if this exchange succeeds, every
      // mark that was read above was valid.
      if (reached == from ||
          ours.cleared.compare_exchange_strong(from, reached, std::memory_order_seq_cst)) {
        return reached;
      }
    }
  }

  // An unfinished slot does not mean empty or full: a later thread may have finished beyond it.
  static ring_status explain_shortage(const side& ours, const side& theirs, position at) noexcept {
    const position opposite = theirs.claimed.load(std::memory_order_seq_cst);
    if ((opposite & ~closed_bit) + ours.lead > at) return ring_status::busy;
    return (opposite & closed_bit) != 0 ? ring_status::closed : ring_status::exhausted;
  }

  void finish(side& ours, const run& taken) noexcept {
    ours.marks[taken.start & mask_].store(taken.start + taken.count, Finish);
  }

  T* slot_at(position at) noexcept { return slots_.get() + (at & mask_); }

  /// Calls `visit` for each contiguous part of a run: twice if the run wraps round the array.
  template <std::invocable<T*, std::size_t> Visit>
  void for_each_stretch(const run& taken, Visit visit) noexcept {
    const std::size_t first = std::min<position>(taken.count, mask_ + 1 - (taken.start & mask_));
    visit(slot_at(taken.start), first);
    if (first != taken.count) visit(slot_at(0), taken.count - first);
  }

  std::size_t capacity_;
  std::size_t mask_;
  std::unique_ptr<T, deallocate> slots_;
  side producers_;
  side consumers_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
