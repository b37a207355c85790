#pragma once

// How much memory a verbs lane pins for its pipe.

#include <array>
#include <atomic>
#include <memory>

#include <usbrdma/lanes/verbs_pipe.hpp>
#include <usbrdma/verbs/connection.hpp>

namespace usbrdma::detail {

/// One lane's registered buffers. The registration ends with the connection, on another thread, but
/// the pages stay: a lane can be fenced while its engine is still reading a message in them.
class pipe_pool : immovable {
 public:
  /// Takes the largest size that leaves most of the memlock limit for regions and later lanes, and
  /// a smaller one if the kernel refuses that. Throws `errc::limit_exceeded` if none can be had.
  explicit pipe_pool(verbs_connection& connection) {
    const std::size_t limit = memlock_limit();
    const std::size_t share = (limit - std::min(limit, in_process().load())) / 6;
    for (const size& choice : sizes) {
      const bool last = &choice == &sizes.back();
      if (choice.total() > share && !last) continue;
      try {
        const pinned_buffer& buffer = connection.add_buffer(choice.total());
        pages_ = buffer.keep_mapped();
        memory_ = buffer.memory();
        key_ = buffer.local_key();
        size_ = choice;
        in_process() += choice.total();
        return;
      } catch (const error& refusal) {
        if (refusal.code() != errc::limit_exceeded) throw;
      }
    }
    throw error(errc::limit_exceeded,
                concat(connection.name(), ": a lane needs ", size_text(sizes.back().total()),
                       " more of locked memory, and the memlock limit of ", size_text(limit),
                       " has no room. Raise it with `ulimit -l unlimited`."));
  }

  ~pipe_pool() { in_process() -= size_.total(); }

  pipe_shape shape() const noexcept { return size_.slots; }
  bytes slots() const noexcept { return memory_.first(size_.slots.size()); }
  bytes ring() const noexcept { return memory_.last(size_.ring); }
  std::uint32_t key() const noexcept { return key_; }

 private:
  struct size {
    pipe_shape slots;
    std::size_t ring = 0;

    constexpr std::size_t total() const noexcept { return slots.size() + ring; }
  };

  static constexpr std::array<size, 5> sizes{{{{32, 16384}, 512 << 10},
                                              {{16, 16384}, 256 << 10},
                                              {{32, 4096}, 128 << 10},
                                              {{16, 4096}, 64 << 10},
                                              {{8, 4096}, 16 << 10}}};

  static std::atomic<std::size_t>& in_process() noexcept {
    static std::atomic<std::size_t> total = 0;
    return total;
  }

  std::shared_ptr<const mapping> pages_;
  bytes memory_;
  std::uint32_t key_ = 0;
  size size_;
};

}  // namespace usbrdma::detail
