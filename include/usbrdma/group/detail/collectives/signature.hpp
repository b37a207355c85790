#pragma once

// What the ranks of a collective must agree on, and its text for errors.

#include <array>
#include <cstdint>
#include <string>

#include <usbrdma/group/reduce.hpp>
#include <usbrdma/memory/element.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

enum class collective : std::uint8_t {
  barrier,
  all_reduce,
  reduce_scatter,
  all_gather,
  broadcast,
  all_to_all,
  split,
  reduce_to_root,
  gather,
  scatter,
  declined,
};

/// It is sent as it is.
struct signature {
  bool operator==(const signature&) const = default;

  collective kind = collective::barrier;
  reduce operation = reduce::sum;
  std::uint8_t refused = 0;  ///< Not zero if the arguments are wrong in themselves.
  std::uint8_t uneven = 0;   ///< Not zero if the sizes are in a `block_table`, and not in `count`.
  std::int32_t root = 0;
  std::uint64_t type = 0;
  std::uint64_t count = 0;  ///< Of the input.
};

static_assert(std::has_unique_object_representations_v<signature>);

inline std::string_view name_of(collective kind) {
  constexpr std::array names{"barrier",   "all_reduce", "reduce_scatter", "all_gather",
                             "broadcast", "all_to_all", "split",          "reduce",
                             "gather",    "scatter",    "a collective"};
  const auto index = static_cast<std::size_t>(kind);
  return index < names.size() ? names.at(index) : "an unknown collective";
}

inline std::string_view name_of(reduce operation) {
  constexpr std::array names{"sum", "average", "product", "min",
                             "max", "bit_and", "bit_or",  "bit_xor"};
  const auto index = static_cast<std::size_t>(operation);
  return index < names.size() ? names.at(index) : "unknown";
}

constexpr bool reduces(collective kind) noexcept {
  using enum collective;
  return kind == all_reduce || kind == reduce_scatter || kind == reduce_to_root;
}

/// "all_reduce (sum) of 1024 float32".
inline std::string describe(const signature& call) {
  using enum collective;
  std::string text(name_of(call.kind));
  if (call.refused != 0) return text + " with invalid arguments";
  if (call.kind == barrier || call.kind == split) return text;
  if (reduces(call.kind)) text += concat(" (", name_of(call.operation), ")");
  text += call.uneven != 0 ? " of blocks of " : concat(" of ", call.count, " ");
  text += type_code(call.type).name();
  if (call.kind == broadcast || call.kind == scatter) text += concat(" from rank ", call.root);
  if (call.kind == reduce_to_root || call.kind == gather) text += concat(" to rank ", call.root);
  return text;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
