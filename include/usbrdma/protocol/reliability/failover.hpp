#pragma once

// One session's part in a failover: noticing its silence, and exchanging its counts of packets.

#include <optional>
#include <utility>

#include <usbrdma/protocol/wire.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The time between the engine's ticks while anything awaits an answer.
inline constexpr duration tick_period = std::chrono::milliseconds(5);

/// Counts the ticks in a row in which a session waited for an answer and nothing happened on it.
class silence_detector {
 public:
  void begin_waiting(time_point now) noexcept { waiting_since_ = now; }
  void note_activity() noexcept { had_activity_ = true; }

  /// Begins a tick, and says whether the session was silent in it. The time runs from when the wait
  /// began, because measuring from the last arrival would count a pause of this process.
  bool was_silent(bool waits, time_point now) noexcept {
    silent_ = !std::exchange(had_activity_, false) && waits &&
              now - waiting_since_ >= tick_period * 4 / 5;
    return silent_;
  }

  /// Ends the tick. A silent one counts only if the lane is to blame.
  void end_tick(bool to_blame) noexcept { ticks_ = silent_ ? ticks_ + (to_blame ? 1 : 0) : 0; }
  bool is_silent() const noexcept { return silent_; }
  unsigned ticks() const noexcept { return ticks_; }

 private:
  time_point waiting_since_;
  unsigned ticks_ = 0;
  bool had_activity_ = false;
  bool silent_ = false;
};

/// Each end of a fenced session tells the other how many packets had arrived, until it is
/// confirmed.
class count_exchange {
 public:
  static packet_header report(std::uint64_t id, std::uint64_t count, bool has, bool wants) {
    const auto flags =
        static_cast<std::uint8_t>(packet_flag::prompt | (has ? packet_flag::has_yours : 0) |
                                  (wants ? packet_flag::wants_yours : 0));
    return {.kind = packet_kind::fenced, .flags = flags, .id = id, .offset = count};
  }

  /// The peer's count must be from `least` to `most`.
  void on_report(const packet_header& theirs, std::uint64_t least, std::uint64_t most) {
    if (!peer_count_) {
      expect(theirs.offset >= least && theirs.offset <= most, "count of a fenced lane");
      peer_count_ = theirs.offset;
    }
    peer_has_ours_ |= theirs.has(packet_flag::has_yours);
    must_report_ |= theirs.has(packet_flag::wants_yours);
  }

  /// The peer's count, the first time that it is known. Call it once this end's fence is complete.
  std::optional<std::uint64_t> settle() noexcept {
    return peer_count_ && !std::exchange(settled_, true) ? peer_count_ : std::nullopt;
  }

  /// The packet with this end's count, if that has to be sent.
  std::optional<packet_header> take_report(std::uint64_t id, std::uint64_t count) noexcept {
    if (!std::exchange(must_report_, false)) return {};
    return report(id, count, settled_, !is_finished());
  }

  void report_again() noexcept { must_report_ = true; }
  bool is_settled() const noexcept { return settled_; }
  bool is_finished() const noexcept { return settled_ && peer_has_ours_; }

 private:
  std::optional<std::uint64_t> peer_count_;
  bool peer_has_ours_ = false;
  bool must_report_ = true;
  bool settled_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
