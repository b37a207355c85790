#pragma once

// The interface between the engine and a lane, which TCP, verbs and shared memory implement.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include <usbrdma/core/detail/time.hpp>
#include <usbrdma/memory/detail/registry.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// What a lane can do. It is constant for as long as the lane exists.
struct lane_traits {
  /// The largest direct transfer, or zero if the lane is only a pipe.
  std::size_t max_direct = 0;
  /// How many direct transfers may be unfinished. The engine never posts more.
  std::size_t direct_depth = 0;
  /// Whether direct transfers can read, as well as write.
  bool direct_reads = false;
  /// Whether `send` needs neither a system call nor a `flush`, so that batches save little.
  bool cheap_sends = false;
  /// The bytes that are worth having in flight however slow the lane is, unless urgent data waits.
  std::size_t least_window = 0;
  /// The longest silence of a healthy lane, while the peer answers on another.
  duration silence_limit = std::chrono::milliseconds(20);
};

/// An RDMA WRITE or READ. The engine has checked its rights and bounds, and it is never empty.
struct direct_transfer {
  enum class way : std::uint8_t { write, read };

  way what = way::write;
  bytes local;
  std::uint32_t local_key = 0;
  std::uint32_t remote_key = 0;
  std::uint64_t remote_address = 0;
  void* cookie = nullptr;
};

/// Why a lane failed. Code looks at `cause`, and `text` is for people.
struct lane_failure {
  enum class kind : std::uint8_t {
    fault,
    peer_reset,  // The peer closed its end, as it does when it fences the lane or exits.
  };

  std::string_view text;
  kind cause = kind::fault;
};

inline constexpr lane_failure reset_by_peer{"Connection reset by peer",
                                            lane_failure::kind::peer_reset};

/// The engine, as a lane sees it. A lane calls it from the loop, and never from inside one of the
/// engine's own calls to the lane. Any of these calls may fence the lane before it returns, but
/// none destroys it.
class lane_sink {
 public:
  /// The next bytes of the pipe, cut anywhere. They are copied, and checked, before this returns.
  virtual void receive(const_bytes data) noexcept = 0;

  /// Where the next bytes of the pipe belong, or nothing if that is not known. A lane may put some
  /// there itself and call `landed`, to save a copy. The span becomes invalid at the next call of
  /// any kind.
  virtual bytes landing() noexcept = 0;
  virtual void landed(std::size_t count) noexcept = 0;

  /// Whether the peer may have fenced this lane to cancel writes that are still queued in the pipe.
  /// If so, a lane that the loop has not polled for a while must check for the peer's fence before
  /// it delivers more bytes.
  virtual bool may_have_stale_writes() const noexcept = 0;

  /// The pipe has room again, after `send` took less than it was given.
  virtual void writable() noexcept = 0;

  /// A direct transfer is in place. A failed one fails the lane instead.
  virtual void completed(void* cookie) noexcept = 0;

  virtual void failed(const lane_failure& why) noexcept = 0;

  /// A fence that `lane::fence` left unfinished is complete.
  virtual void fenced() noexcept = 0;

 protected:
  ~lane_sink() = default;
};

/// One connection between two engines: a reliable, ordered pipe of bytes in each direction and, on
/// RDMA, direct transfers. It knows nothing of frames. No call blocks, except `await_fence`.
///
/// Destroying a lane fences it, and blocks for that if it must.
class lane : immovable {
 public:
  /// The most parts that one `send` is given.
  static constexpr std::size_t max_parts = 256;

  virtual ~lane() = default;

  virtual lane_traits traits() const noexcept = 0;

  /// Begins to deliver, on a later pass of the loop. Until then the lane keeps what arrives.
  virtual void start(lane_sink& sink) noexcept = 0;

  /// Takes as much of `parts` as it can, in order, and returns the count of bytes. The caller may
  /// reuse those bytes. If it takes less than all, `writable` or `failed` follows, and the next
  /// call starts with the bytes that were left.
  virtual std::size_t send(std::span<const const_bytes> parts) noexcept = 0;

  /// The bytes that the last `send` left are about to move or change. This matters only to a lane
  /// that lets its peer copy them straight from the caller's memory: on return, neither end may use
  /// that address. The next `send` offers as many bytes again.
  virtual void recall() noexcept {}

  /// Starts a direct transfer. A write is in place before any byte that is sent after it arrives,
  /// and none arrives after a write that was refused.
  virtual void post(const direct_transfer& /*transfer*/) noexcept {
    panic("a direct transfer was posted on a lane that has none");
  }

  /// Ends a batch of `send` and `post` calls, which a lane may hold back until now.
  virtual void flush() noexcept {}

  /// The engine has measured that the lane can carry about `rate` bytes a second.
  virtual void note_capacity(double /*rate*/) noexcept {}

  /// Whether the far kernel or device is known to be taking what is sent, whatever the peer's
  /// process is doing. It is asked only after a long silence.
  virtual bool reaches_far_end() const noexcept { return false; }

  /// Whether bytes that `send` has taken may still be on this side. Unlike `reaches_far_end`, it is
  /// asked after a short silence.
  virtual bool holds_undelivered() const noexcept { return !reaches_far_end(); }

  /// Whether the same bytes have been sent several times, and the far end has not taken them.
  virtual bool resends_in_vain() const noexcept { return false; }

  /// The keys of the region that holds `memory`, or null if it has to go through the pipe for now.
  virtual const registration* registration_for(const_bytes /*memory*/,
                                               region_use /*use*/) noexcept {
    return nullptr;
  }

  /// Registers `memory` separately for one grant. The result may still be pending, or be null. The
  /// caller may drop it before the lane's fence is complete.
  virtual std::shared_ptr<registration> expose(bytes /*memory*/, access /*rights*/) noexcept {
    return nullptr;
  }

  /// Closes this end for good. From this call on the lane makes no call to the sink except
  /// `fenced`.
  ///
  /// The fence is complete when neither the device nor the peer can touch memory through this lane.
  /// Returns true if it is complete already, and then `fenced` is not called.
  virtual bool fence() noexcept = 0;

  /// Blocks until an unfinished fence is complete, in place of the call to `fenced`.
  virtual void await_fence() noexcept {}
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
