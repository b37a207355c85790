#pragma once

// A rank's channels to the others of its group, and how they all learn that the group has failed.
//
// Only a collective, or work under `guard`, detects a fault, so a rank that exits after its last
// collective causes no error elsewhere. The rank that detects a fault sends a failure notice to its
// neighbours, which forward it to theirs. Each rank forwards the notice before its own call
// returns, so that a survivor that then exits is not mistaken for the cause.
//
// A rank that leaves a working group, but keeps the channels for another group, sends a leave
// message in place of the failure notice. So each link carries one of the two, and the receiver
// takes it even if it has left the group itself.
//
// An unread message holds its channel's credit. So a group that has failed closes the tag space of
// its collectives, and a rank that leaves also closes the tag space of the user's messages.

#include <exception>
#include <limits>
#include <memory>
#include <optional>
#include <string>

#include <usbrdma/channel/channel.hpp>
#include <usbrdma/channel/detail/connection.hpp>
#include <usbrdma/core/shield.hpp>
#include <usbrdma/group/detail/notice.hpp>
#include <usbrdma/group/topology.hpp>
#include <usbrdma/io/detail/loop/sleep.hpp>
#include <usbrdma/io/timeout.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

using channel_table = per_rank<std::optional<channel>>;

/// The channels of a joined group, owned jointly with the groups split from it. Null for oneself.
using shared_channels = per_rank<std::shared_ptr<channel>>;

/// What a message in a group's own space is for.
enum class traffic : std::uint8_t { notice, signature_exchange, chunk, shm_all_reduce };

inline tag tag_for(traffic use, std::size_t index = 0) noexcept {
  return tag{(std::uint64_t{index} << 8) | static_cast<std::uint64_t>(use)};
}

class communicator : public std::enable_shared_from_this<communicator>, immovable {
 public:
  /// The user's messages match in `space`, and the group's own in the next.
  communicator(event_loop& loop, int rank, topology map, shared_channels channels,
               std::uint32_t space)
      : loop_(&loop),
        rank_(rank),
        map_(std::move(map)),
        space_(space),
        channels_(std::move(channels)),
        peers_(size()),
        links_(size()),
        background_(loop.make_background_stop()) {
    for (int other = 0; other < size(); ++other) {
      if (!channels_[other]) continue;
      peers_[other] = unowned_in_space(*channels_[other], space);
      if (map_.linked(rank, other) || topology_access::is_bridged(map_, rank, other))
        links_[other] = in_space(*channels_[other], space + 1);
    }
  }

  void start() {
    for (int other = 0; other < size(); ++other) {
      if (links_[other]) {
        loop_->spawn_background(receive_notice(shared_from_this(), other), background_);
      }
    }
  }

  /// Remembers `child`, the group of the ranks `members` that the collective just completed has
  /// split off. If one of them turns out not to have completed the split, that rank never made its
  /// side of `child`, so `child` fails.
  void track_split(const std::shared_ptr<communicator>& child, per_rank<int> members) {
    // Only the last split is kept: a rank that took part in it has completed all earlier ones.
    last_split_ = {child, std::move(members), completed_};
  }

  /// For a rank that leaves while the channels live on: tells the neighbours that it will call no
  /// more collectives, and drops the messages that it has not read. `leave` must follow.
  void send_leave_message() {
    if (working()) notify_neighbours({completed_, std::nullopt});
    close_on_all_channels(space_);
    close_on_all_channels(space_ + 1);
  }

  /// Cancels the collective under way, and gives up the channels. The entries of `peers` own no
  /// channel, and are kept because a task may still refer to one.
  void leave() noexcept {
    left_ = true;
    if (running_ != nullptr) running_->cancel();
    for (std::optional<channel>& link : links_) link.reset();
    for (std::shared_ptr<channel>& owner : channels_) owner.reset();
    changed_.notify_all();
  }

  int rank() const noexcept { return rank_; }
  int size() const noexcept { return map_.size(); }
  const topology& map() const noexcept { return map_; }
  event_loop& loop() const noexcept { return *loop_; }
  std::uint32_t user_space() const noexcept { return space_; }
  channel_table& peers() noexcept { return peers_; }
  const shared_channels& channels() const noexcept { return channels_; }
  std::string title(int rank) const { return rank_title(rank, map_.name(rank)); }

  /// Whether the link to `rank` has lost its last lane.
  bool is_link_down(int rank) const noexcept {
    const std::optional<channel>& found = links_[rank];
    return found && internal::state(*found)->needs_relay();
  }

  /// Notified when a collective completes, and when the group stops working.
  signal& changed() noexcept { return changed_; }

  bool left() const noexcept { return left_; }
  bool working() const noexcept { return !failure_ && !left_; }

