#pragma once

// The options of a channel, and what it reports about its lanes.

#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include <usbrdma/core/detail/functional.hpp>
#include <usbrdma/lanes/kind.hpp>

// Programs may rely on getting these through this header.
#include <usbrdma/core/log.hpp>
#include <usbrdma/core/task.hpp>
#include <usbrdma/verbs/connection.hpp>

namespace usbrdma::inline USBRDMA_ABI {

enum class lane_state : std::uint8_t {
  up,
  spare,  ///< Connected, and idle while a better lane shares its wire.
  down,   ///< Lost. It is being redialled.
};

constexpr std::string_view to_string(lane_state state) {
  return state == lane_state::up ? "up" : state == lane_state::spare ? "spare" : "down";
}

/// One lane of a channel, as this end sees it.
struct lane_info {
  std::string name;       ///< As in USBRDMA_LANES. A second lane of one name ends in "#2".
  std::string peer_name;  ///< The interface or device at the far end.
  lane_kind kind = lane_kind::tcp;
  lane_state state = lane_state::down;
  double rate = 0;  ///< Bytes a second while it had bulk data to move. Zero until it has had some.
  std::chrono::nanoseconds round_trip{};
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;  ///< Excludes the peer's RDMA reads and writes.
  std::uint64_t recoveries = 0;      ///< How often it has come back.
};

/// Proves that both ends of each connection hold the same key. `auth/shared_key.hpp` has one.
///
/// A transcript holds a fresh nonce from each side, and says which side signs it. Once for each
/// channel both sides also sign the same bytes, to derive a key: liveness queries work only if the
/// two proofs are equal.
class authenticator {
 public:
  using proof = std::array<std::byte, 32>;

  virtual ~authenticator() = default;
  virtual proof sign(std::span<const std::byte> transcript) const = 0;
  virtual bool verify(std::span<const std::byte> transcript, const proof& given) const = 0;
};

/// Each option that is set wins over its environment variable.
struct channel_options {
  channel_options() {}  // NOLINT(modernize-use-equals-default): GCC 12 mishandles aggregates.

  /// What the peer's `peer_id()` and errors call this side, in at most 256 bytes. The default is
  /// "HOSTNAME/PID".
  std::string id;
  /// What may carry data, as in USBRDMA_LANES.
  std::string lanes;
  /// The silence after which the peer is lost, from 100 ms to a day, as USBRDMA_PEER_TIMEOUT_MS.
  std::optional<std::chrono::milliseconds> peer_timeout;
  /// The time for `connect`, and for a listener's side of it.
  std::chrono::milliseconds connect_timeout = std::chrono::seconds(10);
  std::shared_ptr<const usbrdma::authenticator> authenticator;
  /// Called from the loop when a lane of an open channel changes its state.
  std::function<void(const lane_info&)> on_lane_event;
};

}  // namespace usbrdma::inline USBRDMA_ABI
