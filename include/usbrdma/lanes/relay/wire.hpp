#pragma once

// The cells that neighbouring ranks exchange in order to relay. docs/protocol.md explains them.

#include <cstddef>
#include <cstdint>
#include <utility>

#include <usbrdma/protocol/wire.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::relay {

using rank_id = std::uint16_t;

/// The tag space of cells, which no group uses.
inline constexpr std::uint32_t cell_space = 3;

/// The largest cell, with its header.
inline constexpr std::size_t cell_size = std::size_t{128} << 10;

/// The cells with data that one end of a circuit may have sent and not been given credit for. A
/// relay takes them all without waiting, so no circuit can hold up another.
inline constexpr unsigned window = 32;

/// Names a circuit: a path from one rank to another, which carries one session of their channel.
struct circuit_id {
  bool operator==(const circuit_id&) const = default;

  rank_id opener = 0;
  rank_id target = 0;
  std::uint32_t serial = 0;  // Counts the opener's circuits to this target.
};

/// The opener and the target.
using circuit_ends = std::pair<rank_id, rank_id>;

inline circuit_ends ends_of(const circuit_id& id) noexcept { return {id.opener, id.target}; }

enum class cell_kind : std::uint32_t {
  report = 1,  // From the rank `opener`, with the version `serial`: see `link_map`.
  open,        // The payload is the path, from opener to target.
  accept,
  data,  // The next bytes of the pipe, which may be none if it only gives credit.
  close,
};

/// The `credit` of a `close` with which the target refuses a circuit because the channel has ended.
inline constexpr std::uint32_t channel_ended = 1;

struct cell_header {
  cell_kind kind{};
  std::uint32_t credit = 0;  // With `data`: how many more cells the sender has consumed.
  circuit_id circuit;
};

static_assert(wire_struct<cell_header> && sizeof(cell_header) == 16);

/// The ids of sessions on relay lanes have this bit, which no count of direct sessions reaches.
inline constexpr std::uint32_t relayed_session = std::uint32_t{1} << 31;

inline std::uint32_t session_of(const circuit_id& circuit) noexcept {
  return relayed_session | (circuit.serial << 1) | (circuit.opener > circuit.target ? 1U : 0U);
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail::relay
