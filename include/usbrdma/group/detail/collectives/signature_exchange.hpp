#pragma once

// The first step of every collective: each rank sends the signature of its call to every other.
//
// So all ranks see the same disagreement before any data moves, and know who has not called. A
// small input is sent inline with the signature, and then there is no second step. Ranks that have
// a workspace in shared memory send nothing: each writes its message where the others read it.
//
// A message also lists its sender's links that are down. So all ranks learn of a change in the same
// collective, and take other routes from the same point on.

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include <usbrdma/core/detail/nursery.hpp>
#include <usbrdma/group/detail/collectives/call.hpp>
#include <usbrdma/group/detail/collectives/plan.hpp>
#include <usbrdma/group/detail/collectives/shm_workspace.hpp>
#include <usbrdma/group/detail/communicator.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class signature_exchange {
 public:
  /// The largest inline all-reduce in shared memory. Beyond it, `shm_all_reduce` saves more by
  /// sharing out the work than its second barrier costs.
  static constexpr std::size_t shm_all_reduce_limit = std::size_t{16} << 10;

  /// The largest input that is sent inline. Beyond it, sending everything to everyone costs more
  /// than the further steps of a pipeline.
  static std::size_t capacity_for(int ranks) noexcept {
    constexpr std::size_t budget = std::size_t{128} << 10;
    return budget / static_cast<std::size_t>(std::max(ranks - 1, 1)) / header_size * header_size;
  }

  static std::size_t memory_for(int ranks) noexcept {
    return static_cast<std::size_t>(ranks) * (header_size + capacity_for(ranks));
  }

  signature_exchange(communicator& group, const plan& ways, bytes memory, shm_workspace& shared)
      : group_(&group), plan_(&ways), shared_(&shared), memory_(memory), lengths_(group.size()) {}

  /// Whether all the data of `request` is sent inline with the signatures.
  bool is_inline(const call& request) const noexcept {
    const bool has_cells = shared_->is_open() && request.what.kind == collective::all_reduce;
    const std::size_t capacity = capacity_for(group_->size());
    const std::size_t limit = has_cells ? std::min(capacity, shm_all_reduce_limit) : capacity;
    return request.what.refused == 0 && request.in.size() <= limit;
  }

  /// Ends when this rank has every rank's message, and has forwarded those that go through it.
  task<> exchange(const call& request) {
    return shared_->is_open() ? exchange_in_shm(request) : exchange_over_channels(request);
  }

  /// The ranks whose message is missing, except those whose route here passes another such rank.
  std::vector<int> missing_ranks() const {
    std::vector<int> missing;
    for (int origin = 0; origin < group_->size(); ++origin) {
      const std::vector<int> way = plan_->map().tree(origin);
      int nearest = no_rank;
      for (int step = group_->rank(); step != no_rank && nearest == no_rank;) {
        if (!has_message(step)) nearest = step;
        step = way[static_cast<std::size_t>(step)];
      }
      if (nearest == origin) missing.push_back(origin);
    }
    return missing;
  }

  bool agreed(const call& request) const noexcept {
    for (int rank = 0; rank < group_->size(); ++rank) {
      if (signature_of(rank) != request.what) return false;
      if (lengths_[rank] != message_length(request, rank)) return false;
    }
    return true;
  }

  /// The ranks to which `rank` has said that its links are down.
  rank_set links_down_at(int rank) const noexcept {
    rank_set found;
    std::memcpy(&found, slot(rank).subspan(sizeof(signature)).data(), sizeof found);
    return found;
  }

  /// An error that lists which ranks called what. It is the same on every rank.
  error disagreement() const {
    std::string text = "the ranks disagree: ";
    per_rank<char> named(group_->size());
    for (int first = 0; first < group_->size(); ++first) {
      if (named[first] != 0) continue;
      std::vector<int> same_call;
      for (int rank = first; rank < group_->size(); ++rank) {
        if (signature_of(rank) != signature_of(first)) continue;
        same_call.push_back(rank);
        named[rank] = 1;
      }
      text += concat(first == 0 ? "" : "; ", list_ranks(same_call), " called ",
                     describe(signature_of(first)));
    }
    return {errc::collective_mismatch, text};
  }

  /// Computes the result of a call whose data was sent inline.
  void compute_result(const call& request) const noexcept {
    const int self = group_->rank();
    const int ranks = group_->size();
    switch (request.pattern) {
      case collective::barrier: return;
      case collective::reduce_to_root:
        if (self == request.what.root) reduce_block(request, 0, 1);
        return;
      case collective::broadcast:
        if (self != request.what.root) copy_whole(request.out, payload(request.what.root));
        return;
      case collective::all_reduce: return reduce_block(request, 0, 1);
      case collective::reduce_scatter: return reduce_block(request, self, ranks);
      case collective::all_gather:
        for (int rank = 0; rank < ranks; ++rank) {
          copy_whole(block_of(request.out, rank, ranks), payload(rank));
        }
        return;
      case collective::all_to_all:
        for (int rank = 0; rank < ranks; ++rank) {
          copy_whole(block_of(request.out, rank, ranks), block_of(payload(rank), self, ranks));
        }
        return;
      case collective::declined:
      case collective::split:
      case collective::gather:
      case collective::scatter: panic("a collective that is never inline has been sent inline");
    }
  }

 private:
  static constexpr std::size_t header_size = 64;  // Keeps the payload on a cache line.
  static_assert(sizeof(signature) + sizeof(rank_set) <= header_size);

  std::size_t message_length(const call& request, int rank) const noexcept {
    const bool gives = request.what.kind != collective::broadcast || request.what.root == rank;
    return header_size + (gives && is_inline(request) ? request.in.size() : 0);
  }

  bytes slot(int rank) const noexcept { return block_of(memory_, rank, group_->size()); }
  bytes message(int rank) const noexcept { return slot(rank).first(lengths_[rank]); }
  bytes payload(int rank) const noexcept { return message(rank).subspan(header_size); }

  signature signature_of(int rank) const noexcept {
    signature found;
    std::memcpy(&found, slot(rank).data(), sizeof found);
    return found;
  }

  static tag tag_of(int origin) noexcept {
    return tag_for(traffic::signature_exchange, static_cast<std::size_t>(origin));
  }

  bool has_message(int rank) const noexcept {
    return shared_->is_open() ? shared_->barrier().has_arrived(rank) : lengths_[rank] != 0;
  }

  void write_own_message(const call& request) noexcept {
    const int self = group_->rank();
    std::memcpy(slot(self).data(), &request.what, sizeof request.what);
    rank_set down;
    for (int rank = 0; rank < group_->size(); ++rank) {
      if (group_->is_link_down(rank)) down.insert(rank);
    }
    std::memcpy(slot(self).subspan(sizeof(signature)).data(), &down, sizeof down);
    if (lengths_[self] > header_size) copy_whole(payload(self), request.in);
  }

  task<> exchange_in_shm(const call& request) {
    memory_ = shared_->next_slots();
    for (int rank = 0; rank < group_->size(); ++rank)
      lengths_[rank] = message_length(request, rank);
    write_own_message(request);
    return shared_->barrier().arrive_and_wait();
  }

  task<> exchange_over_channels(const call& request) {
    const environment* env = co_await this_environment{};
    const int self = group_->rank();
    std::fill(lengths_.begin(), lengths_.end(), 0);
    lengths_[self] = message_length(request, self);
    write_own_message(request);

    nursery steps(*env);
    forward(self, steps);
    for (int origin = 0; origin < group_->size(); ++origin) {
      if (origin != self) steps.start(receive(origin, steps), nullptr);
    }
    co_await steps.join();
    steps.rethrow_cancellation();
  }

  task<> receive(int origin, nursery& steps) {
    const int from = plan_->trees().first_tree_of(origin).toward[origin];
    const std::size_t length =
        co_await group_->recv(from, slot(origin), tag_of(origin), header_size);
    lengths_[origin] = length;
    forward(origin, steps);
  }

  void forward(int origin, nursery& steps) {
    const tree_view& tree = plan_->trees().first_tree_of(origin);
    for (const int to : tree.neighbours) {
      if (to == tree.toward[origin]) continue;
      steps.start(group_->send(to, message(origin), tag_of(origin)), nullptr);
    }
  }

  // Every rank combines in the order of ranks, and so gets the same bits.
  void reduce_block(const call& request, int index, int blocks) const noexcept {
    const_bytes so_far = block_of(payload(0), index, blocks);
    for (int rank = 1; rank < group_->size(); ++rank) {
      request.combine(request.out, so_far, block_of(payload(rank), index, blocks));
      so_far = request.out;
    }
    request.complete(request.out, group_->size());
  }

  communicator* group_;
  const plan* plan_;
  shm_workspace* shared_;
  bytes memory_;
  per_rank<std::size_t> lengths_;  // Zero while a rank's message has yet to come over a channel.
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