  /// The rank that the group's failure names, or `no_rank`.
  int rank_at_fault() const noexcept { return rank_at_fault_; }

  /// Whether the work under `guard` is being stopped because of a failure on another rank.
  bool stops_guarded_work() const noexcept { return guarded_ != nullptr && failed_elsewhere_; }

  void require_working() const {
    if (failure_) throw error(*failure_);
    if (left_) throw error(errc::closed, "this rank has closed the group");
  }

  /// A failure of the group now cancels `collective`, until `end_collective`.
  void begin_collective(cancel_source& collective) {
    running_ = &collective;
    fail_if_peer_left();
  }

  void end_collective() noexcept { running_ = nullptr; }

  std::uint64_t completed() const noexcept { return completed_; }

  void count_completed() noexcept {
    ++completed_;
    changed_.notify_all();
  }

  task<> send(int to, const_bytes data, tag label) {
    try {
      co_await link(to).send(data, label);
    } catch (const error& failure) {
      record_peer_error(to, failure);
      throw;
    }
  }

  /// Yields the length of the message, which must have at least `least` bytes.
  task<std::size_t> recv(int from, bytes buffer, tag label, std::size_t least) {
    try {
      const std::size_t length = co_await link(from).recv(buffer, label);
      if (length < least) throw error(errc::protocol_error, "a message of a collective is short");
      co_return length;
    } catch (const error& failure) {
      record_peer_error(from, failure);
      throw;
    }
  }

  task<std::size_t> recv(int from, bytes buffer, tag label) {
    return recv(from, buffer, label, buffer.size());
  }

  /// What the group is told when a collective has thrown `cause`.
  group_failure explain(const std::exception& cause) const {
    if (working()) log(log_level::info, "rank ", rank_, " gives up its group: ", cause.what());
    if (error_peer_ == no_rank) return blame(rank_, concat(" failed: ", cause.what()));
    if (peer_error_ == errc::closed) return departure(error_peer_);
    // Each rank sees a lost peer through a different error, so the shared message omits `cause`.
    if (peer_error_ == errc::peer_lost) {
      const std::optional<channel>& lost = peers_[error_peer_];
      const std::string cut = lost ? internal::state(*lost)->describe_cut() : "";
      return blame(error_peer_, concat(" was lost: it died, was stopped or cannot be reached",
                                       cut.empty() ? "" : ". ", cut));
    }
    return {{errc::peer_lost,
             concat(title(rank_), " cannot work with ", title(error_peer_), ": ", cause.what())},
            error_peer_};
  }

  /// A failure whose text is the title of `rank`, followed by `fault`.
  group_failure blame(int rank, std::string_view fault, errc code = errc::peer_lost) const {
    return {{code, concat(title(rank), fault)}, rank};
  }

  /// Fails the group on every rank, unless it has failed already.
  [[gnu::cold]] void fail(const group_failure& failure) {
    if (!working()) return;
    failure_.emplace(failure.cause.code(), text_for_peer(failure.cause));
    rank_at_fault_ = failure.rank;
    if (running_ != nullptr) running_->cancel();
    notify_neighbours({completed_, failure});
    close_on_all_channels(space_ + 1);
    changed_.notify_all();
  }

  /// Calls `fail`, and waits for at most `timeout` until the neighbours have the failure notice. It
  /// does so even in a task that has been stopped.
  task<> give_up(const group_failure& failure, duration timeout) {
    return shield(fail_and_wait(failure, timeout));
  }

  /// Awaits `work`, which all ranks do together. If it throws, the group fails with what `report`
  /// makes of the exception, which is then rethrown. If the group fails on another rank, `work` is
  /// stopped and this yields the cause. `timeout` is that of `give_up`.
  task<std::optional<error>> guard(task<> work, error (*report)(int rank, std::exception_ptr),
                                   duration timeout) {
    environment* env = co_await this_environment{};
    const cancel_source& caller = *env->stop;
    cancel_source stop(env->stop);
    env->stop = guarded_ = &stop;
    std::exception_ptr thrown;
    std::error_code code;
    try {
      require_working();
      co_await std::move(work);
    } catch (const error& failure) {
      thrown = std::current_exception();
      code = failure.code();
    } catch (...) {
      thrown = std::current_exception();
    }
    guarded_ = nullptr;
    if (!thrown) co_return std::nullopt;

    const bool stopped = code == errc::cancelled && stop.cancelled() && !caller.cancelled();
    const group_failure own{report(rank_, thrown), rank_};
    co_await give_up(own, timeout);
    // A neighbour that has reported a failure may be gone, which is then not the cause.
    const bool lost_peer = code == errc::peer_lost || code == errc::closed;
    if (stopped || (lost_peer && failed_elsewhere_)) co_return failure_;
    std::rethrow_exception(thrown);
  }

