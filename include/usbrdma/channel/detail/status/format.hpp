#pragma once

// The records in a `status_file`, in the encoding of core/detail/record.hpp.
//
// Slot 0, the summary: the number of channels without a slot (32 bits), the number of events (8
// bits), and for each event its `event_figures`, peer, lane and reason.
//
// Any other slot is empty, or holds a channel: its `channel_figures`, id, peer and address; then
// for each lane a byte of 1, its `lane_figures`, name and far name; then a byte of 0, and the
// number of lanes that did not fit (32 bits).
//
// Times are in nanoseconds, and rates in bytes a second.

#include <cstddef>
#include <cstdint>

#include <usbrdma/version.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::status_format {

inline constexpr std::size_t summary_slot = 0;
inline constexpr std::size_t max_events = 16;

struct event_figures {
  std::uint64_t time;  // On CLOCK_REALTIME.
  std::uint64_t state;
};

struct channel_figures {
  std::uint64_t number;
  std::uint64_t written;  // On CLOCK_MONOTONIC, as is the next.
  std::uint64_t due;      // A loop that runs has replaced the record by then.
  std::uint64_t peer_absence;
  std::uint64_t peer_silence;
  std::uint64_t is_relayed;
};

struct lane_figures {
  std::uint32_t kind;
  std::uint32_t state;
  std::uint64_t bulk_rate;
  std::uint64_t send_rate;
  std::uint64_t receive_rate;
  std::uint64_t round_trip;
  std::uint64_t bytes_sent;
  std::uint64_t bytes_received;
  std::uint64_t recoveries;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::status_format
