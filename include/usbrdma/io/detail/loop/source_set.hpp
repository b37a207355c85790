#pragma once

// The sources that a loop polls directly, and when it gives each back to the kernel.

#include <cstddef>
#include <cstdint>

#include <usbrdma/core/detail/list.hpp>
#include <usbrdma/io/detail/loop/spin_policy.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Something that the loop polls directly while it has recently had work, which is quicker than
/// waiting for an event from the kernel. `event_loop::activate` starts the polling.
class source : public list_node<source> {
 public:
  /// Does a bounded amount of work, and says whether there was any.
  virtual bool poll() noexcept = 0;

  /// Arranges to be activated by the next event. False if there is work already.
  virtual bool arm() noexcept = 0;

  /// Whether it is in the middle of input that comes at the wire's pace. Polling cannot hurry that,
  /// and on a crowded machine it takes time from the other ranks.
  virtual bool is_paced() const noexcept { return false; }

 protected:
  ~source() = default;

 private:
  friend class source_set;
  time_point last_work_;
  std::uint64_t last_wait_ = 0;  // The number of the wait in which that was.
};

class source_set : immovable {
 public:
  /// Both arguments are the loop's, which keeps `now` up to date.
  source_set(const time_point& now, const spin_policy& spin) noexcept : now_(&now), spin_(&spin) {}

  bool empty() const noexcept { return active_.empty(); }

  /// How many polls have found work.
  std::uint64_t inputs() const noexcept { return inputs_; }

  void activate(source& input) noexcept {
    note_work(input);
    if (input.linked()) return;
    active_.push_back(input);
    ++count_;
  }

  void deactivate(source& input) noexcept {
    if (!input.linked()) return;
    active_.erase(input);
    --count_;
  }

  /// Polls each source, and arms those that have long had no work. Says whether there was any.
  bool poll() noexcept {
    bool worked = false;
    // A source may activate or deactivate any other, so the list is rotated rather than iterated.
    for (std::size_t turns = count_; turns > 0 && !active_.empty(); --turns) {
      source& input = *active_.pop_front();
      active_.push_back(input);
      if (input.poll()) {
        note_work(input);
        ++inputs_;
        worked = true;
      } else if (input.linked() && *now_ - input.last_work_ >= patience_with(input)) {
        worked |= !arm(input);
      }
    }
    return worked;
  }

  /// False if one has work already.
  bool arm_all() noexcept {
    while (source* input = active_.front()) {
      if (!arm(*input)) return false;
    }
    return true;
  }

  /// The loop has run its tasks, and they wait again.
  void begin_wait() noexcept {
    ++waits_;
    if (is_paused()) last_paused_wait_ = waits_;
    wait_began_ = *now_;
  }

 private:
  /// Whether tasks last ended long ago, because of computing or of a late peer.
  bool is_paused() const noexcept { return *now_ - wait_began_ > 2 * spin_->base(); }

  void note_work(source& input) const noexcept {
    input.last_work_ = *now_;
    input.last_wait_ = waits_;
  }

  /// How long a source is polled in vain before it is armed. One that served the last few waits is
  /// kept through a decode loop's computing and spinning: the kernel's event would come later than
  /// a poll's answer, and on shared memory it costs the sender a system call.
  duration patience_with(const source& input) const noexcept {
    constexpr std::size_t few = 4;
    const bool has_pauses = is_paused() || waits_ - last_paused_wait_ <= few;
    const bool is_in_use = waits_ - input.last_wait_ <= few && count_ <= 2 * few;
    if (spin_->adapts() && has_pauses && is_in_use && !input.is_paced())
      return 2 * spin_policy::longest_spin;
    return spin_->base();
  }

  bool arm(source& input) noexcept {
    if (!input.arm()) return false;
    deactivate(input);
    return true;
  }

  const time_point* now_;
  const spin_policy* spin_;
  list<source, source> active_;
  std::size_t count_ = 0;
  std::uint64_t inputs_ = 0;
  std::uint64_t waits_ = 0;
  std::uint64_t last_paused_wait_ = 0;
  time_point wait_began_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
