#pragma once

// The records of the requests that one queue of a raw queue pair has posted, and their ids.

#include <cstdint>
#include <vector>

#include <usbrdma/verbs/detail/pending_work.hpp>
#include <usbrdma/verbs/detail/work_memory.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

struct work_slot {
  /// Null while the slot is free.
  pending_work* work = nullptr;
  /// Which of that operation's requests it holds.
  std::size_t index = 0;
  std::uint64_t id = 0;
  /// The unsignalled request that was posted just before, and so completes with this one.
  work_slot* unsignalled_before = nullptr;
  located_memory memory;
};

/// An id is a slot's number, a count of its uses and a `tag` for the queue. So a completion of
/// anything else, such as a request that was posted through the native handle, finds no slot.
class work_slots {
 public:
  work_slots(std::uint32_t depth, std::uint8_t tag) : slots_(depth), tag_(tag) {
    free_.reserve(depth);
    for (std::uint32_t number = depth; number > 0; --number) free_.push_back(number - 1);
  }

  std::size_t depth() const noexcept { return slots_.size(); }
  std::size_t room() const noexcept { return free_.size(); }

  work_slot& take(pending_work& work, std::size_t index) noexcept {
    ensure(room() > 0, "no more requests are posted than the queue's depth");
    const std::uint32_t number = free_.back();
    free_.pop_back();
    work_slot& slot = slots_[number];
    slot.work = &work;
    slot.index = index;
    slot.id = (std::uint64_t{tag_} << 48) | (std::uint64_t{++uses_} << 32) | number;
    slot.unsignalled_before = nullptr;
    return slot;
  }

  void give_back(work_slot& slot) noexcept {
    slot.work = nullptr;
    free_.push_back(static_cast<std::uint32_t>(slot.id));
  }

  work_slot* find(std::uint64_t id) noexcept {
    const auto number = static_cast<std::uint32_t>(id);
    if (number >= slots_.size()) return nullptr;
    work_slot& slot = slots_[number];
    return slot.work != nullptr && slot.id == id ? &slot : nullptr;
  }

  /// Forgets every request, once the device has let go of them all. No slot is used again.
  void abandon() noexcept {
    slots_.clear();
    free_.clear();
  }

 private:
  std::vector<work_slot> slots_;
  std::vector<std::uint32_t> free_;
  std::uint8_t tag_;
  std::uint16_t uses_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
