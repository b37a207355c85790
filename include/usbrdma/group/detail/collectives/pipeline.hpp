#pragma once

// Large collectives: the data is shared out among the trees, and flows along them in chunks.
//
// Each tree has a few workers, which take its chunks in turn and have a tag each. A worker is a
// plain loop. Running several keeps every link busy while some of them combine or wait.

#include <algorithm>
#include <bit>
#include <cstddef>

#include <usbrdma/core/detail/nursery.hpp>
#include <usbrdma/group/detail/collectives/block_table.hpp>
#include <usbrdma/group/detail/collectives/call.hpp>
#include <usbrdma/group/detail/collectives/routes.hpp>
#include <usbrdma/group/detail/communicator.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class pipeline {
 public:
  static constexpr std::size_t window = 4;  ///< Workers for each tree.
  static constexpr std::size_t largest_chunk = std::size_t{512} << 10;
  /// For data that is only passed on, where each hop adds the time of a chunk.
  static constexpr std::size_t spread_chunk = std::size_t{256} << 10;

  static std::size_t memory_for(const routes& ways) noexcept {
    const auto need = [](std::size_t inflows) { return inflows * window * chunk_for(inflows); };
    return std::max(need(ways.most_children()), need(ways.most_relayed()));
  }

  pipeline(communicator& group, const routes& ways, bytes memory)
      : group_(&group), routes_(&ways), memory_(memory) {}

  std::size_t memory_size() const noexcept { return memory_.size(); }

  /// All ranks must have agreed on `request`, and on `sizes` if its blocks are uneven.
  task<> run(const call& request, const block_table* sizes = nullptr) {
    const environment* env = co_await this_environment{};
    const int self = group_->rank();
    const int ranks = group_->size();
    nursery workers(*env);
    free_ = memory_;
    for (std::size_t index = 0; index < routes_->trees().size(); ++index) {
      start_tree(request, sizes, index, workers);
    }
    if (!reduces(request.pattern) && request.pattern != collective::broadcast)
      copy_whole(request.block_from(self, ranks), request.block_to(self, ranks));
    co_await workers.join();
    workers.rethrow_cancellation();
  }

 private:
  static constexpr std::size_t smallest_chunk = std::size_t{4} << 10;
  static constexpr std::size_t budget = std::size_t{4} << 20;

  /// The data that moves along one tree. `number` selects its tags, and `cells` is how many chunks
  /// of scratch memory each of its workers needs. `in` and `out` have `length` bytes where this
  /// rank uses them.
  struct flow {
    const tree_view* tree;
    const_bytes in;
    bytes out;
    std::size_t number;
    std::size_t cells;
    std::size_t chunk;
    std::size_t length = in.size();
  };

  /// The chunks of `in` and `out` that start at `first`, and then at every `window`th chunk.
  struct worker : flow {
    template <class Byte>
    std::span<Byte> chunk_of(std::span<Byte> memory, std::size_t offset) const noexcept {
      return memory.subspan(offset, std::min(chunk, length - offset));
    }

    std::size_t first;
    bytes scratch;
    tag label;
  };

  /// A chunk size that is the same on all ranks, and keeps the busiest rank within `budget`.
  static std::size_t chunk_for(std::size_t inflows) noexcept {
    const std::size_t fitting = std::bit_floor(budget / window / std::max<std::size_t>(inflows, 1));
    return std::clamp(fitting, smallest_chunk, largest_chunk);
  }

  /// The part of `block` that the tree with `index` carries.
  template <class Byte>
  std::span<Byte> part_of(std::span<Byte> block, std::size_t index) const noexcept {
    return share_of(block, index % ways(), ways());
  }

  std::size_t ways() const noexcept { return routes_->ways(); }

  void start_tree(const call& request, const block_table* sizes, std::size_t index,
                  nursery& workers) {
    const int ranks = group_->size();
    const std::size_t trees = routes_->trees().size();
    const tree_view& tree = routes_->trees()[index];
    const bool owned = tree.owner == group_->rank();
    const std::size_t children = tree.neighbours.size() - (owned ? 0 : 1);
    const std::size_t chunk = chunk_for(routes_->most_children());
    const auto reducing = [&](const worker& each) { return reduce_along(each, request); };

    switch (request.pattern) {
      case collective::all_reduce: {
        const bytes share = share_of(request.out, index, trees);
        return start(workers, {&tree, share, share, index, children, chunk}, reducing);
      }
      case collective::reduce_to_root: {
        if (tree.owner != request.what.root) return;
        const bytes share = part_of(request.out, index);
        return start(workers, {&tree, share, share, index, children, chunk}, reducing);
      }
      case collective::reduce_scatter: {
        const bytes out = owned ? part_of(request.out, index) : bytes();
        const const_bytes in = part_of(request.block_to(tree.owner, ranks), index);
        return start(workers, {&tree, in, out, index, children, chunk}, reducing);
      }
      case collective::all_gather: {
        const bytes out = part_of(request.block_from(tree.owner, ranks), index);
        const const_bytes in = owned ? part_of(request.in, index) : out;
        return start(workers, {&tree, in, out, index, 0, spread_chunk},
                     [&](const worker& each) { return spread_along(each, tree.owner); });
      }
      case collective::broadcast: {
        // The root's own trees would have it send their shares to each of its neighbours.
        const int root = request.what.root;
        if (tree.owner == root) return;
        const std::size_t place = tree.owner < root ? index : index - ways();
        const bytes share = share_of(request.out, place, trees - ways());
        return start(workers, {&tree, share, share, index, 0, spread_chunk},
                     [&](const worker& each) { return spread_along(each, root); });
      }
      case collective::gather:
      case collective::scatter:
      case collective::all_to_all: return start_deliveries(request, sizes, index, workers);
      case collective::barrier:
      case collective::declined:
      case collective::split: break;
    }
    panic("a collective without data reached the pipeline");
  }

  /// Starts moving each rank's block for a tree's owner up that tree.
  void start_deliveries(const call& request, const block_table* sizes, std::size_t index,
                        nursery& workers) {
    const int ranks = group_->size();
    const tree_view& tree = routes_->trees()[index];
    const int self = group_->rank();
    const std::size_t chunk = chunk_for(routes_->most_relayed());
    for (int source = 0; source < ranks; ++source) {
      if (tree.toward[source] == tree.toward[tree.owner]) continue;  // It does not come this way.
      const std::size_t cells = source != self && tree.owner != self ? 1 : 0;
      const std::size_t number = (index * max_ranks) + static_cast<std::size_t>(source);
      const const_bytes own = request.block_to(tree.owner, ranks);
      const std::size_t size = sizes != nullptr ? sizes->size(source, tree.owner) : own.size();
      const flow block{&tree,
                       part_of(own, index),
                       part_of(request.block_from(source, ranks), index),
                       number,
                       cells,
                       chunk,
                       share_size(size, index % ways(), ways())};
      start(workers, block, [&](const worker& each) { return deliver_along(each, source); });
    }
  }

  template <class Loop>
  void start(nursery& workers, const flow& whole, Loop loop) {
    for (std::size_t turn = 0; turn < window && turn * whole.chunk < whole.length; ++turn) {
      const std::size_t room = whole.cells * whole.chunk;
      ensure(room <= free_.size(), "the scratch memory suffices for every worker");
      const tag label = tag_for(traffic::chunk, (whole.number * window) + turn);
      const worker each{whole, turn * whole.chunk, free_.first(room), label};
      free_ = free_.subspan(room);
      workers.start(loop(each), nullptr);
    }
  }

  // Only the owner computes a result, so all ranks get the same bits. Children are combined in the
  // order of their ranks, not of their arrival, so every call gives the same bits too.
  task<> reduce_along(worker self, const call& request) {
    const tree_view& tree = *self.tree;
    const int parent = tree.toward[tree.owner];
    for (std::size_t at = self.first; at < self.length; at += window * self.chunk) {
      const_bytes so_far = self.chunk_of(self.in, at);
      const std::size_t length = so_far.size();
      if (!self.scratch.empty()) {
        co_await receive_from_children(self, length);
        const bytes sum =
            parent == no_rank ? self.chunk_of(self.out, at) : self.scratch.first(length);
        for (std::size_t cell = 0; cell < self.scratch.size(); cell += self.chunk) {
          request.combine(sum, so_far, self.scratch.subspan(cell, length));
          so_far = sum;
        }
        if (parent == no_rank) request.complete(sum, group_->size());
      }
      if (request.what.kind != collective::all_reduce) {
        if (parent != no_rank) co_await group_->send(parent, so_far, self.label);
        continue;
      }
      const bytes result = self.chunk_of(self.out, at);
      if (parent != no_rank) co_await trade_for_result(parent, so_far, result, self.label);
      co_await send_to_others(self, parent, result);
    }
  }

  /// The receive is posted first, so that the parent needs no round trip. `result` may be `part`
  /// itself, since no byte of it comes before the parent has all of `part`.
  task<> trade_for_result(int parent, const_bytes part, bytes result, tag label) {
    const environment* env = co_await this_environment{};
    nursery both(*env);
    both.start(group_->recv(parent, result, label), nullptr);
    both.start(group_->send(parent, part, label), nullptr);
    co_await both.join();
    both.rethrow_cancellation();
  }

  task<> spread_along(worker self, int source) {
    const int from = self.tree->toward[source];
    for (std::size_t at = self.first; at < self.length; at += window * self.chunk) {
      if (from != no_rank) co_await group_->recv(from, self.chunk_of(self.out, at), self.label);
      co_await send_to_others(self, from, self.chunk_of(self.in, at));
    }
  }

  task<> deliver_along(worker self, int source) {
    const int from = self.tree->toward[source];
    const int to = self.tree->toward[self.tree->owner];
    for (std::size_t at = self.first; at < self.length; at += window * self.chunk) {
      if (from == no_rank) {
        co_await group_->send(to, self.chunk_of(self.in, at), self.label);
      } else if (to == no_rank) {
        co_await group_->recv(from, self.chunk_of(self.out, at), self.label);
      } else {
        const bytes cell = self.scratch.first(std::min(self.chunk, self.length - at));
        co_await group_->recv(from, cell, self.label);
        co_await group_->send(to, cell, self.label);
      }
    }
  }

  task<> receive_from_children(const worker& self, std::size_t length) {
    const environment* env = co_await this_environment{};
    nursery receives(*env);
    bytes cells = self.scratch;
    for (const int child : self.tree->neighbours) {
      if (child == self.tree->toward[self.tree->owner]) continue;
      receives.start(group_->recv(child, cells.first(length), self.label), nullptr);
      cells = cells.subspan(self.chunk);
    }
    co_await receives.join();
    receives.rethrow_cancellation();
  }

  task<> send_to_others(const worker& self, int from, const_bytes data) {
    const environment* env = co_await this_environment{};
    nursery sends(*env);
    for (const int to : self.tree->neighbours) {
      if (to != from) sends.start(group_->send(to, data, self.label), nullptr);
    }
    co_await sends.join();
    sends.rethrow_cancellation();
  }

  communicator* group_;
  const routes* routes_;
  bytes memory_;
  bytes free_;  // The scratch memory that no worker of this call has taken.
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
