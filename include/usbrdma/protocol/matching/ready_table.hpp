#pragma once

// The sender's record of the receives that its peer has announced in `ready` frames.

#include <array>
#include <memory>

#include <usbrdma/protocol/wire.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Pairs each announced receive with the one message that it is for: the first with its key that
/// the peer had not seen. That message may be sent after the `ready` frame arrives, or may have
/// crossed it.
///
/// Keys share a fixed number of slots. Where two keys in one slot leave any doubt, there is no
/// pair, which costs only the round trip for an `accept`.
class ready_table {
 public:
  /// The receive that waits for the next message with `key`, or null.
  const frame::ready* find(const match_key& key) noexcept {
    if (!slots_) return nullptr;
    const slot& entry = slot_of(key);
    return entry.is_waiting && entry.waiting.key == key ? &entry.waiting : nullptr;
  }

  /// Counts a message that enters the stream, as an offer or, with `offer` 0, whole.
  void on_sent(const match_key& key, std::uint64_t offer) noexcept {
    ++sent_;
    if (!slots_) return;
    slot& entry = slot_of(key);
    entry.before_last = std::exchange(entry.last, sent_);
    entry.last_key = key;
    entry.last_offer = offer;
    if (entry.waiting.key == key) entry.is_waiting = false;
  }

  /// Returns the id of the offer that has crossed `ready`, or 0.
  std::uint64_t on_ready(const frame::ready& ready) {
    expect(ready.seen <= sent_ && ready.transfer != 0, "ready frame");
    if (!slots_) make_slots();
    slot& entry = slot_of(ready.key);
    if (entry.last <= ready.seen) {
      entry.waiting = ready;
      entry.is_waiting = true;
      return 0;
    }
    return entry.before_last <= ready.seen && entry.last_key == ready.key ? entry.last_offer : 0;
  }

 private:
  static constexpr std::size_t slot_count = 128;

  struct slot {
    // The numbers of the last two messages that were sent, or upper bounds on them.
    std::uint64_t last = 0;
    std::uint64_t before_last = 0;
    match_key last_key;
    std::uint64_t last_offer = 0;
    bool is_waiting = false;
    frame::ready waiting{};
  };

  slot& slot_of(const match_key& key) noexcept { return (*slots_)[hash_of(key) % slot_count]; }

  // A channel that carries only small messages never pays for these.
  void make_slots() {
    slots_ = std::make_unique<std::array<slot, slot_count>>();
    for (slot& entry : *slots_) entry.last = entry.before_last = sent_;
  }

  std::uint64_t sent_ = 0;
  std::unique_ptr<std::array<slot, slot_count>> slots_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
