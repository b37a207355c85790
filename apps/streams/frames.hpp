// The frames in which `tunnel` and `exec` carry many byte streams over one channel.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <usbrdma/usbrdma.hpp>

namespace ur = usbrdma;

namespace streams {

/// The start of every frame.
struct header {
  enum class kind : std::uint32_t {
    open,     // From the end that made the channel: a client has come.
    data,     // `value` numbers the frame within its stream. An empty one is a half-close.
    credit,   // `value` more data frames may be sent. The first says that the target has answered.
    reset,    // The stream is over, in both directions.
    refused,  // The same, because the target was never reached.
  };

  std::uint64_t stream = 0;
  kind what = kind::data;
  std::uint32_t value = 0;
};

inline constexpr std::size_t frame_size = 256 << 10;
/// The credit that each direction of a stream starts with, in data frames.
inline constexpr std::uint32_t window = 16;
inline constexpr std::uint32_t credit_batch = window / 4;
inline constexpr std::size_t max_streams = 4096;

// Small frames have a tag of their own, so that they never wait in line behind large ones.
inline constexpr std::size_t small_frame = (32 << 10) + sizeof(header);
inline constexpr ur::tag small_tag(1);
inline constexpr ur::tag large_tag(2);

/// Where a frame starts in its buffer, so that the payload starts on a cache line. On AMD's Zen 3,
/// `memcpy` takes 16 times as long if its target lies 1 to 31 bytes further into a page than its
/// source, as a payload that followed the header at the start of a page would for aligned data.
inline constexpr std::size_t frame_offset = 64 - sizeof(header);

/// Keeps some buffers for the next frames, so that an RDMA device registers each only once.
class frame_pool {
 public:
  explicit frame_pool(ur::context& ctx) : ctx_(&ctx) { spare_.reserve(most_spare); }

  ur::region<std::byte> take() {
    if (spare_.empty()) return ctx_->allocate<std::byte>(frame_offset + frame_size);
    ur::region<std::byte> last = std::move(spare_.back());
    spare_.pop_back();
    return last;
  }

  void give_back(ur::region<std::byte> used) noexcept {
    if (spare_.size() < most_spare) spare_.push_back(std::move(used));
  }

 private:
  static constexpr std::size_t most_spare = 128;

  ur::context* ctx_;
  std::vector<ur::region<std::byte>> spare_;
};

/// A header and a payload, in a buffer that goes back to its pool.
class frame {
 public:
  explicit frame(frame_pool& pool) : pool_(&pool), memory_(pool.take()) {}

  frame(frame&& other) noexcept
      : pool_(std::exchange(other.pool_, nullptr)),
        memory_(std::move(other.memory_)),
        size_(other.size_) {}

  ~frame() {
    if (pool_ != nullptr) pool_->give_back(std::move(memory_));
  }

  std::span<std::byte> bytes() noexcept { return {memory_.data() + frame_offset, size_}; }
  std::span<std::byte> payload() noexcept { return bytes().subspan(sizeof(header)); }
  std::size_t size() const noexcept { return size_; }
  void resize(std::size_t size) noexcept { size_ = size; }

  header head() const noexcept {
    header found;
    std::memcpy(&found, memory_.data() + frame_offset, sizeof found);
    return found;
  }

  void set_head(const header& value) noexcept { std::memcpy(bytes().data(), &value, sizeof value); }

 private:
  frame_pool* pool_;
  ur::region<std::byte> memory_;
  std::size_t size_ = frame_size;
};

inline void expect(bool holds, const char* what) {
  if (!holds) throw ur::error(ur::errc::protocol_error, std::string("the far end sent ") + what);
}

}  // namespace streams
