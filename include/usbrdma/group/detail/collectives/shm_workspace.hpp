#pragma once

// The memory that a few ranks of one machine all map, for their collectives. No rank can reach
// another's own buffers through it.

#include <algorithm>
#include <memory>

#include <usbrdma/group/detail/collectives/call.hpp>
#include <usbrdma/group/detail/collectives/shm_barrier.hpp>
#include <usbrdma/lanes/record_socket.hpp>
#include <usbrdma/lanes/shm/socket.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class shm_workspace : immovable {
 public:
  /// `slots_size` is the memory of one signature exchange, and `cells_size` that of a large
  /// all-reduce.
  shm_workspace(communicator& group, std::size_t slots_size, std::size_t cells_size)
      : group_(&group),
        slots_size_(slots_size),
        cells_size_(cells_size),
        possible_(suits(group.map())) {}

  ~shm_workspace() {
    if (barrier_) barrier_->stop();
  }

  /// Whether the group can have one. The answer is the same on all ranks.
  bool is_possible() const noexcept { return possible_; }
  bool is_open() const noexcept { return barrier_ != nullptr; }

  /// A step that all ranks take together. Rank 0 makes the memory, and hands it to the others.
  [[gnu::cold]] task<> open() {
    const std::size_t size = sizeof(shm_barrier::words) + (2 * slots_size_) + cells_size_;
    file_receiver where{random_value<std::uint64_t>(), random_value<shm_nonce>()};
    const bytes message = std::as_writable_bytes(std::span(&where, 1));
    descriptor file;
    if (group_->rank() == 0) {
      file = make_shared_file(size);
      for (int rank = 1; rank < group_->size(); ++rank) {
        co_await group_->recv(rank, message, label());
        send_file(file, where);
        co_await group_->send(rank, {}, label());
      }
    } else {
      const descriptor listening = shm_address(where.socket_number).listen();
      co_await group_->send(0, message, label());
      co_await group_->recv(0, {}, label());
      file = shm_greeting::accept(listening, where.nonce).file;
    }
    memory_ = map_shared_file(file, size);
    auto* words = reinterpret_cast<shm_barrier::words*>(memory_.pages().data());
    barrier_ = std::make_shared<shm_barrier>(*group_, *words);
    barrier_->start();
  }

  shm_barrier& barrier() const noexcept { return *barrier_; }

  /// The memory for the next signature exchange. Two take turns, since a rank may begin an exchange
  /// while another still reads the last. It cannot be further ahead, as each has a barrier.
  bytes next_slots() noexcept {
    const std::size_t start = sizeof(shm_barrier::words) + (exchanges_++ % 2 * slots_size_);
    return memory_.pages().subspan(start, slots_size_);
  }

  bytes cells() const noexcept { return memory_.pages().last(cells_size_); }

 private:
  /// The socket on which a rank waits for the descriptor of the shared memory.
  struct file_receiver {
    std::uint64_t socket_number;
    shm_nonce nonce;
  };

  static bool suits(const topology& map) {
    if (map.size() > shm_barrier::most_ranks) return false;
    for (int one = 0; one < map.size(); ++one) {
      for (int other = 0; other < one; ++other) {
        const std::vector<lane_info>& lanes = map.link(one, other).lanes;
        if (std::ranges::count(lanes, lane_kind::shm, &lane_info::kind) == 0) return false;
      }
    }
    return true;
  }

  static tag label() noexcept { return tag_for(traffic::shm_all_reduce); }

  static void send_file(const descriptor& file, const file_receiver& where) {
    try {
      shm_greeting::send(shm_address(where.socket_number).connect(), where.nonce, file);
    } catch (const error& failure) {
      // A rank that no longer listens has died or given up, and its channel will say which.
      const std::error_code code = failure.code();
      if (code != errc::connection_refused && code != errc::connection_reset) throw;
    }
  }

  communicator* group_;
  std::size_t slots_size_;
  std::size_t cells_size_;
  bool possible_;
  mapping memory_;
  std::shared_ptr<shm_barrier> barrier_;
  std::size_t exchanges_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
