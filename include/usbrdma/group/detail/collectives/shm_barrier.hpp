#pragma once

// A barrier among the ranks of one machine, on words in memory that they all map.
//
// Each rank counts its arrivals in its own word, and polls the words of the others. Before its loop
// sleeps, it sets its bit in the word of each rank that is missing. A rank that arrives clears
// those bits, and sends an empty message for each. A receive for such messages is always posted, so
// the channels wake a rank and report a lost one, as they do in any collective.

#include <exception>
#include <memory>

#include <usbrdma/group/detail/communicator.hpp>
#include <usbrdma/lanes/shm/layout.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class shm_barrier final : public std::enable_shared_from_this<shm_barrier>, source {
 public:
  static constexpr int most_ranks = 8;

  /// The shared state, which starts as zeros.
  struct words {
    struct alignas(128) padded {
      std::uint64_t value;  ///< The count of arrivals, above a bit for each rank that sleeps.
    };

    std::array<padded, most_ranks> of_rank;
  };

  /// `shared` must stay mapped until `stop`.
  shm_barrier(communicator& group, words& shared)
      : group_(group.shared_from_this()),
        words_(&shared),
        self_(group.rank()),
        size_(group.size()),
        lost_(size_),
        listeners_(group.loop().make_background_stop()) {}

  void start() {
    for (int rank = 0; rank < size_; ++rank) {
      if (rank != self_)
        group_->loop().spawn_background(receive_wake_ups(shared_from_this(), rank), listeners_);
    }
  }

  void stop() noexcept { listeners_->cancel(); }

  /// Ends when every rank has arrived. What each wrote before that is then visible.
  task<> arrive_and_wait() {
    const environment* env = co_await this_environment{};
    if (env->stop->cancelled()) throw cancellation("collective");
    const std::uint64_t sleepers = word_of(self_).exchange(++arrivals_ << most_ranks);
    for (int rank = 0; rank < size_; ++rank) {
      if (rank != self_ && (sleepers & bit_of(rank)) != 0) co_await group_->send(rank, {}, label());
    }

    // The last rank waits for a pass too. Otherwise one that is always last would never run its
    // loop.
    const polling polled(*this);
    do {
      co_await changed_.wait("collective");
    } while (!has_outcome());
    for (int rank = 0; rank < size_; ++rank) {
      if (lost_[rank] && awaits(rank)) std::rethrow_exception(lost_[rank]);
    }
  }

  /// Whether `rank` has reached this rank's latest barrier.
  bool has_arrived(int rank) const noexcept { return shows_arrival(word_of(rank).load()); }

 private:
  class polling : immovable {
   public:
    explicit polling(shm_barrier& barrier) noexcept : barrier_(&barrier) {
      barrier.group_->loop().activate(barrier);
    }

    ~polling() { barrier_->group_->loop().deactivate(*barrier_); }

   private:
    shm_barrier* barrier_;
  };

  static tag label() noexcept { return tag_for(traffic::shm_all_reduce, 1); }
  static std::uint64_t bit_of(int rank) noexcept { return std::uint64_t{1} << rank; }

  shm_word word_of(int rank) const noexcept {
    return shm_word(words_->of_rank[static_cast<std::size_t>(rank)].value);
  }

  bool shows_arrival(std::uint64_t word) const noexcept { return word >> most_ranks >= arrivals_; }

  // A wake-up that was asked for is awaited, so that its sender never finds this rank gone.
  bool awaits(int rank) const noexcept {
    return rank != self_ && ((asked_ & bit_of(rank)) != 0 || !has_arrived(rank));
  }

  /// Whether no rank is awaited, or one that has been lost is.
  bool has_outcome() const noexcept {
    bool is_complete = true;
    for (int rank = 0; rank < size_; ++rank) {
      if (!awaits(rank)) continue;
      if (lost_[rank]) return true;
      is_complete = false;
    }
    return is_complete;
  }

  bool poll() noexcept override {
    if (!has_outcome()) {
      // A wake-up costs a system call, so none is asked for while the loop has other work.
      group_->loop().activate(*this);
      return false;
    }
    group_->loop().deactivate(*this);
    changed_.notify_all();
    return true;
  }

  bool arm() noexcept override {
    for (int rank = 0; rank < size_; ++rank) {
      if (rank == self_ || (asked_ & bit_of(rank)) != 0) continue;
      std::uint64_t seen = word_of(rank).load();
      if (shows_arrival(seen)) continue;
      if (!word_of(rank).compare_exchange_strong(seen, seen | bit_of(self_))) return false;
      asked_ |= bit_of(rank);
    }
    return !has_outcome();
  }

  static task<> receive_wake_ups(std::shared_ptr<shm_barrier> self, int from) {
    try {
      for (;;) {
        co_await self->group_->recv(from, {}, label());
        self->asked_ &= ~bit_of(from);
        self->changed_.notify_all();
      }
    } catch (const error&) {
      // The end of the channel is a fault only if a barrier awaits that rank.
      self->lost_[from] = std::current_exception();
    }
    self->changed_.notify_all();
  }

  std::shared_ptr<communicator> group_;
  words* words_;
  int self_;
  int size_;
  std::uint64_t arrivals_ = 0;
  std::uint64_t asked_ = 0;  // A bit for each rank that owes this one a wake-up.
  per_rank<std::exception_ptr> lost_;
  signal changed_;
  std::shared_ptr<cancel_source> listeners_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
