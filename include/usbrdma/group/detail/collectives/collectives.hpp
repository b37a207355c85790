#pragma once

// Runs the collectives of one group: one at a time, each within its deadline. A collective that
// fails on one rank fails the group on all.

#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>

#include <usbrdma/core/detail/shield.hpp>
#include <usbrdma/group/detail/collectives/pipeline.hpp>
#include <usbrdma/group/detail/collectives/shm_all_reduce.hpp>
#include <usbrdma/group/detail/collectives/signature_exchange.hpp>
#include <usbrdma/io/context.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class collectives : immovable {
 public:
  collectives(context& owner, std::shared_ptr<communicator> group, duration timeout)
      : group_(std::move(group)),
        timeout_(timeout),
        routes_(group_->map(), group_->rank()),
        memory_(owner.allocate<std::byte>(exchange_memory() + pipeline::memory_for(routes_))),
        signatures_(*group_, routes_, memory_.slice(0, exchange_memory())),
        pipeline_(*group_, routes_, std::span(memory_).subspan(exchange_memory())),
        shm_(*group_) {}

  communicator& group() const noexcept { return *group_; }
  duration timeout() const noexcept { return timeout_; }

  /// It holds `self`, since an exception may unwind through the group while it runs.
  static task<> perform(std::shared_ptr<collectives> self, call request) {
    const environment* env = co_await this_environment{};
    communicator& group = *self->group_;
    if (group.left()) group.require_working();

    // A call with wrong arguments still sends its signature, or the other ranks would wait for it.
    const char* argument_error = request.argument_error(group.rank(), group.size());
    request.what.refused = argument_error != nullptr ? 1 : 0;

    progress reached;
    std::exception_ptr failure;
    try {
      co_await self->take_turn(request, reached);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    if (failure) {
      co_await shield(self->give_up(request.what, reached, failure, env->stop->cancelled()));
    }
    if (argument_error != nullptr) {
      throw error(errc::invalid_argument, concat(name_of(request.what.kind), ": ", argument_error,
                                                 " (", request.arguments(group.size()), ")"));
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
      owner.group_->begin_collective(*env.stop);
    }

    ~turn() {
      reached_->timed_out = alarm_.expired();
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
    while (sequence != group_->completed() && group_->working()) co_await next_turn_.wait();
    group_->require_working();

    if (group_->size() > 1) {
      const turn held(*this, *env, reached);
      co_await signatures_.exchange(request);
      reached.exchanged = true;
      if (!signatures_.agreed(request)) {
        reached.disagreement = signatures_.disagreement();
      } else if (signatures_.is_inline(request)) {
        signatures_.compute_result(request);
      } else if (request.what.refused == 0) {
        co_await move_data(request);
      }
    } else if (request.what.refused == 0) {
      copy_whole(request.out, request.in);
    }
    group_->count_completed();
    next_turn_.notify_all();
  }

  task<> move_data(const call& request) {
    return shm_.takes(request) ? shm_.all_reduce(request) : pipeline_.run(request);
  }

  /// Fails the group, and throws what the caller is to see.
  task<> give_up(signature what, const progress& reached, std::exception_ptr failure,
                 bool stopped) {
    using namespace std::chrono_literals;
    const std::string_view name = name_of(what.kind);
    // Yield first: a neighbour's failure notice may have arrived with the end of its channel.
    co_await sleep({});
    if (reached.timed_out) {
      fail_as_timed_out(name, reached.exchanged);
    } else if (stopped) {
      const int self = group_->rank();
      group_->fail(errc::peer_lost, self, concat(group_->title(self), " cancelled its ", name));
    } else {
      try {
        std::rethrow_exception(failure);
      } catch (const std::exception& cause) {
        group_->fail_from_exception(cause);
      }
    }
    next_turn_.notify_all();
    co_await group_->wait_for_notices(stopped ? 20ms : 1s);
    if (stopped || group_->left()) throw cancellation(name);
    group_->require_working();
  }

  void fail_as_timed_out(std::string_view name, bool exchanged) {
    const std::vector<int> missing = exchanged ? std::vector<int>() : signatures_.missing_ranks();
    if (missing.empty()) {
      return group_->fail(errc::timed_out, no_rank,
                          concat(name, " did not end within ", timeout_,
                                 ", although every rank called it. Raise "
                                 "USBRDMA_COLLECTIVE_TIMEOUT_MS if it needs longer"));
    }
    const std::string who = missing.size() == 1 ? group_->title(missing[0]) : list_ranks(missing);
    group_->fail(errc::timed_out, missing[0],
                 concat(who, " did not call ", name, " within ", timeout_));
  }

  std::shared_ptr<communicator> group_;
  duration timeout_;
  routes routes_;
  region<std::byte> memory_;
  signature_exchange signatures_;
  pipeline pipeline_;
  shm_all_reduce shm_;

  std::uint64_t started_ = 0;
  signal next_turn_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
