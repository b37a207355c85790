#pragma once

// `join_options`: who this rank is, where the others are, and how long to wait for them.

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include <usbrdma/channel/options.hpp>
#include <usbrdma/core/detail/compilation.hpp>
#include <usbrdma/group/topology.hpp>

namespace usbrdma::inline USBRDMA_ABI {

/// How to join a group. What is left unset comes from the environment.
struct join_options {
  join_options() {}  // NOLINT(modernize-use-equals-default): GCC 12 mishandles aggregates.

  /// Give both or neither. A group has at most 256 ranks.
  std::optional<int> rank;
  std::optional<int> size;
  /// `HOST:PORT` of rank 0, or of any rank that is nearer to it. All ranks use the same port.
  std::string coordinator;
  /// Only ranks that give the same name form a group.
  std::string job;
  /// For the whole of `join`. Else USBRDMA_JOIN_TIMEOUT_MS, or 2 minutes.
  std::optional<std::chrono::milliseconds> timeout;
  /// For each collective. Else USBRDMA_COLLECTIVE_TIMEOUT_MS, or 10 minutes.
  std::optional<std::chrono::milliseconds> collective_timeout;
  /// The length of a burst that measures a link. With zero, all links count as equally fast.
  std::chrono::milliseconds probe_time{10};
  channel_options channel;

  /// The caller's own all-gather, such as MPI's or one through a key-value store. If it is set,
  /// ranks meet by it, and `job` has no use. `coordinator` is then optional, and is any address
  /// that all ranks reach: it shows which of their own addresses are routed. Nothing is sent to it,
  /// unless it is on rank 0's machine.
  ///
  /// Every rank's is called up to four times. It takes this rank's message, and yields those of all
  /// ranks in order. It must not block the loop, on which other ranks are connecting.
  std::function<task<std::vector<std::string>>(std::string)> exchange;
};

/// Whether `join` would listen on loopback alone, as it does when the coordinator is `localhost` or
/// a loopback address. Otherwise it listens on every interface, though with an `exchange` only if
/// some rank is on another machine. Throws what `join` would for a malformed option or variable.
USBRDMA_DECL bool is_local(const join_options& options);

}  // namespace usbrdma::inline USBRDMA_ABI

#ifndef USBRDMA_SEPARATE_COMPILATION
#include <usbrdma/group/impl/options.ipp>
#endif
