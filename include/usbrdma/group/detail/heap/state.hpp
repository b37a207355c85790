#pragma once

// The untyped body of `heap`: its collective steps, and its life from opening to closing.

#include <array>
#include <chrono>
#include <exception>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <usbrdma/core/result.hpp>
#include <usbrdma/core/scope.hpp>
#include <usbrdma/core/when.hpp>
#include <usbrdma/group/detail/communicator.hpp>
#include <usbrdma/group/detail/heap/link.hpp>
#include <usbrdma/group/group.hpp>
#include <usbrdma/io/context.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class heap_state : immovable {
 public:
  /// `ranks` is a group that nothing else uses.
  heap_state(context& ctx, group ranks) : ctx_(&ctx), ranks_(std::move(ranks)) {
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      if (rank != ranks_.rank()) links_.try_emplace(rank, ranks_.peer(rank), memory_, changed_);
    }
  }

  group& ranks() noexcept { return ranks_; }
  heap_memory& memory() noexcept { return memory_; }
  signal& changed() noexcept { return changed_; }

  /// Serves the other ranks while `body` runs, and until all have finished theirs.
  task<> run(task<> body) {
    auto serve_and_run = [&](scope& servers) -> task<> {
      co_await agree(step::open, heap_version);
      for (auto& [rank, link] : links_) {
        servers.spawn(watch(link.serve()));
        servers.spawn(watch(link.collect_replies()));
      }
      co_await std::move(body);
      co_await close();
      servers.request_stop();
    };
    // A neighbour that is busy for longer than the timeout gets the notice when it next reads.
    const std::optional<error> cause = co_await communicator_of(ranks_).guard(
        with_scope(serve_and_run), &failure_to_report, std::chrono::seconds(1));
    if (cause) throw in_collective_ ? *cause : error(errc::peer_lost, cause->what());
    // Every rank has reached the last barrier, so the loss of one can no longer change a result.
    const result<> closed = co_await attempt(ranks_.close());
    if (closed.code() == errc::cancelled) closed.value();
    if (!closed) log(log_level::info, "after the symmetric heap: ", closed.error().what());
  }

  task<heap_array> allocate(std::size_t count, std::size_t element_size, type_code type) {
    // The step count is equal on all ranks, even after a step on which they disagreed.
    heap_array array{steps_taken_ + 1, {}};
    std::optional<error> failure;
    try {
      std::size_t size = 0;
      if (__builtin_mul_overflow(count, element_size, &size)) {
        throw system_failure(ENOMEM, concat("cannot allocate ", count, " elements"));
      }
      const bytes whole =
          memory_.add(array.number, ctx_->allocate<std::byte>(std::max<std::size_t>(size, 1)));
      array.local = whole.first(size);
      for (auto& [rank, link] : links_) link.expose(array.number, whole);
    } catch (const error& cause) {
      failure = cause;
    }
    const result<> agreed = co_await attempt(agree(
        step::allocate, count, type.bits(), failure ? step_status::failed : step_status::ready));
    if (!agreed) {
      co_await discard(array.number);
      throw error(failure ? *failure : agreed.error());
    }
    for (auto& [rank, link] : links_) co_await link.exchange_remotes(array.number);
    co_return array;
  }

  task<> free(heap_place place) {
    co_await quiet();
    co_await agree(step::free, place.array);
    co_await discard(place.array);
  }

  task<> barrier() {
    co_await quiet();
    co_await agree(step::barrier);
  }

  task<> quiet() {
    std::vector<task<>> waits;
    for (auto& [rank, link] : links_) {
      if (!link.is_quiet()) waits.push_back(link.quiet());
    }
    if (!waits.empty()) co_await when_all(std::move(waits));
  }

  task<> put(int rank, const heap_request& request, const_bytes data) {
    if (rank != ranks_.rank()) return link_to(rank).put(request, data);
    return put_here(request, data);
  }

  task<> get(int rank, bytes data, heap_place from) {
    if (rank != ranks_.rank()) return link_to(rank).get(data, from);
    return get_here(data, from);
  }

  task<std::uint64_t> call(int rank, const heap_request& request) {
    if (rank != ranks_.rank()) return link_to(rank).call(request);
    return call_here(request);
  }

 private:
  enum class step : std::uint64_t { open, allocate, free, barrier, close };
  enum class step_status : std::uint64_t { ready, failed };

  struct step_info {
    step what;
    std::uint64_t number;
    std::uint64_t type;
    step_status state;

    std::string described() const {
      switch (what) {
        case step::open: return concat("opens a heap of version ", number);
        case step::allocate: return concat("allocates ", number, " of ", type_code(type).name());
        case step::free: return concat("frees the array from collective call ", number);
        case step::barrier: return "is at a barrier";
        case step::close: return "has finished with the heap";
      }
      return "takes an unknown step";
    }
  };

  /// A barrier that also checks that all ranks take the same step. Every rank throws the same
  /// error.
  task<> agree(step what, std::uint64_t number = 0, std::uint64_t type = 0,
               step_status state = step_status::ready) {
    ++steps_taken_;
    const std::array<step_info, 1> own{{{what, number, type, state}}};
    std::vector<step_info> all(static_cast<std::size_t>(ranks_.size()));
    in_collective_ = true;
    co_await ranks_.all_gather(own, all);
    in_collective_ = false;
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      const step_info& other = all[rank];
      if (other.what != all[0].what || other.number != all[0].number || other.type != all[0].type) {
        throw error(what == step::open ? errc::version_mismatch : errc::collective_mismatch,
                    concat("symmetric heap: rank 0 ", all[0].described(), ", but rank ", rank, " ",
                           other.described()));
      }
      if (other.state == step_status::ready) continue;
      throw error(errc::limit_exceeded,
                  concat("symmetric heap: rank ", rank, " cannot allocate ", number, " elements"));
    }
  }

  task<> discard(std::uint64_t array) {
    for (auto& [rank, link] : links_) co_await link.revoke(array);
    memory_.remove(array);
    changed_.notify_all();  // A wait on the array must not sleep for ever.
  }

  task<> close() {
    co_await quiet();
    co_await agree(step::close);
    for (auto& [rank, link] : links_) co_await link.revoke_all();
    // A revocation that the peer does not answer fences RDMA lanes, so no rank leaves until all
    // revocations have ended.
    closing_ = in_collective_ = true;
    co_await ranks_.barrier();
  }

  // Runs `server`, and if it fails, tells the neighbours before the failure stops the body.
  // Stopping the body may cancel a collective, and the neighbours would otherwise report this rank
  // as the cause.
  task<> watch(task<> server) {
    const result<> outcome = co_await attempt(std::move(server));
    // A peer that left the last barrier before us may have exited already, which is no failure.
    if (closing_) co_return;
    if (outcome.code() == errc::cancelled) outcome.value();
    // Yield first: a neighbour's failure notice may have arrived with the end of its channel.
    co_await ctx_->sleep(std::chrono::seconds(0));
    const error cause = failure_to_report(ranks_.rank(), std::make_exception_ptr(outcome.error()));
    communicator_of(ranks_).fail({cause, ranks_.rank()});
    outcome.value();
  }

  static error failure_to_report(int rank, std::exception_ptr failure) {
    const std::string start = concat("rank ", rank, " left the symmetric heap: ");
    try {
      std::rethrow_exception(std::move(failure));
    } catch (const std::exception& cause) {
      return {errc::peer_lost, start + cause.what()};
    } catch (...) {
      return {errc::peer_lost, start + "an exception was thrown"};
    }
  }

  heap_link& link_to(int rank) {
    const auto found = links_.find(rank);
    if (found != links_.end()) return found->second;
    static_cast<void>(ranks_.peer(rank));
    panic("a group refuses a rank that it does not have");
  }

  task<> put_here(heap_request request, const_bytes data) {
    memory_.apply(request, data);
    changed_.notify_all();
    co_return;
  }

  task<> get_here(bytes data, heap_place from) {
    if (!data.empty()) std::memmove(data.data(), memory_.resolve(from, data.size()), data.size());
    co_await ctx_->sleep(std::chrono::seconds(0));  // As in call_here.
  }

  task<std::uint64_t> call_here(heap_request request) {
    // A rank that spins on a lock of its own must still serve the rank that is releasing it.
    co_await ctx_->sleep(std::chrono::seconds(0));
    const std::uint64_t before = memory_.apply(request, {});
    changed_.notify_all();
    co_return before;
  }

  context* ctx_;
  group ranks_;
  heap_memory memory_;
  signal changed_;
  std::map<int, heap_link> links_;
  std::uint64_t steps_taken_ = 0;
  bool closing_ = false;
  bool in_collective_ = false;  // It stays set if the collective fails.
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
