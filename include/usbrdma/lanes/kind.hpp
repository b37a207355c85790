#pragma once

// `lane_kind`: the kinds of lane, and their names.

#include <cstdint>
#include <string_view>

#include <usbrdma/version.hpp>

namespace usbrdma::inline USBRDMA_ABI {

enum class lane_kind : std::uint8_t { tcp, verbs, shm };

/// "tcp", "verbs" or "shm", as in USBRDMA_LANES.
constexpr std::string_view to_string(lane_kind kind) {
  switch (kind) {
    case lane_kind::tcp: return "tcp";
    case lane_kind::verbs: return "verbs";
    case lane_kind::shm: return "shm";
  }
  return "unknown";
}

namespace detail {

/// A peer of a later version may name kinds above this one.
inline constexpr lane_kind last_lane_kind = lane_kind::shm;

}  // namespace detail
}  // namespace usbrdma::inline USBRDMA_ABI