 private:
  static constexpr std::uint64_t no_limit = std::numeric_limits<std::uint64_t>::max();

  struct split_child {
    std::weak_ptr<communicator> group;
    per_rank<int> members;
    std::uint64_t created_after = 0;  // The collectives completed, the split included.
  };

  channel& link(int rank) {
    std::optional<channel>& found = links_[rank];
    if (!found) throw cancellation("collective");  // Routes take only links that existed.
    return *found;
  }

  void record_peer_error(int rank, const error& failure) noexcept {
    if (error_peer_ != no_rank || failure.code() == errc::cancelled) return;
    error_peer_ = rank;
    peer_error_ = failure.code();
  }

  group_failure departure(int rank) const {
    return blame(rank, " has left the group", errc::closed);
  }

  void fail_if_peer_left() {
    if (running_ != nullptr && completed_ >= collective_limit_) fail(departure(first_to_leave_));
  }

  task<> fail_and_wait(group_failure failure, duration timeout) {
    // Yield first: a neighbour's failure notice may have arrived with the end of its channel.
    co_await sleep({});
    fail(failure);
    co_await wait_until(changed_, [this] { return notices_pending_ == 0; }, clock::now() + timeout);
  }

  void on_failure(const group_failure& failure) {
    if (working()) failed_elsewhere_ = true;
    fail(failure);
    if (guarded_ != nullptr) guarded_->cancel();
  }

  void on_notice(const notice& received, int from) {
    if (received.completed < last_split_.created_after) fail_last_split(received, from);
    if (received.failure) return on_failure(*received.failure);
    if (received.completed >= collective_limit_) return;
    collective_limit_ = received.completed;
    first_to_leave_ = from;
    fail_if_peer_left();
  }

  void fail_last_split(const notice& received, int from) {
    const std::shared_ptr<communicator> child = last_split_.group.lock();
    for (int rank = 0; child && rank < child->size(); ++rank) {
      if (last_split_.members[rank] != from) continue;
      if (!received.failure) return child->on_failure(child->departure(rank));
      return child->on_failure({received.failure->cause, rank});
    }
  }

  void close_on_all_channels(std::uint32_t space) {
    for (const std::shared_ptr<channel>& owner : channels_) {
      if (owner) close_space(*owner, space);
    }
  }

  /// Each send has been submitted when this returns, so the space may then be closed.
  void notify_neighbours(const notice& message) {
    own_notice_ = message.encode();
    for (int other = 0; other < size(); ++other) {
      if (!links_[other]) continue;
      const bool at_fault = message.failure && message.failure->rank == other;
      loop_->spawn_background(send_notice(shared_from_this(), other, !at_fault), background_);
    }
  }

  static task<> receive_notice(std::shared_ptr<communicator> self, int from) {
    std::string data(notice::longest, '\0');
    bool arrived = false;
    try {
      const bytes buffer = std::as_writable_bytes(std::span(data));
      const std::size_t length = co_await self->link(from).recv(buffer, tag_for(traffic::notice));
      arrived = true;
      self->on_notice(notice::decode(data.substr(0, length)), from);
    } catch (const error& failure) {
      // The end of the channel is a fault only if a collective needs it.
      if (!arrived && failure.code() != errc::message_too_long) co_return;
      self->on_failure(
          self->blame(from, concat(" broke the protocol: ", failure.what()), errc::protocol_error));
    }
  }

  static task<> send_notice(std::shared_ptr<communicator> self, int to, bool awaited) {
    if (awaited) ++self->notices_pending_;
    try {
      const const_bytes message = std::as_bytes(std::span(self->own_notice_));
      co_await self->link(to).send(message, tag_for(traffic::notice), priority::urgent);
      co_await self->link(to).flush();
    } catch (const error&) {
      // The neighbour is gone, so it does not need the notice.
    }
    if (awaited) --self->notices_pending_;
    self->changed_.notify_all();
  }

  event_loop* loop_;
  int rank_;
  topology map_;
  std::uint32_t space_;
  shared_channels channels_;
  channel_table peers_;
  channel_table links_;  // For the group's own messages, which go only where routes may.
  std::shared_ptr<cancel_source> background_;
  cancel_source* running_ = nullptr;
  cancel_source* guarded_ = nullptr;
  std::uint64_t completed_ = 0;
  bool left_ = false;

  split_child last_split_;

  int first_to_leave_ = no_rank;
  std::uint64_t collective_limit_ = no_limit;  // How many `first_to_leave_` completed.

  int error_peer_ = no_rank;
  std::error_code peer_error_;
  std::optional<error> failure_;
  int rank_at_fault_ = no_rank;
  bool failed_elsewhere_ = false;  // Whether `failure_` came in a notice.
  std::string own_notice_;
  int notices_pending_ = 0;
  signal changed_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
