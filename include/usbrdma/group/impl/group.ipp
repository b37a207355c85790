#pragma once

// The bodies for group/group.hpp.

#include <vector>

#include <usbrdma/group/detail/any_source.hpp>
#include <usbrdma/group/detail/close.hpp>
#include <usbrdma/group/detail/collectives/collectives.hpp>
#include <usbrdma/group/detail/collectives/triggered.hpp>
#include <usbrdma/group/detail/subgroup.hpp>

namespace usbrdma::inline USBRDMA_ABI {
namespace detail {

/// The state that a joined group shares with every group that is split from it, on one rank.
struct split_context {
  /// A group number that no other split on any rank has. Group N uses the tag spaces 2N and 2N + 1.
  std::uint32_t propose_number() {
    constexpr std::uint32_t most = (std::uint32_t{1} << 31) / max_ranks - 1;
    if (splits == most) {
      throw error(errc::limit_exceeded, concat("split and subgroup: at most ", most, " calls"));
    }
    return (++splits * max_ranks) + static_cast<std::uint32_t>(rank);
  }

  context* owner = nullptr;
  shared_loop_lock lock;  // A group of one rank may outlive its context.
  int rank = 0;
  std::shared_ptr<relay_service> relays;  // Null if the group can have no use for them.
  std::uint32_t splits = 0;
  subgroup_tags tags{};
};

// Not local to `split`: GCC 12 crashes on a coroutine's local type in a precompiled header.
struct split_choice {
  std::int32_t color;
  std::uint32_t number;
};

}  // namespace detail

group::group(std::shared_ptr<detail::split_context> shared, std::uint32_t number, int rank,
             usbrdma::topology map, detail::shared_channels channels, detail::duration timeout)
    : split_context_(std::move(shared)), joined_(number == 0) {
  context& owner = *split_context_->owner;
  detail::event_loop& loop = detail::loop_of(owner);
  auto ranks = std::make_shared<detail::communicator>(loop, rank, std::move(map),
                                                      std::move(channels), 2 * number);
  any_source_ = detail::make_guarded<detail::any_source>(loop.lock(), ranks);
  state_ = detail::make_guarded<detail::collectives>(loop.lock(), owner, std::move(ranks), timeout);
  comm().start();
}

group::~group() {
  if (!state_) return;
  const detail::loop_guard guard(split_context_->lock);
  if (!joined_ || split_context_.use_count() > 1) comm().send_leave_message();
  comm().leave();
}

int group::rank() const noexcept { return comm().rank(); }
int group::size() const noexcept { return comm().size(); }
const usbrdma::topology& group::topology() const noexcept { return comm().map(); }
detail::communicator& group::comm() const noexcept { return state()->group(); }

channel& group::peer(int other) const {
  static_cast<void>(topology().link(rank(), other));
  if (other == rank()) {
    throw error(errc::invalid_argument, detail::concat("peer: ", other, " is this rank itself"));
  }
  const detail::loop_guard guard(split_context_->lock);
  if (comm().left()) comm().require_working();
  std::optional<channel>& found = comm().peers()[other];
  if (!found) detail::panic("a group has a channel to every other rank");
  if (!topology().linked(rank(), other)) split_context_->relays->connect(*found);
  return *found;
}

std::vector<int> group::awaited_ranks() const {
  const detail::loop_guard guard(split_context_->lock);
  return state()->awaited_ranks();
}

task<message_info> group::match_any(detail::request_params params, const detail::user_list& buffers,
                                    tag_mask labels) {
  params.key = {labels.label.value, comm().user_space()};
  params.ignored_tag_bits = ~labels.mask;
  return detail::any_source::match(any_source_, params, buffers);
}

task<> group::perform(const detail::call& request) {
  return detail::collectives::perform(state(), request);
}

task<group> group::split(shared_state parent, std::shared_ptr<detail::split_context> shared,
                         int color) {
  detail::communicator& old = parent->group();
  using choice = detail::split_choice;
  const choice own{color, shared->propose_number()};
  detail::per_rank<choice> choices(old.size());
  const detail::call request =
      detail::call::of(detail::collective::split, std::span(&own, 1), std::span<choice>(choices));
  co_await detail::collectives::perform(parent, request);
  if (old.left()) throw detail::cancellation("split");
  // If the group failed at the last moment, the neighbours were told that the split did not end.
  old.require_working();

  detail::per_rank<int> chosen;
  detail::shared_channels channels;
  int rank = 0;
  for (int other = 0; other < old.size(); ++other) {
    if (choices[other].color != color) continue;
    if (other == old.rank()) rank = chosen.ranks();
    chosen.push_back(other);
    channels.push_back(old.channels()[other]);
  }
  usbrdma::topology map = detail::topology_access::part(old.map(), chosen);
  detail::topology_access::require_connected(
      map, detail::concat("split: in the group of color ", color));
  group child(std::move(shared), choices[chosen[0]].number, rank, std::move(map),
              std::move(channels), parent->timeout());
  old.track_split(child.comm().shared_from_this(), std::move(chosen));
  co_return child;
}

task<group> group::subgroup(std::span<const int> members,
                            std::optional<std::chrono::milliseconds> timeout) {
  detail::per_rank<int> list;
  list.assign(members.begin(), members.end());
  return subgroup(state(), split_context_, std::move(list),
                  timeout ? detail::saturate(*timeout) : state()->timeout());
}

task<group> group::subgroup(shared_state parent, std::shared_ptr<detail::split_context> shared,
                            detail::per_rank<int> members, detail::duration timeout) {
  const detail::communicator& old = parent->group();
  if (old.left()) old.require_working();
  if (timeout <= detail::duration::zero())
    throw error(errc::invalid_argument, "subgroup: the timeout must be positive");
  const int rank = detail::check_members(old, members);
  const tag label = shared->tags.next(old, members);
  const std::uint32_t number = co_await detail::agree_on_number(
      old, shared->relays.get(), members, label, shared->propose_number(), timeout);
  if (old.left()) throw detail::cancellation("subgroup");

  usbrdma::topology map = detail::topology_access::part(old.map(), members);
  detail::topology_access::bridge(map);
  detail::shared_channels channels;
  for (int other = 0; other < members.ranks(); ++other) {
    channels.push_back(old.channels()[members[other]]);
    if (detail::topology_access::is_bridged(map, rank, other))
      shared->relays->connect(*channels.back());
  }
  co_return group(std::move(shared), number, rank, std::move(map), std::move(channels), timeout);
}

// The runs have a group of their own. Ranks see their words change at different times, so beside
// other collectives they would not keep to one order.
task<> group::on_trigger(shared_state parent, task<group> make_own, detail::call request,
                         trigger& words) {
  try {
    const group own = co_await std::move(make_own);
    if (words.failure != 0) {
      throw error(errc::invalid_argument,
                  "all_reduce_on_trigger: the trigger has ended: use a new one");
    }
    co_await detail::perform_on_trigger(own.state(), parent->group(), request, words);
  } catch (const error& failure) {
    const std::error_code code = failure.code();
    detail::end_trigger(
        words, detail::is_errc(code) ? static_cast<errc>(code.value()) : errc::device_error);
    throw;
  } catch (...) {
    detail::end_trigger(words, errc::device_error);
    throw;
  }
}

task<> group::close(shared_state state, std::shared_ptr<detail::split_context> shared,
                    bool joined) {
  const std::shared_ptr<detail::relay_service> relays = std::exchange(shared, nullptr)->relays;
  co_await detail::close_group(state->group(), joined, relays.get(), state->timeout());
}

context& detail::context_of(const group& ranks) noexcept { return *ranks.split_context_->owner; }

detail::communicator& detail::communicator_of(const group& ranks) noexcept { return ranks.comm(); }

}  // namespace usbrdma::inline USBRDMA_ABI
