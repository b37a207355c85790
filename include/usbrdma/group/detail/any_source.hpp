#pragma once

// Receives and probes from any rank of a group.
//
// Such a call posts a candidate receive on the channel to every rank, so it has its place among the
// receives of each. The first candidate to match cancels the others before their channels can run
// again, so just one message is taken.

#include <memory>
#include <optional>
#include <vector>

#include <usbrdma/channel/detail/explain.hpp>
#include <usbrdma/channel/detail/extent_table.hpp>
#include <usbrdma/core/detail/pool.hpp>
#include <usbrdma/group/detail/communicator.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class any_source : immovable {
 public:
  explicit any_source(std::shared_ptr<communicator> ranks)
      : ranks_(std::move(ranks)), reported_(ranks_->size()) {}

  /// `buffers` has no entries unless the call was given a list.
  static task<message_info> match(std::shared_ptr<any_source> self, request_params params,
                                  user_list buffers) {
    if (self->ranks_->size() == 1)
      throw error(errc::no_lane, concat(name_of(params), ": the group has no other rank"));
    for (;;) {
      const std::optional<message_info> found =
          co_await operation<awaiter>({self.get(), &params, &buffers});
      if (found) co_return *found;
    }
  }

 private:
  class awaiter;

  struct candidate final : request, list_node<candidate> {
    candidate() : request({}) {}

    void on_matched() noexcept override { owner->choose(*this); }
    void on_complete() noexcept override { owner->on_ended(*this); }

    awaiter* owner = nullptr;
    connection* channel = nullptr;
    int rank = 0;
  };

  /// Yields nothing if the message that it had begun to take was withdrawn.
  class awaiter final : public waiter {
   public:
    struct request {
      any_source* source;
      const request_params* params;
      const user_list* buffers;
    };

    explicit awaiter(const request& call) : call_(call) {}

    std::optional<message_info> await_resume() const {
      if (found_) return found_;
      if (failure_) throw error(*failure_);
      if (skipped() || cancelled_) throw cancellation(name_of(*call_.params));
      return {};
    }

    /// From now on `chosen` alone can take a message.
    void choose(candidate& chosen) noexcept {
      chosen_ = &chosen;
      cancel_candidates(&chosen);
    }

    void on_ended(candidate& ended) noexcept {
      const bool matched = ended.outcome == success || ended.outcome == errc::type_mismatch ||
                           ended.outcome == errc::message_too_long;
      if (matched) {
        on_match(ended);
      } else if (!cancelled_ && (chosen_ == nullptr || chosen_ == &ended)) {
        on_channel_ended(ended);
      }
      count_down();
    }

   private:
    void start() override {
      any_source& source = *call_.source;
      communicator& ranks = *source.ranks_;
      try {
        table_ = &extent_table::acquire(ranks.loop(), *call_.params, *call_.buffers);
      } catch (const error& fault) {
        throw error(fault.code(), concat(name_of(*call_.params), ": ", fault.what()));
      }
      const int first = source.next_rank_;
      pending_ = 1;
      for (int step = 0; step < ranks.size() && chosen_ == nullptr; ++step) {
        const int rank = (first + step) % ranks.size();
        if (std::optional<channel>& peer = ranks.peers()[rank]) post(rank, *peer);
      }
      count_down();
    }

    void post(int rank, channel& peer) noexcept {
      candidate& next = call_.source->candidates_.make();
      static_cast<request_params&>(next) = *call_.params;
      next.extents = table_->extents();
      next.rematches = false;
      next.owner = this;
      next.channel = internal::state(peer).get();
      next.rank = rank;
      candidates_.push_back(next);
      ++pending_;
      next.channel->protocol().submit(next);
      // It ends only in a later pump. Until then another rank's message would hide the loss.
      const bool is_lost = next.where == candidate::stage::fencing && next.outcome != errc::closed;
      if (is_lost && chosen_ == nullptr && call_.source->reported_[rank] == 0) choose(next);
    }

    void on_cancel() noexcept override {
      cancelled_ = true;
      call_.source->ranks_->loop().refresh_now();
      cancel_candidates(nullptr);
    }

    /// Each candidate has an engine of its own, so one's callback may call those of the others.
    void cancel_candidates(const candidate* spared) noexcept {
      ++pending_;
      for (candidate& each : candidates_) {
        if (&each != spared) each.channel->protocol().cancel(each);
      }
      count_down();
    }

    void on_match(candidate& matched) noexcept {
      choose(matched);
      if (matched.outcome == success)
        found_ = {tag{matched.found_tag}, matched.found_size / matched.element_size, matched.rank};
      if (matched.outcome != success) failure_ = explain_for(matched);
      // A probe keeps the turn with its rank, so that the receive which follows gets that message.
      const bool took_it = matched.what == request_params::kind::recv;
      call_.source->next_rank_ = matched.rank + (took_it ? 1 : 0);
    }

    /// A candidate has ended with no message, and not because this call cancelled it.
    void on_channel_ended(candidate& ended) noexcept {
      const bool is_loss = ended.outcome != errc::closed && ended.outcome != errc::cancelled;
      if (is_loss && std::exchange(call_.source->reported_[ended.rank], 1) == 0) {
        failure_ = explain_for(ended);
        choose(ended);
      } else if (chosen_ == nullptr && (last_gone_ == nullptr || is_loss)) {
        last_gone_ = &ended;
      }
    }

    [[gnu::cold]] std::unique_ptr<error> explain_for(const candidate& failed) const {
      const error cause = explain(failed, *failed.channel);
      return std::make_unique<error>(
          cause.code(), concat(name_of(failed), ": rank ", failed.rank, ": ", cause.what()));
    }

    void count_down() noexcept {
      if (--pending_ > 0) return;
      if (chosen_ == nullptr && !cancelled_) failure_ = explain_for(*last_gone_);
      while (candidate* each = candidates_.pop_front()) call_.source->candidates_.recycle(*each);
      table_->release();
      finish();
    }

    request call_;
    extent_table* table_ = nullptr;
    list<candidate, candidate> candidates_;
    /// The candidates that are in an engine, and one for each loop over them that is under way.
    std::size_t pending_ = 0;
    const candidate* chosen_ = nullptr;
    const candidate* last_gone_ = nullptr;  // Whose error it is if no rank is left.
    std::optional<message_info> found_;
    std::unique_ptr<error> failure_;
    bool cancelled_ = false;
  };

  static const char* name_of(const request_params& params) noexcept {
    return params.what == request_params::kind::recv ? "recv_any" : "probe_any";
  }

  std::shared_ptr<communicator> ranks_;
  pool<candidate> candidates_{16};
  per_rank<std::uint8_t> reported_;  // Whether a call has thrown that rank's loss.
  int next_rank_ = 0;                // Whose waiting message is taken first.
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
