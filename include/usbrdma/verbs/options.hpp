#pragma once

// `verbs::queue_pair_options`: the settings of a raw queue pair.

#include <chrono>
#include <cstdint>
#include <optional>

#include <usbrdma/version.hpp>

namespace usbrdma::inline USBRDMA_ABI::verbs {

enum class queue_pair_type : std::uint8_t {
  /// Reliable connection.
  rc,
  /// Unreliable connection: SEND and WRITE only. An operation completes when it has left, and a
  /// message that loses a packet or finds no receive is dropped. On USB4 that fails the queue pair.
  uc,
};

/// A value out of range, or beyond the device, is an error that names the field and its limit.
struct queue_pair_options {
  /// Both sides must have the same.
  queue_pair_type type = queue_pair_type::rc;

  /// How many receives, and how many other requests, the device holds at a time.
  std::uint32_t send_depth = 128;
  std::uint32_t receive_depth = 128;
  /// The most buffers in one request, up to 32. By default 4, or as many as the device has.
  std::optional<std::uint32_t> send_sges{};
  std::optional<std::uint32_t> receive_sges{};
  /// A SEND or WRITE of up to this many bytes goes inside its request, and needs no registered
  /// memory. By default as many as the device grants of about 220. USB4 has none.
  std::optional<std::uint32_t> max_inline{};

  /// 256, 512, 1024, 2048 or 4096. By default the port's.
  std::optional<std::uint32_t> mtu{};
  /// The first packet sequence number that this side sends. By default a random one.
  std::optional<std::uint32_t> psn{};
  /// These three default to USBRDMA_GID_INDEX, USBRDMA_SERVICE_LEVEL and USBRDMA_TRAFFIC_CLASS.
  std::optional<std::uint32_t> gid_index{};
  std::optional<std::uint32_t> service_level{};
  std::optional<std::uint32_t> traffic_class{};
  /// On RoCE, Linux replaces it with that of the route to the peer.
  std::uint32_t hop_limit = 64;

  // The rest applies to RC only. Times are rounded up to the next that verbs can express.

  /// The wait for an acknowledgement. Zero is for ever, which USB4 lacks.
  std::chrono::microseconds timeout = std::chrono::milliseconds(67);
  /// How often a packet is resent after that time: 0 to 7. Soft-RoCE takes 7 to mean for ever.
  std::uint32_t retry_count = 6;
  /// How often a message that finds no receive is resent: 0 to 6, or 7 for ever.
  std::uint32_t rnr_retry = 7;
  /// How long the peer is told to wait before it resends such a message, up to 655 ms.
  std::chrono::microseconds rnr_delay{640};
  /// The READs and atomics that this side, and that the peer, may have under way. One side's
  /// `max_reads` must not exceed the other's `max_peer_reads`. By default 4, or the device's limit.
  std::optional<std::uint32_t> max_reads{};
  std::optional<std::uint32_t> max_peer_reads{};
};

/// Names of environment variables. Null is none.
struct addressing_variables {
  const char* gid_index = nullptr;
  const char* traffic_class = nullptr;
  const char* service_level = nullptr;
};

}  // namespace usbrdma::inline USBRDMA_ABI::verbs

namespace usbrdma::inline USBRDMA_ABI {
namespace detail {

inline constinit verbs::addressing_variables fallback_variables;

}  // namespace detail

namespace verbs {

/// Has another program's variables stand in where USBRDMA_GID_INDEX, USBRDMA_TRAFFIC_CLASS or
/// USBRDMA_SERVICE_LEVEL is unset. In those, -1 counts as unset. Call it before making a context,
/// with names that last.
inline void set_fallback_variables(const addressing_variables& names) noexcept {
  detail::fallback_variables = names;
}

}  // namespace verbs
}  // namespace usbrdma::inline USBRDMA_ABI
