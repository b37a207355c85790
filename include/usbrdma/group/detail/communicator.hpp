#pragma once

// A rank's channels to the others of its group, and how they all learn that the group has failed.
//
// Only a collective detects a fault, so a rank that exits after its last collective causes no error
// elsewhere. The rank that detects a fault sends a failure notice to its neighbours, which forward
// it to theirs. Each rank forwards the notice before its own call returns, so that a survivor that
// then exits is not mistaken for the cause.
//
// A rank that leaves a working group, but keeps the channels for another group, sends a leave
// message in place of the failure notice. So each link carries one of the two, and the receiver
// takes it even if it has left the group itself.
//
// An unread message holds its channel's credit. So a group that has failed closes the tag space of
// its collectives, and a rank that leaves also closes the tag space of the user's messages.

#include <array>
#include <chrono>
#include <limits>
#include <memory>
#include <optional>
#include <string>

#include <usbrdma/channel/channel.hpp>
#include <usbrdma/core/detail/record.hpp>
#include <usbrdma/core/result.hpp>
#include <usbrdma/group/detail/waiting.hpp>
#include <usbrdma/group/detail/weak_channel.hpp>
#include <usbrdma/group/topology.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

using channel_table = per_rank<std::optional<channel>>;

/// The channels of a joined group, owned jointly with the groups split from it. Null for no link.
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
    if (working()) {
      notice_.code = static_cast<std::int32_t>(errc::closed);
      notice_.failed_rank = rank_;
      notice_.is_leave_message = 1;
      notify_neighbours();
    }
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
  channel_table& peers() noexcept { return peers_; }
  const shared_channels& channels() const noexcept { return channels_; }
  weak_channel weak_peer(int rank) const { return {channels_[rank], space_}; }
  std::string title(int rank) const { return topology_access::title(map_, rank); }

  bool left() const noexcept { return left_; }
  bool working() const noexcept { return !failure_ && !left_; }

  void require_working() const {
    if (failure_) throw error(*failure_);
    if (left_) throw error(errc::closed, "this rank has closed the group");
  }

  /// A failure of the group now cancels `collective`, until `end_collective`.
  void begin_collective(cancel_source& collective) {
    running_ = &collective;
    ++begun_;
    fail_if_peer_left();
  }

  void end_collective() noexcept { running_ = nullptr; }

  std::uint64_t completed() const noexcept { return completed_; }
  void count_completed() noexcept { ++completed_; }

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

  /// Fails the group because of `cause`, which a collective threw.
  void fail_from_exception(const std::exception& cause) {
    if (!working()) return;
    log(log_level::info, "rank ", rank_, " gives up its group: ", cause.what());
    // Each rank sees a lost peer through a different error, so the shared message omits `cause`.
    if (error_peer_ == no_rank) {
      fail(errc::peer_lost, rank_, concat(title(rank_), " failed: ", cause.what()));
    } else if (peer_error_ == errc::closed) {
      fail_as_left(error_peer_);
    } else if (peer_error_ == errc::peer_lost) {
      fail(errc::peer_lost, error_peer_,
           concat(title(error_peer_), " was lost: it died, was stopped or cannot be reached"));
    } else {
      fail(errc::peer_lost, error_peer_,
           concat(title(rank_), " cannot work with ", title(error_peer_), ": ", cause.what()));
    }
  }

  /// Fails the group on every rank, unless it has failed already.
  void fail(errc code, int failed_rank, std::string_view text) {
    if (!working()) return;
    notice_.code = static_cast<std::int32_t>(code);
    notice_.failed_rank = failed_rank;
    notice_.length = text.copy(notice_.text.data(), notice_.text.size());
    failure_.emplace(code, printable(text.substr(0, notice_.length)));
    if (running_ != nullptr) running_->cancel();
    notify_neighbours();
    close_on_all_channels(space_ + 1);
    changed_.notify_all();
  }

  /// Waits, for at most `timeout`, until the neighbours have received the failure notice.
  task<> wait_for_notices(duration timeout) {
    return wait_until(changed_, [this] { return notices_pending_ == 0; }, clock::now() + timeout);
  }

 private:
  static constexpr std::uint64_t no_limit = std::numeric_limits<std::uint64_t>::max();

  struct notice {
    std::int32_t code = 0;
    std::int32_t failed_rank = no_rank;
    std::uint64_t is_leave_message = 0;  // Not zero if the sender has left a working group.
    // These two count the sender's collectives. Only older releases read `begun`.
    std::uint64_t begun = 0;
    std::uint64_t completed = 0;
    std::uint64_t length = 0;
    std::array<char, 1000> text{};

    errc reason() const { return static_cast<errc>(error_from_peer(code, {}).code().value()); }

    std::string_view description() const {
      return {text.data(), std::min<std::size_t>(length, text.size())};
    }
  };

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

  void fail_as_left(int rank) {
    fail(errc::closed, rank, concat(title(rank), " has left the group"));
  }

  void fail_if_peer_left() {
    if (running_ != nullptr && completed_ >= collective_limit_) fail_as_left(first_to_leave_);
  }

  void on_notice(const notice& received, int from) {
    if (received.completed < last_split_.created_after) fail_last_split(received, from);
    if (received.is_leave_message == 0) {
      return fail(received.reason(), received.failed_rank, received.description());
    }
    if (received.completed >= collective_limit_) return;
    collective_limit_ = received.completed;
    first_to_leave_ = from;
    fail_if_peer_left();
  }

  void fail_last_split(const notice& received, int from) {
    const std::shared_ptr<communicator> child = last_split_.group.lock();
    for (int rank = 0; child && rank < child->size(); ++rank) {
      if (last_split_.members[rank] != from) continue;
      if (received.is_leave_message != 0) return child->fail_as_left(rank);
      return child->fail(received.reason(), rank, received.description());
    }
  }

  void close_on_all_channels(std::uint32_t space) {
    for (const std::shared_ptr<channel>& owner : channels_) {
      if (owner) close_space(*owner, space);
    }
  }

  /// Each send has been submitted when this returns, so the space may then be closed.
  void notify_neighbours() {
    notice_.begun = begun_;
    notice_.completed = completed_;
    for (int other = 0; other < size(); ++other) {
      if (links_[other]) {
        loop_->spawn_background(send_notice(shared_from_this(), other), background_);
      }
    }
  }

  static task<> receive_notice(std::shared_ptr<communicator> self, int from) {
    notice received;
    const bytes buffer = std::as_writable_bytes(std::span(&received, 1));
    const auto length = co_await attempt(self->link(from).recv(buffer, tag_for(traffic::notice)));
    if (length) self->on_notice(received, from);
  }

  static task<> send_notice(std::shared_ptr<communicator> self, int to) {
    const int awaited = to == self->notice_.failed_rank ? 0 : 1;
    self->notices_pending_ += awaited;
    try {
      const const_bytes message = std::as_bytes(std::span(&self->notice_, 1));
      co_await self->link(to).send(message, tag_for(traffic::notice), priority::urgent);
      co_await self->link(to).flush();
    } catch (const error&) {
      // The neighbour is gone, so it does not need the notice.
    }
    self->notices_pending_ -= awaited;
    self->changed_.notify_all();
  }

  event_loop* loop_;
  int rank_;
  topology map_;
  std::uint32_t space_;
  shared_channels channels_;
  channel_table peers_;
  channel_table links_;
  std::shared_ptr<cancel_source> background_;
  cancel_source* running_ = nullptr;
  std::uint64_t begun_ = 0;
  std::uint64_t completed_ = 0;
  bool left_ = false;

  split_child last_split_;

  int first_to_leave_ = no_rank;
  std::uint64_t collective_limit_ = no_limit;  // How many `first_to_leave_` completed.

  int error_peer_ = no_rank;
  std::error_code peer_error_;
  std::optional<error> failure_;
  notice notice_;
  int notices_pending_ = 0;
  signal changed_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
