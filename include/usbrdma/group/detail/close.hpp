#pragma once

// Closes a rank's side of a group, and reports the messages that may have been lost on the way.

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include <usbrdma/channel/detail/connection.hpp>
#include <usbrdma/core/result.hpp>
#include <usbrdma/core/when.hpp>
#include <usbrdma/group/detail/communicator.hpp>
#include <usbrdma/group/detail/relay_service.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The end of a group's use of its channel to one rank.
class closing_link {
 public:
  /// Make it before the leave message is sent, whose loss does no harm.
  closing_link(const communicator& group, int rank, duration timeout)
      : peer_(group.channels()[rank]),
        state_(internal::state(*peer_).get()),
        timeout_(std::max<duration>(timeout, state_->settings().peer_timeout)),
        sent_(state_->protocol().send_position()),
        is_given_up_(state_->has_ended() || rank == group.rank_at_fault()),
        log_level_(group.working() ? log_level::warn : log_level::info) {}

  /// Whether it has lanes of its own, over which this rank may relay for others.
  bool is_direct() const noexcept { return !state_->needs_relay(); }
  bool is_given_up() const noexcept { return is_given_up_; }
  bool has_delivered() const noexcept { return state_->protocol().is_acknowledged(sent_); }

  /// Closes the channel or, unless `closes`, only flushes it. It yields the failure to report and
  /// does not throw it, so that the other links still deliver.
  task<std::optional<error>> finish(bool closes) {
    const environment* env = co_await this_environment{};
    const time_point began = clock::now();
    task<> ending = closes ? close() : flush();
    const result<> outcome = co_await attempt(with_timeout(std::move(ending), timeout_));
    if (env->stop->cancelled()) outcome.value();
    const engine& protocol = state_->protocol();
    // A rank that has closed the channel wants no more messages.
    if (outcome || outcome.code() == errc::closed || protocol.is_acknowledged(sent_))
      co_return std::nullopt;

    const error loss(outcome.code(),
                     concat("the last messages of the group may not have been delivered: ",
                            outcome.error().what()));
    // Acknowledgements are delayed, so a rank that exits from a running loop commonly owes some.
    // But the close has asked for them, so one that stayed any longer was not running its loop.
    const bool has_exited = protocol.peer_exit_seen() < began + answer_time &&
                            protocol.peer_absence() == duration::zero();
    if (!is_given_up_ && !has_exited) co_return loss;
    log(log_level_, loss.what());
    co_return std::nullopt;
  }

 private:
  static constexpr duration answer_time = std::chrono::milliseconds(50);

  task<> close() {
    if (!is_given_up_) state_->protocol().extend_close_while_unflushed();
    return peer_->close();
  }

  task<> flush() { co_await peer_->flush(); }

  std::shared_ptr<channel> peer_;
  connection* state_;
  duration timeout_;
  std::uint64_t sent_;
  bool is_given_up_;  // Whether the rank was lost, or had failed the group, before the close.
  log_level log_level_;
};

/// Awaits `endings` together, and keeps the first of their failures in `first_loss`.
inline task<> finish_links(std::vector<task<std::optional<error>>> endings,
                           std::optional<error>& first_loss) {
  const std::vector<std::optional<error>> losses = co_await when_all(std::move(endings));
  for (const std::optional<error>& loss : losses) {
    if (!first_loss) first_loss = loss;
  }
}

/// Delivers this rank's own messages and closes its relayed channels, while it and the other ranks
/// still relay. It leaves in `links` those that remain to be closed.
inline task<> deliver_before_leaving(std::vector<closing_link>& links,
                                     std::optional<error>& first_loss) {
  std::vector<closing_link> direct;
  std::vector<task<std::optional<error>>> endings;
  for (closing_link& link : links) {
    if (link.is_direct() || link.is_given_up()) direct.push_back(link);
    if (!link.is_given_up()) endings.push_back(link.finish(!link.is_direct()));
  }
  co_await finish_links(std::move(endings), first_loss);
  links = std::move(direct);
}

/// The body of `group::close`. `relays` may be null.
inline task<> close_group(communicator& group, bool joined, relay_service* relays,
                          duration timeout) {
  std::vector<closing_link> links;
  for (int rank = 0; rank < group.size(); ++rank) {
    const std::shared_ptr<channel>& peer = group.channels()[rank];
    if (peer && (relays == nullptr || relays->is_in_use(*peer)))
      links.emplace_back(group, rank, timeout);
  }
  const bool was_working = group.working();
  const bool had_left = group.left();
  if (!joined) group.send_leave_message();
  group.leave();

  std::optional<error> loss;
  if (joined && relays != nullptr && !had_left) {
    relays->close_all_but_relaying();
    co_await deliver_before_leaving(links, loss);
    co_await relays->leave(was_working ? timeout : duration::zero());
  }
  std::vector<task<std::optional<error>>> endings;
  for (closing_link& link : links) {
    if (!loss || link.has_delivered()) endings.push_back(link.finish(joined));
  }
  co_await finish_links(std::move(endings), loss);
  if (loss) throw error(*loss);
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
