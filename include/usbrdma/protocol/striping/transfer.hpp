#pragma once

// A transfer of one buffer or one list of extents, and the fragments in which it is striped over
// the lanes.

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include <usbrdma/core/detail/list.hpp>
#include <usbrdma/core/priority.hpp>
#include <usbrdma/protocol/lane.hpp>
#include <usbrdma/protocol/striping/lane_metrics.hpp>
#include <usbrdma/protocol/wire.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The keys under which sessions can reach one buffer directly.
class key_set {
 public:
  void add(session_rkey entry) noexcept {
    if (size_ < keys_.size()) keys_[size_++] = entry;
  }

  template <class Predicate>
  void erase_if(Predicate gone) noexcept {
    const std::span<session_rkey> used = std::span(keys_).first(size_);
    size_ = static_cast<std::size_t>(std::remove_if(used.begin(), used.end(), gone) - used.begin());
  }

  const session_rkey* find(std::uint32_t session_id) const noexcept {
    for (const session_rkey& entry : entries()) {
      if (entry.session_id == session_id) return &entry;
    }
    return nullptr;
  }

  std::span<const session_rkey> entries() const noexcept { return std::span(keys_).first(size_); }

 private:
  std::array<session_rkey, limits::direct_sessions> keys_{};
  std::size_t size_ = 0;
};

struct transfer;

/// The part of a transfer that one lane was given. Each of its extents is a packet, or a direct
/// transfer, of its own.
struct fragment : list_node<fragment> {
  /// With their headers, and an acknowledgement in front, they fit one `lane::send`.
  static constexpr std::size_t max_extents = (lane::max_parts / 2) - 1;

  bool has_arrived() const noexcept { return arrived == size; }

  transfer* parent = nullptr;
  std::uint64_t offset = 0;
  std::size_t size = 0;
  flight_mark departure;
  std::size_t extents = 1;
  std::size_t on_device = 0;  // Its direct transfers that are not complete.
  std::size_t arrived = 0;    // The bytes at its front that are in place, and must not be replayed.
  bool awaits_peer = false;   // For acknowledgements or replies.
};

/// A `read` packet that has no reply yet.
struct pending_read {
  fragment* part = nullptr;
  std::size_t size = 0;
};

class transfer_owner {
 public:
  /// Nothing of the transfer is in flight, and it is either halted or wholly delivered.
  virtual void on_drained(transfer& work) = 0;

 protected:
  ~transfer_owner() = default;
};

/// Bytes to be moved in fragments over all lanes.
struct transfer : list_node<transfer> {
  enum class kind : std::uint8_t { message, write, read };

  bool is_read() const noexcept { return what == kind::read; }

  /// Where the next fragment begins.
  std::uint64_t front() const noexcept { return replays.empty() ? next : replays.front()->offset; }

  /// The memory whose registration the next fragment would use.
  bytes memory_to_register() const noexcept {
    return local.enclosing().empty() ? local.from(front()).peek().local : local.enclosing();
  }

  transfer_owner* owner = nullptr;
  kind what = kind::message;
  priority urgency = priority::normal;
  scattered_bytes local;          // Only its size is valid once the transfer is halted.
  std::uint64_t target = 0;       // The receiver's transfer, or the grant.
  std::uint64_t address = 0;      // Of the far buffer.
  const key_set* keys = nullptr;  // For that address, if there are any.

  // Maintained by the striper.
  std::uint64_t next = 0;    // The first byte that no lane has had.
  std::uint64_t unsent = 0;  // The bytes from there on, and those in `replays`.
  std::uint64_t turn = 0;    // Bytes sent since it came to the front of its queue.
  list<fragment, fragment> replays;
  std::size_t in_flight = 0;
  std::size_t on_devices = 0;  // Fragments with a direct transfer that is not complete.
  bool halted = false;
  bool denied = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
