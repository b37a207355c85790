#pragma once

// Large all-reduces among a few ranks of one machine, in memory that they all map.
//
// Each rank owns a slice of the data. The other ranks copy their parts of that slice into shared
// cells. The owner reduces the cells in place, and overwrites them with the result. That moves each
// byte between caches half as often as messages would.

#include <algorithm>
#include <bit>

#include <usbrdma/group/detail/collectives/call.hpp>
#include <usbrdma/group/detail/collectives/shm_workspace.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class shm_all_reduce {
 public:
  static std::size_t cell_size_for(int ranks) noexcept {
    constexpr std::size_t budget = std::size_t{4} << 20;
    constexpr std::size_t largest = std::size_t{256} << 10;
    return std::min(std::bit_floor(budget / static_cast<std::size_t>(ranks * ranks)), largest);
  }

  /// There is a cell for each ordered pair of ranks.
  static std::size_t memory_for(int ranks) noexcept {
    return cell_size_for(ranks) * static_cast<std::size_t>(ranks * ranks);
  }

  shm_all_reduce(const communicator& group, const shm_workspace& shared)
      : group_(&group), shared_(&shared), cell_size_(cell_size_for(group.size())) {}

  /// Hands the start of the data to its owners. It may precede the signature exchange, since a
  /// cell is idle between calls and only this rank would fill it.
  void stage(const call& request) const noexcept { stage(round_at(request, 0)); }

  /// Does the rest, once every rank is known to have called `stage`.
  task<> complete(const call& request) {
    const int self = group_->rank();
    for (std::size_t at = 0; at < request.out.size(); at += round_size()) {
      const bytes round = round_at(request, at);
      if (at != 0) {
        stage(round);
        co_await shared_->barrier().arrive_and_wait();
      }
      reduce_own_slice(request, round);
      co_await shared_->barrier().arrive_and_wait();
      for_others([&](int owner) { copy_whole(slice(round, owner), cell(round, owner, self)); });
    }
  }

 private:
  std::size_t ranks() const noexcept { return static_cast<std::size_t>(group_->size()); }
  std::size_t round_size() const noexcept { return cell_size_ * ranks(); }

  bytes round_at(const call& request, std::size_t at) const noexcept {
    return request.out.subspan(at, std::min(round_size(), request.out.size() - at));
  }

  template <std::invocable<int> Step>
  void for_others(Step step) const {
    for (int rank = 0; rank < group_->size(); ++rank) {
      if (rank != group_->rank()) step(rank);
    }
  }

  bytes slice(bytes round, int owner) const noexcept {
    return share_of(round, static_cast<std::size_t>(owner), ranks());
  }

  bytes cell(bytes round, int owner, int sender) const noexcept {
    const bytes row = block_of(shared_->cells(), owner, group_->size());
    return block_of(row, sender, group_->size()).first(slice(round, owner).size());
  }

  void stage(bytes round) const noexcept {
    const int self = group_->rank();
    for_others([&](int owner) { copy_whole(cell(round, owner, self), slice(round, owner)); });
  }

  // Works in small blocks, so that the result is written back while the cells are still in L1.
  void reduce_own_slice(const call& request, bytes round) const noexcept {
    constexpr std::size_t block_size = std::size_t{8} << 10;
    const int self = group_->rank();
    const bytes own = slice(round, self);
    for (std::size_t at = 0; at < own.size(); at += block_size) {
      const bytes sum = own.subspan(at, std::min(block_size, own.size() - at));
      const auto part = [&](int sender) {
        return cell(round, self, sender).subspan(at, sum.size());
      };
      for_others([&](int sender) { request.combine(sum, sum, part(sender)); });
      request.complete(sum, group_->size());
      for_others([&](int sender) { copy_whole(part(sender), sum); });
    }
  }

  const communicator* group_;
  const shm_workspace* shared_;
  std::size_t cell_size_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
