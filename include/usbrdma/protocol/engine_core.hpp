#pragma once

// The state that the engine's sender, receiver, initiator and grant table share.

#include <usbrdma/protocol/striping/striper.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The lower half of the engine, on which messages and one-sided operations are built.
struct engine_core {
  engine_core(session_events& events, const time_point& time, const duration& absence,
              std::uint64_t shared_features)
      : now(time), features(shared_features), sessions(events, time, absence) {}

  bool has(std::uint64_t feature) const noexcept { return (features & feature) != 0; }

  const time_point& now;
  std::uint64_t features;
  request_table requests;
  session_set sessions;
  outgoing_stream stream{requests};
  striper stripes{sessions, stream, now};
};

/// A base for state that waits, until a deadline, for the peer to confirm a cancellation.
struct grace_entry : list_node<grace_entry> {
  time_point deadline;
};

/// The entries that wait for such a confirmation, earliest deadline first.
template <class T>
class grace_list {
 public:
  bool empty() const noexcept { return waiting_.empty(); }
  static bool is_waiting(const grace_entry& item) noexcept { return item.linked(); }

  void add(T& item, time_point now) noexcept {
    if (is_waiting(item)) return;
    item.deadline = now + limits::cancel_grace;
    waiting_.push_back(item);
  }

  void remove(T& item) noexcept {
    if (is_waiting(item)) waiting_.erase(item);
  }

  /// Removes and returns an entry whose deadline has passed, or null if there is none.
  T* next_expired(time_point now) noexcept {
    return !empty() && waiting_.front()->deadline <= now ? waiting_.pop_front() : nullptr;
  }

 private:
  list<T, grace_entry> waiting_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
