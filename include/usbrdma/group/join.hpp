#pragma once

// `join`, which forms a group from the processes of a job.

#include <usbrdma/channel/connect.hpp>
#include <usbrdma/channel/listener.hpp>
#include <usbrdma/group/group.hpp>
#include <usbrdma/group/options.hpp>

namespace usbrdma::inline USBRDMA_ABI {

/// Finds the other ranks of the job, which may start in any order, connects every two that a link
/// joins, and measures the links. With no launcher and no options, the group has one rank.
///
/// Ranks that have reached each other fail together, with the same error: `errc::timed_out` lists
/// who is missing, `errc::peer_lost` names who died, `errc::invalid_argument` two that claim one
/// rank or differ on the size, and `errc::no_lane` those that no link leads to. Then, and after a
/// group has failed, the same processes can join again.
USBRDMA_DECL task<group> join(context& ctx, const join_options& options);

inline task<group> join(context& ctx) { return join(ctx, join_options()); }

}  // namespace usbrdma::inline USBRDMA_ABI

#ifndef USBRDMA_SEPARATE_COMPILATION
#include <usbrdma/group/impl/join.ipp>
#endif
