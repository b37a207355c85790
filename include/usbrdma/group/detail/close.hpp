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

  /// Closes the channel of a joined group, and flushes that of a split one. It yields the failure
  /// to report and does not throw it, so that the other links still deliver.
  task<std::optional<error>> finish(bool joined) {
    const environment* env = co_await this_environment{};
    const time_point began = clock::now();
    task<> ending = joined ? close() : flush();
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

/// The body of `group::close`.
inline task<> close_group(communicator& group, bool joined, duration timeout) {
  std::vector<closing_link> links;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (group.channels()[rank]) links.emplace_back(group, rank, timeout);
  }
  if (!joined) group.send_leave_message();
  group.leave();
  std::vector<task<std::optional<error>>> endings;
  for (closing_link& link : links) endings.push_back(link.finish(joined));
  const std::vector<std::optional<error>> losses = co_await when_all(std::move(endings));
  for (const std::optional<error>& loss : losses) {
    if (loss) throw error(*loss);
  }
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
