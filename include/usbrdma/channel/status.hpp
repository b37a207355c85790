#pragma once

// `running_processes`: the channels and lanes of this user's processes, as `usbrdma status` shows
// them. The umbrella header leaves it out.

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include <usbrdma/channel/options.hpp>
#include <usbrdma/core/detail/compilation.hpp>

namespace usbrdma::inline USBRDMA_ABI {

/// What one process has published of all its contexts. Its texts may hold any bytes.
struct process_status {
  struct lane : lane_info {
    /// Bytes a second between the last two updates. Zero while the lane is down, the loop is away
    /// or the process is stopped.
    double send_rate = 0;
    double receive_rate = 0;
  };

  /// An open channel as of its last update. While its loop runs, that is at most 1.5 s old.
  struct channel {
    std::string key;  ///< Tells it from the process's other channels, for as long as it is open.
    std::string id;   ///< What the peer calls this side.
    std::string peer_id;      ///< What the peer calls itself.
    std::string address;      ///< The far end of its first connection, or "relayed" if it had none.
    bool is_relayed = false;  ///< Whether it has no working lane, and relies on other ranks.
    /// The time since the last update, once the next is half a second late. Otherwise zero.
    std::chrono::nanoseconds loop_away{};
    /// For how long the peer has lived without running its loop. Zero if it runs.
    std::chrono::nanoseconds peer_loop_away{};
    /// For how long nothing has come from the peer, once that is three heartbeats and half a
    /// second.
    std::chrono::nanoseconds peer_silent{};
    std::vector<lane> lanes;  ///< By name.
    /// Those that did not fit in 4 KiB, which holds about 40. Lanes that work are kept.
    std::uint64_t lanes_omitted = 0;
  };

  /// A lane of an open channel changed its state.
  struct event {
    std::chrono::system_clock::time_point time;
    std::string peer_id;
    std::string lane;  ///< Empty if the whole channel failed.
    lane_state state = lane_state::down;
    std::string reason;  ///< Why it went down.
  };

  int pid = 0;
  std::string command;      ///< The kernel's name for it, of at most 15 bytes.
  bool is_stopped = false;  ///< By a signal or a debugger.
  std::vector<channel> channels;
  std::uint64_t channels_omitted = 0;  ///< Those beyond 1,024 in a context.
  std::vector<event> events;  ///< Up to the last 16 of each context, with the oldest first.
  /// Why a part could not be read, such as that a later release wrote it. Otherwise empty.
  std::string problem;
};

/// This user's processes that have a context, the caller's own included, in the order of `pid`. If
/// there are `pids`, it looks only at those.
///
/// It reads /proc, and neither wakes nor waits for any of them. It leaves out those that run with
/// USBRDMA_STATUS=off, and those that the kernel hides: they have another group, have capabilities
/// that the caller lacks, or are not dumpable. Throws `std::errc::permission_denied` if one of
/// `pids` is hidden. Also throws if /proc cannot be listed.
USBRDMA_DECL std::vector<process_status> running_processes(std::vector<int> pids = {});

}  // namespace usbrdma::inline USBRDMA_ABI

#ifndef USBRDMA_SEPARATE_COMPILATION
#include <usbrdma/channel/impl/status.ipp>
#endif
