// How a rank starts over ssh:
//
// 1. The remote shell runs `usbrdma COMMAND --ssh-rank`, which prints the greeting.
// 2. Rank 0 sends a `start_request`, and then the command's own arguments.
// 3. For each round of `join`, the rank sends its message and gets those of all ranks.
//
// After that only standard error uses ssh, so the group outlasts the cable that ssh runs on.
#pragma once

#include <array>
#include <stdexcept>
#include <string>

#include "pipes.hpp"

namespace cli::ssh {

inline constexpr const char* rank_flag = "--ssh-rank";
inline constexpr std::string_view greeting_start = "usbrdma rank ";
inline constexpr std::string_view own_version = USBRDMA_TOOL_VERSION " (start-up 1)";

/// A started rank takes these from rank 0, unless it has its own.
inline constexpr std::array inherited_variables{"USBRDMA_PEER_TIMEOUT_MS",
                                                "USBRDMA_JOIN_TIMEOUT_MS", "USBRDMA_PORTS"};

struct start_request {
  static start_request decode(const message& fields) {
    const bool is_whole = fields.size() == 4 + inherited_variables.size();
    const std::size_t rank = is_whole ? to_count(fields[1]).value_or(0) : 0;
    const std::size_t size = is_whole ? to_count(fields[2]).value_or(0) : 0;
    if (rank == 0 || rank >= size) throw std::runtime_error("rank 0 sent a malformed request");
    return {fields[0], rank, size, fields[3], {fields.begin() + 4, fields.end()}};
  }

  message encode() const {
    message fields{key, std::to_string(rank), std::to_string(size), addresses};
    fields.insert(fields.end(), variables.begin(), variables.end());
    return fields;
  }

  std::string key;
  std::size_t rank = 0;
  std::size_t size = 0;
  /// Rank 0's, each with a space before and after it.
  std::string addresses;
  /// The values of `inherited_variables`. Empty is unset.
  message variables;
};

}  // namespace cli::ssh
