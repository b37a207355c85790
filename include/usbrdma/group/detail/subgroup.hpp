#pragma once

// How the members of a subgroup agree on its number, with no help from the other ranks.
//
// The first member sends it to the others. The tag comes from the parent and the list, so calls
// with different lists may come in any order. It also counts the calls with that list, so that none
// takes the number that was meant for an earlier one which timed out.

#include <algorithm>
#include <cstdint>
#include <map>
#include <vector>

#include <usbrdma/core/detail/siphash.hpp>
#include <usbrdma/core/result.hpp>
#include <usbrdma/group/detail/communicator.hpp>
#include <usbrdma/group/detail/relay_service.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// This rank's place in `members`.
inline int check_members(const communicator& parent, const per_rank<int>& members) {
  for (const int member : members) {
    if (member < 0 || member >= parent.size()) {
      throw error(errc::invalid_argument,
                  concat("subgroup: there is no rank ", member, " in a group of ", parent.size()));
    }
    if (std::ranges::count(members, member) > 1)
      throw error(errc::invalid_argument, concat("subgroup: rank ", member, " is listed twice"));
  }
  const auto own = std::ranges::find(members, parent.rank());
  if (own != members.end()) return static_cast<int>(own - members.begin());
  throw error(errc::invalid_argument, concat("subgroup: only members call it, and rank ",
                                             parent.rank(), " is not in the list"));
}

class subgroup_tags {
 public:
  tag next(const communicator& parent, const per_rank<int>& members) {
    const std::vector<std::uint64_t> words(members.begin(), members.end());
    const std::uint64_t hash = siphash({parent.user_space(), 0}, words);
    return tag{hash + calls_[hash]++};
  }

 private:
  std::map<std::uint64_t, std::uint64_t> calls_;
};

/// Yields the first member's `proposal`. `relays` may be null if all ranks are linked.
inline task<std::uint32_t> agree_on_number(const communicator& parent, relay_service* relays,
                                           const per_rank<int>& members, tag label,
                                           std::uint32_t proposal, duration timeout) {
  constexpr std::uint32_t subgroup_space = 3;  // No group uses it: see `split_context`.
  const bool is_first = parent.rank() == members[0];
  for (const int other : members) {
    if (other == parent.rank() || (!is_first && other != members[0])) continue;
    if (parent.left()) throw cancellation("subgroup");
    channel peer = in_space(*parent.channels()[other], subgroup_space);
    if (!parent.map().linked(parent.rank(), other)) relays->connect(peer);
    try {
      if (is_first) {
        co_await with_timeout(peer.send_value(proposal, label), timeout);
      } else {
        proposal = co_await with_timeout(peer.recv_value<std::uint32_t>(label), timeout);
      }
    } catch (const error& failure) {
      if (failure.code() == errc::cancelled) throw cancellation("subgroup");
      const bool is_late = failure.code() == errc::timed_out;
      throw error(failure.code(),
                  concat("subgroup: ", parent.title(other),
                         is_late ? concat(" did not call it with the same list within ", timeout)
                                 : concat(": ", failure.what())));
    }
  }
  if (proposal < max_ranks || proposal >= std::uint32_t{1} << 31)
    throw error(errc::protocol_error, "subgroup: its first member sent a number out of range");
  co_return proposal;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
