#pragma once

// The memory that a verbs lane pins for its pipe: how much, and in how many registrations.

#include <array>
#include <atomic>
#include <memory>
#include <mutex>

#include <usbrdma/lanes/verbs/pipe.hpp>
#include <usbrdma/verbs/detail/connection.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// One lane's registered buffers. The registration ends with the connection, on another thread, but
/// the pages stay: a lane can be fenced while its engine is still reading a message in them.
///
/// On USB4 all data goes through here. The driver's walk through a registration of the user's would
/// cost at least the copy, so the pool is registered in segments that keep that walk short.
class pipe_pool : immovable {
 public:
  /// Takes the largest size that leaves most of the memlock limit, and of the registrations, for
  /// regions and later lanes, and a smaller one if the kernel refuses that. Throws
  /// `errc::limit_exceeded` if none can be had.
  explicit pipe_pool(verbs_connection& connection) {
    const std::lock_guard one_at_a_time(in_process().sizing);
    const std::size_t limit = memlock_limit();
    const std::size_t share = (limit - std::min(limit, in_process().bytes.load())) / 6;
    const std::size_t segment_share =
        (most_segments - std::min(most_segments, in_process().segments.load())) / 4;
    for (const size& choice : sizes) {
      const bool segmented = connection.facts().info.usb4 && choice.ring >= usb4_segment &&
                             choice.total() / usb4_segment <= segment_share;
      const bool suits = choice.total() <= share && (segmented || choice.total() <= largest_whole);
      if (!suits && &choice != &sizes.back()) continue;
      try {
        pin(connection, choice, segmented);
        if (connection.facts().info.usb4 && sizes.front().total() > share) {
          announce("USB4 lanes have small pools and are slower, because the memlock limit is ",
                   size_text(limit), ". Raise it with `ulimit -l unlimited`.");
        }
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

  ~pipe_pool() {
    in_process().bytes -= size_.total();
    in_process().segments -= segments_;
  }

  pipe_shape shape() const noexcept { return size_.slots; }
  bytes slots() const noexcept { return memory_.first(size_.slots.size()); }
  bytes ring() const noexcept { return memory_.last(size_.ring); }
  std::size_t ring_segment() const noexcept { return segments_ > 1 ? usb4_segment : size_.ring; }

  /// What a peer on USB4 needs in order to write into the slots. Only while the connection lives.
  slot_access access_for_peer(pipe_trailer trailer_base) const noexcept {
    slot_access given{reinterpret_cast<std::uintptr_t>(memory_.data()), trailer_base};
    for (std::size_t slot = 0; slot < shape().slots; ++slot) {
      given.keys.at(slot) = buffer_->remote_key(slot * shape().slot_size);
    }
    return given;
  }

  /// `part` of a slot or of a segment of the ring, as a work request names it. Only while the
  /// connection lives.
  ibv_sge sge(const_bytes part) const noexcept {
    const auto offset = static_cast<std::size_t>(part.data() - memory_.data());
    return sge_of(part, buffer_->local_key(offset));
  }

 private:
  struct size {
    pipe_shape slots;
    std::size_t ring = 0;

    constexpr std::size_t total() const noexcept { return slots.size() + ring; }
  };

  struct usage {
    std::mutex sizing;  // Lanes open on several threads, and each takes a share of what is left.
    std::atomic<std::size_t> bytes = 0;
    std::atomic<std::size_t> segments = 0;
  };

  static constexpr std::size_t usb4_segment = 128 << 10;
  /// With one for each of its 256 queue pairs, these are the 1,024 that the USB4 driver reports.
  static constexpr std::size_t most_segments = 768;
  /// Larger pools pay off only on USB4, whose driver has a cost for each message.
  static constexpr std::size_t largest_whole = 1 << 20;

  static constexpr std::array<size, 7> sizes{{{{32, usb4_segment}, 2048 << 10},
                                              {{16, usb4_segment}, 1024 << 10},
                                              {{32, 16384}, 512 << 10},
                                              {{16, 16384}, 256 << 10},
                                              {{32, 4096}, 128 << 10},
                                              {{16, 4096}, 64 << 10},
                                              {{8, 4096}, 16 << 10}}};

  // Default visibility gives shared libraries that are built with hidden visibility one count.
  [[gnu::visibility("default")]] static usage& in_process() noexcept {
    static usage total;
    return total;
  }

  void pin(verbs_connection& connection, const size& choice, bool segmented) {
    const std::size_t segment = segmented ? usb4_segment : choice.total();
    const unsigned remote = connection.facts().info.usb4 ? IBV_ACCESS_REMOTE_WRITE : 0;
    buffer_ = &connection.add_buffer(choice.total(), local_write_access | remote, segment);
    pages_ = buffer_->keep_mapped();
    memory_ = buffer_->memory();
    size_ = choice;
    segments_ = choice.total() / segment;
    in_process().bytes += choice.total();
    in_process().segments += segments_;
  }

  const pinned_buffer* buffer_ = nullptr;
  std::shared_ptr<const mapping> pages_;
  bytes memory_;
  size size_;
  std::size_t segments_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
