#pragma once

// `join_options`: who this rank is, where the others are, and how long to wait for them.

#include <chrono>
#include <optional>
#include <string>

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
};

/// Whether `join` would listen on loopback alone, as it does when the coordinator is `localhost` or
/// a loopback address. Otherwise it listens on every interface. Throws what `join` would for a
/// malformed option or variable.
USBRDMA_DECL bool is_local(const join_options& options);

}  // namespace usbrdma::inline USBRDMA_ABI

#ifndef USBRDMA_SEPARATE_COMPILATION
#include <usbrdma/group/impl/options.ipp>
#endif
