#pragma once

// Runs the collectives of one group: one at a time, each within its deadline. A collective that
// fails on one rank fails the group on all.

#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>

#include <usbrdma/group/detail/collectives/arguments.hpp>
#include <usbrdma/group/detail/collectives/pipeline.hpp>
#include <usbrdma/group/detail/collectives/shm_all_reduce.hpp>
#include <usbrdma/group/detail/collectives/signature_exchange.hpp>
#include <usbrdma/io/context.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class collectives : immovable {
 public:
  collectives(context& owner, std::shared_ptr<communicator> group, duration timeout)
      : owner_(&owner),
        group_(std::move(group)),
        timeout_(timeout),
        plan_(group_->map(), group_->rank()),
        memory_(owner.allocate<std::byte>(exchange_memory() + pipeline::memory_for(plan_.trees()))),
        shared_(*group_, exchange_memory(), shm_all_reduce::memory_for(group_->size())),
        signatures_(*group_, plan_, memory_.slice(0, exchange_memory()), shared_),
        pipeline_(*group_, plan_.trees(), std::span(memory_).subspan(exchange_memory())),
        shm_(*group_, shared_),
        blocks_(group_->rank(), group_->size()) {}

  communicator& group() const noexcept { return *group_; }
  duration timeout() const noexcept { return timeout_; }

  std::vector<int> awaited_ranks() const {
    if (under_way_ == nullptr || under_way_->exchanged) return {};
    return signatures_.missing_ranks();
  }

  /// It holds `self`, since an exception may unwind through the group while it runs.
  static task<> perform(std::shared_ptr<collectives> self, call request) {
    const environment* env = co_await this_environment{};
    communicator& group = *self->group_;
    if (group.left()) group.require_working();

    // A call with wrong arguments still sends its signature, or the other ranks would wait for it.
    const argument_check arguments(request, group.rank(), group.size());
    const char* argument_error = arguments.fault();
    request.what.refused = argument_error != nullptr ? 1 : 0;

    progress reached;
    std::exception_ptr failure;
    try {
      co_await self->take_turn(request, reached);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    if (failure) {
      using namespace std::chrono_literals;
      const std::string_view name = name_of(request.what.kind);
      const bool stopped = env->stop->cancelled() && !group.stops_guarded_work();
      const group_failure cause = self->explain(name, reached, failure, stopped);
      co_await group.give_up(cause, stopped ? 20ms : 1000ms);
      if (stopped || group.left()) throw cancellation(name);
      group.require_working();
    }
    if (request.what.kind == collective::declined) co_return;
    if (argument_error != nullptr) {
      throw error(errc::invalid_argument, concat(name_of(request.what.kind), ": ", argument_error,
                                                 " (", arguments.values(), ")"));
    }
    if (reached.disagreement) throw error(*reached.disagreement);
  }

 private:
  struct progress {
    bool exchanged = false;
    bool timed_out = false;
    std::optional<error> disagreement;
  };

  /// Holds the group for one call, under its deadline.
  class turn : immovable {
   public:
    turn(collectives& owner, environment& env, progress& reached)
        : owner_(&owner), reached_(&reached), alarm_(env, owner.timeout_) {
      env.stop = &alarm_.stop();
      owner.under_way_ = &reached;
      owner.group_->begin_collective(*env.stop);
    }

    ~turn() {
      reached_->timed_out = alarm_.expired();
      owner_->under_way_ = nullptr;
      owner_->group_->end_collective();
    }

   private:
    collectives* owner_;
    progress* reached_;
    time_limit alarm_;
  };

  std::size_t exchange_memory() const noexcept {
    return signature_exchange::memory_for(group_->size());
  }

  task<> take_turn(const call& request, progress& reached) {
    environment* env = co_await this_environment{};
    const std::uint64_t sequence = started_++;
    while (sequence != group_->completed() && group_->working()) co_await group_->changed().wait();
    group_->require_working();

    if (group_->size() > 1) {
      const turn held(*this, *env, reached);
      const bool has_table = request.what.uneven != 0 && request.what.refused == 0;
      const call& first = has_table ? blocks_.announce(request) : request;
      co_await exchange(first);
      reached.exchanged = true;
      const auto links_down_at = [this](int rank) { return signatures_.links_down_at(rank); };
      if (plan_.update(links_down_at)) fit_pipeline();
      if (opens_workspace(request)) {
        co_await shared_.open();
        co_await exchange(request);
      }
      if (!signatures_.agreed(first)) {
        reached.disagreement = signatures_.disagreement();
      } else if (signatures_.is_inline(first)) {
        signatures_.compute_result(first);
      } else if (request.what.refused == 0) {
        co_await move_data(first);
      }
      if (has_table && !reached.disagreement) {
        reached.disagreement = blocks_.disagreement();
        if (!reached.disagreement) co_await pipeline_.run(request, &blocks_);
      }
    } else if (request.what.refused == 0) {
      copy_whole(request.block_from(0, 1), request.block_to(0, 1));
    }
    group_->count_completed();
  }

  [[gnu::cold]] void fit_pipeline() {
    const std::size_t needed = pipeline::memory_for(plan_.trees());
    if (needed <= pipeline_.memory_size()) return;
    larger_scratch_.emplace(owner_->allocate<std::byte>(needed));
    pipeline_ = pipeline(*group_, plan_.trees(), *larger_scratch_);
  }

  /// The first all-reduce does, so that a group which never reduces does not pay for one. The
  /// answer is the same on all ranks.
  bool opens_workspace(const call& request) const noexcept {
    return shared_.is_possible() && !shared_.is_open() &&
           request.what.kind == collective::all_reduce && signatures_.agreed(request);
  }

  bool uses_cells(const call& request) const noexcept {
    return shared_.is_open() && request.what.kind == collective::all_reduce &&
           request.what.refused == 0 && !signatures_.is_inline(request);
  }

  task<> exchange(const call& request) {
    if (uses_cells(request)) shm_.stage(request);
    return signatures_.exchange(request);
  }

  task<> move_data(const call& request) {
    return uses_cells(request) ? shm_.complete(request) : pipeline_.run(request);
  }

  /// What the group is told when the collective `name` has thrown `failure`.
  [[gnu::cold]] group_failure explain(std::string_view name, const progress& reached,
                                      const std::exception_ptr& failure, bool stopped) const {
    if (reached.timed_out) return explain_timeout(name, reached.exchanged);
    if (stopped) return group_->blame(group_->rank(), concat(" cancelled its ", name));
    try {
      std::rethrow_exception(failure);
    } catch (const std::exception& cause) {
      return group_->explain(cause);
    }
  }

  group_failure explain_timeout(std::string_view name, bool exchanged) const {
    const std::vector<int> missing = exchanged ? std::vector<int>() : signatures_.missing_ranks();
    if (missing.empty()) {
      return {{errc::timed_out, concat(name, " did not end within ", timeout_,
                                       ", although every rank called it. Raise "
                                       "USBRDMA_COLLECTIVE_TIMEOUT_MS if it needs longer")},
              no_rank};
    }
    const std::string who = missing.size() == 1 ? group_->title(missing[0]) : list_ranks(missing);
    return {{errc::timed_out, concat(who, " did not call ", name, " within ", timeout_)},
            missing[0]};
  }

  context* owner_;
  std::shared_ptr<communicator> group_;
  duration timeout_;
  plan plan_;
  region<std::byte> memory_;
  std::optional<region<std::byte>> larger_scratch_;  // If a later plan needs more than the first.
  shm_workspace shared_;
  signature_exchange signatures_;
  pipeline pipeline_;
  shm_all_reduce shm_;
  block_table blocks_;

  std::uint64_t started_ = 0;
  const progress* under_way_ = nullptr;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
