#pragma once

// `group`: the ranks of a job, their collectives, and the channels between them.

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <usbrdma/channel/channel.hpp>
#include <usbrdma/core/when.hpp>
#include <usbrdma/group/detail/collectives/call.hpp>
#include <usbrdma/group/topology.hpp>
#include <usbrdma/group/trigger.hpp>
#include <usbrdma/io/context.hpp>

namespace usbrdma::inline USBRDMA_ABI {

class group;

namespace detail {

class any_source;
class collectives;
class communicator;
struct split_context;

USBRDMA_DECL context& context_of(const group& ranks) noexcept;
USBRDMA_DECL communicator& communicator_of(const group& ranks) noexcept;

}  // namespace detail

/// The ranks of a job, with a channel between every two. It comes from `join`.
///
/// All ranks call the same collectives in the same order. Those that one rank starts together run
/// one after another. If ranks disagree on the collective, its operation, root, element type or
/// count, it throws `errc::collective_mismatch` on each, changes no buffer, and does no other harm.
///
/// Buffers are contiguous ranges of one element type, or else all of them `any_span`. Where a
/// buffer has a block for each rank, it may be a list of views in its place, such as a vector of
/// spans. Those blocks may differ in length, and the list must live as long as they do. In
/// `all_gather`, `reduce_scatter` and `all_to_all`, either all ranks give lists or none does.
///
/// A rank that is lost (`errc::peer_lost`) or has left (`errc::closed`), a collective that passes
/// its deadline (`errc::timed_out`) and one that is cancelled all fail the group: from then on
/// every collective of every rank throws an error that names the rank. It is the same on all
/// ranks, unless several faults coincide. The contents of the collectives' outputs are unspecified.
/// The channels to ranks that live go on working.
class group {
 public:
  group(group&&) noexcept = default;

  group& operator=(group&& other) noexcept {
    group old(std::move(other));
    std::swap(state_, old.state_);
    std::swap(split_context_, old.split_context_);
    std::swap(any_source_, old.any_source_);
    std::swap(joined_, old.joined_);
    return *this;
  }

  /// Without `close`, ranks that are still in their last collective may see this one as lost.
  USBRDMA_DECL ~group();

  USBRDMA_DECL int rank() const noexcept;
  USBRDMA_DECL int size() const noexcept;
  USBRDMA_DECL const usbrdma::topology& topology() const noexcept;

  /// The channel to another rank. Its tags match apart from collectives and from other groups. It
  /// stays the group's: do not close it. The reference is valid until the group is destroyed.
  ///
  /// Where no link joins the two ranks, or their link has lost its last lane, the ranks between
  /// them relay it while their loops run.
  USBRDMA_DECL channel& peer(int other) const;

  /// Receives, as `channel::recv` does, a message that any rank has sent on its `peer` channel.
  /// Ranks whose messages wait take turns. Each rank's own messages keep their order.
  ///
  /// A rank that has closed its joined group is passed over. One that is lost makes one call throw
  /// `errc::peer_lost`, and is then passed over too. When no rank is left, every call throws.
  template <detail::receive_target R>
  task<message_info> recv_any(R&& buffer, tag_mask labels) {
    if constexpr (detail::buffer_list<R>) {
      return match_any(detail::receive_params(buffer), detail::user_list::of_buffers(buffer),
                       labels);
    } else {
      return match_any(detail::receive_params(buffer), {}, labels);
    }
  }

  template <detail::receive_target R>
  task<message_info> recv_any(R&& buffer, tag label = {}) {
    return recv_any(buffer, only(label));
  }

  /// Waits as `recv_any` does, but the message stays. Its size is in elements of `T`.
  template <detail::element T = std::byte>
  task<message_info> probe_any(tag_mask labels) {
    return match_any(detail::matching_params<T>(detail::request_params::kind::probe, {}), {},
                     labels);
  }

  template <detail::element T = std::byte>
  task<message_info> probe_any(tag label = {}) {
    return probe_any<T>(only(label));
  }

  /// The ranks that the collective under way waits for, since they have yet to call it. It is for
  /// reports, such as that of a caller's own time limit.
  USBRDMA_DECL std::vector<int> awaited_ranks() const;

  /// Ends when every rank has called it.
  task<> barrier() { return perform({}); }

  /// Replaces `data` with the reduction over all ranks, element by element. All get the same bits.
  template <detail::reducible_output R>
  task<> all_reduce(R&& data, usbrdma::reduce operation) {
    return perform(call::of(kind::all_reduce, data, data, operation));
  }

  /// A collective that prepares an `all_reduce` of `data`, and then runs it once for each step by
  /// which `words.requested` is ahead of `words.completed`. The runs are apart from this group's
  /// other collectives, and fail by themselves.
  ///
  /// It ends only when it is cancelled, this group is closed or a run fails. It then sets
  /// `words.failure`, releases the device, and throws. The loop spins until 50 ms after the last
  /// request.
  template <detail::reducible_output R>
  task<> all_reduce_on_trigger(R&& data, usbrdma::reduce operation, trigger& words) {
    return on_trigger(state(), split(0), call::of(kind::all_reduce, data, data, operation), words);
  }

  /// Replaces the `data` of `root` with the reduction over all ranks. The others keep theirs.
  template <detail::reducible_output R>
  task<> reduce(R&& data, usbrdma::reduce operation, int root) {
    return perform(call::of(kind::reduce_to_root, data, data, operation, root));
  }

  /// Reduces `in`, which has one block for each rank, and puts this rank's block in `out`. `out`
  /// may be that block of `in`.
  template <class In, detail::reducible_output Out>
    requires detail::input_for<In, Out>
  task<> reduce_scatter(In&& in, Out&& out, usbrdma::reduce operation) {
    return perform(call::of(kind::reduce_scatter, in, out, operation));
  }

