#pragma once

// The kinds of lane. The code that sets up channels knows them only from this list.

#include <algorithm>
#include <array>

#include <usbrdma/lanes/shm/transport.hpp>
#include <usbrdma/lanes/tcp/transport.hpp>
#include <usbrdma/lanes/verbs/transport.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// One entry for each `lane_kind`, the best first.
inline constexpr std::array lane_kinds{
    shm_traits,
    verbs_traits,
    tcp_traits,
};
static_assert(lane_kinds.size() == static_cast<std::size_t>(last_lane_kind) + 1);

/// The kind whose connections also carry the heartbeats, and the handshakes of every kind.
inline constexpr lane_kind control_kind = lane_kind::tcp;
using control_transport = tcp_transport;

/// The position of `kind` in `lane_kinds`.
inline std::size_t rank_of(lane_kind kind) noexcept {
  const auto* found = std::ranges::find(lane_kinds, kind, &lane_kind_traits::kind);
  return static_cast<std::size_t>(found - lane_kinds.begin());
}

inline const lane_kind_traits& traits_of(lane_kind kind) noexcept {
  return lane_kinds.at(rank_of(kind));
}

inline transport& transport_for(event_loop& loop, lane_kind kind) {
  return traits_of(kind).transport_of(loop);
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