  /// Fills `out` with the `in` of every rank, in order. `in` may be this rank's block of `out`.
  template <detail::whole_operand In, detail::output Out>
    requires detail::input_for<In, Out>
  task<> all_gather(In&& in, Out&& out) {
    return perform(call::of(kind::all_gather, in, out));
  }

  /// The same for the `out` of `root` alone. That of the others is ignored, and may be empty.
  template <detail::whole_operand In, detail::output Out>
    requires detail::input_for<In, Out>
  task<> gather(In&& in, Out&& out, int root) {
    call request(kind::gather, root);
    if (rank() == root) request.set_output(out);
    request.set_input(in);
    return perform(request);
  }

  /// Fills each rank's `out` with its block of the `in` of `root`, whose `out` may be that block.
  /// The `in` of the others is ignored, and may be empty.
  template <class In, detail::whole_output Out>
    requires detail::input_for<In, Out>
  task<> scatter(In&& in, Out&& out, int root) {
    call request(kind::scatter, root);
    if (rank() == root) request.set_input(in);
    request.set_output(out);
    return perform(request);
  }

  /// Copies the `data` of `root` into that of every other rank. An `any_span` of the root may be
  /// read-only.
  template <detail::whole_output R>
  task<> broadcast(R&& data, int root) {
    call request = call::of(kind::broadcast, data, data, root);
    if (rank() == root) request.writes_read_only = false;
    return perform(request);
  }

  /// Block J of the `in` of rank I becomes block I of the `out` of rank J. They must not overlap.
  /// Both are lists, or neither is.
  template <class In, detail::output Out>
    requires detail::input_for<In, Out> && (detail::list_operand<In> == detail::list_operand<Out>)
  task<> all_to_all(In&& in, Out&& out) {
    return perform(call::of(kind::all_to_all, in, out));
  }

  /// Takes this rank's turn in a collective that it cannot call, as when a binding has found its
  /// arguments wrong. Ranks that do call it throw `errc::collective_mismatch`, and all stay in
  /// step.
  task<> decline() { return perform(call(kind::declined)); }

  /// A collective that gives each rank a group of those that chose the same `color`, in their
  /// present order. The new group shares this one's lanes, and fails by itself.
  ///
  /// Throws `errc::no_lane` on ranks whose new group is joined only through ranks outside it.
  task<group> split(int color) { return split(state(), split_context_, color); }

  /// A group of the ranks `members`, numbered in that order. Only they call it, all with the same
  /// list, and the first of them does not wait for the others. The new group shares this one's
  /// lanes, and fails by itself. Members that no link joins are relayed by ranks outside it.
  ///
  /// `timeout` is for this call and for the new group's collectives, and defaults to this group's.
  USBRDMA_DECL task<group> subgroup(
      std::span<const int> members,
      std::optional<std::chrono::milliseconds> timeout = std::nullopt);

  /// Cancels the pending collectives, and delivers what has been sent. It does not wait for the
  /// other ranks to close, nor fail if they are gone. But if this rank relays the channel between
  /// two others, it goes on doing so until one of them closes, for at most the collective timeout.
  ///
  /// It waits for a rank that computes and has yet to acknowledge a message. It throws
  /// `errc::peer_lost` if that rank dies meanwhile or is cut off, and `errc::timed_out` after the
  /// collective timeout. The group is closed all the same.
  ///
  /// Closing the joined group closes the channels, which ends the groups that were split from it
  /// and all that is pending on any `peer`. Closing a split group leaves those operations pending,
  /// and drops the messages that they do not take. Either way, a later send or receive on a `peer`
  /// throws `errc::closed`.
  task<> close() { return close(state(), split_context_, joined_); }

 private:
  friend detail::internal;
  friend context& detail::context_of(const group& ranks) noexcept;
  friend detail::communicator& detail::communicator_of(const group& ranks) noexcept;

  using call = detail::call;
  using kind = detail::collective;
  using shared_state = std::shared_ptr<detail::collectives>;

  /// `number` is zero for a joined group.
  USBRDMA_DECL group(std::shared_ptr<detail::split_context> shared, std::uint32_t number, int rank,
                     usbrdma::topology map, detail::per_rank<std::shared_ptr<channel>> channels,
                     detail::duration timeout);

  const shared_state& state() const noexcept {
    detail::ensure(state_ != nullptr, "a group is not used after it has been moved from");
    return state_;
  }

  USBRDMA_DECL detail::communicator& comm() const noexcept;

  static constexpr tag_mask only(tag label) noexcept { return tag_mask{label, ~std::uint64_t{0}}; }

  USBRDMA_DECL task<message_info> match_any(detail::request_params params,
                                            const detail::user_list& buffers, tag_mask labels);
  USBRDMA_DECL task<> perform(const detail::call& request);
  USBRDMA_DECL static task<group> split(shared_state parent,
                                        std::shared_ptr<detail::split_context> shared, int color);
  USBRDMA_DECL static task<group> subgroup(shared_state parent,
                                           std::shared_ptr<detail::split_context> shared,
                                           detail::per_rank<int> members, detail::duration timeout);
  USBRDMA_DECL static task<> on_trigger(shared_state parent, task<group> make_own,
                                        detail::call request, trigger& words);
  USBRDMA_DECL static task<> close(shared_state state,
                                   std::shared_ptr<detail::split_context> shared, bool joined);

  shared_state state_;
  std::shared_ptr<detail::split_context> split_context_;
  std::shared_ptr<detail::any_source> any_source_;
  bool joined_;
};

}  // namespace usbrdma::inline USBRDMA_ABI

#ifndef USBRDMA_SEPARATE_COMPILATION
#include <usbrdma/group/impl/group.ipp>
#endif
