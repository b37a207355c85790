#pragma once

// A request to the engine, and the table of those that are in progress.

#include <cstdint>

#include <usbrdma/core/detail/list.hpp>
#include <usbrdma/core/error.hpp>
#include <usbrdma/core/priority.hpp>
#include <usbrdma/memory/element.hpp>
#include <usbrdma/protocol/scattered_bytes.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

inline constexpr errc success{};

/// Messages match when both parts are equal. Groups keep their traffic apart by the space.
struct match_key {
  bool operator==(const match_key&) const = default;

  /// Users' messages have the even spaces, and the library's own the odd ones.
  bool is_internal() const noexcept { return space % 2 == 1; }

  std::uint64_t tag = 0;
  std::uint64_t space = 0;
};

/// What a caller asks of the engine.
struct request_params {
  enum class kind : std::uint8_t { send, recv, probe, write, read, flush, revoke, close };

  bool is_receive() const noexcept { return what == kind::recv || what == kind::probe; }
  bool is_masked() const noexcept { return ignored_tag_bits != 0; }

  kind what = kind::send;
  priority urgency = priority::normal;
  std::uint32_t element_size = 1;
  type_code type;
  bytes buffer;
  match_key key;                       // Of a message.
  std::uint64_t grant = 0;             // Of a write, read or revoke.
  std::uint64_t address = 0;           // Of a write or read.
  std::uint64_t ignored_tag_bits = 0;  // Of a receive or probe.
};

struct in_engine;
struct in_tag;
struct transfer;

/// An operation that has been submitted to the engine. It must not move until `on_complete`.
class request : public request_params,
                public list_node<in_engine>,
                public list_node<request>,
                public list_node<in_tag> {
 public:
  /// What the request waits for, which decides how it is cancelled.
  enum class stage : std::uint8_t {
    fresh,
    waiting,  // A send, for room in the stream. A flush or close, for acknowledgements.
    parked,   // A send, for credit.
    copied,   // A send that is in the stream, for a lane to take it.
    posted,   // A receive or probe, for a message.
    moving,   // A send that has been offered, or any other request that has a transfer.
    fencing,  // Its outcome is known, and a fence has yet to make its buffer safe.
  };

  // Field by field, because the caller has just written `params` that way, and copying it in wider
  // pieces would stall the CPU.
  explicit request(const request_params& params)
      : request_params{params.what,
                       params.urgency,
                       params.element_size,
                       params.type,
                       {params.buffer.data(), params.buffer.size()},
                       {params.key.tag, params.key.space},
                       params.grant,
                       params.address,
                       params.ignored_tag_bits} {
    static_assert(sizeof(request_params) == 72, "Copy each field.");
  }

  /// Called when the engine no longer uses the request or its buffer. This must not call the
  /// engine.
  virtual void on_complete() noexcept = 0;

  /// Called when a receive has begun to take in a large message. This must not call the engine.
  virtual void on_matched() noexcept {}

  scattered_bytes payload() const noexcept { return {buffer, extents}; }

  // These are set before the submission, and what they point to lives until `on_complete`.
  std::span<const byte_extent> extents;    // See `scattered_bytes`.
  const request_params* notice = nullptr;  // The send that a write or read turns into on success.

  std::uint64_t found_size = 0;  // The length in bytes, type and tag of the message that matched.
  type_code found_type;
  std::uint64_t found_tag = 0;
  errc outcome = success;

  stage where = stage::fresh;
  bool cancelled = false;
  /// Whether it was cancelled because the peer has closed, and so ends as `errc::closed`.
  bool is_orphaned = false;
  /// False for one of several receives, on different channels, that compete for one buffer. It ends
  /// as cancelled if its message is withdrawn, and takes no other.
  bool rematches = true;
  /// False for a send that a flush or a close need not wait for, as it is not this side's own.
  bool holds_up_flush = true;
  std::uint64_t serial = 0;  // Its place in the order of submission.

  // `what` and `where` say which of these is in use.
  union {
    std::uint64_t segment = 0;     // A copied send: the number of the segment that holds it.
    std::uint64_t offer_id;        // A moving send.
    std::uint64_t transfer_id;     // A moving receive, or a posted one that was announced.
    transfer* rma_transfer;        // A moving write or read.
    std::uint64_t flush_segments;  // A waiting flush: how many segments the peer must acknowledge.
  };

 protected:
  ~request() = default;
};

/// Keeps every request that is in the engine, and completes them.
class request_table : immovable {
 public:
  void admit(request& entry) noexcept {
    entry.serial = ++serials_;
    all_.push_back(entry);
  }

  /// The caller must first remove the request from its own lists.
  void complete(request& entry, errc outcome) noexcept {
    all_.erase(entry);
    entry.outcome = entry.is_orphaned && outcome == errc::cancelled ? errc::closed : outcome;
    entry.on_complete();
  }

  /// Sets a request aside until the fences that are under way are complete.
  void hold(request& entry, errc outcome) noexcept {
    entry.outcome = outcome;
    entry.where = request::stage::fencing;
    held_.push_back(entry);
  }

  request* next_held() noexcept { return held_.pop_front(); }
  bool holds_any() const noexcept { return !held_.empty(); }
  const list<request, in_engine>& all() const noexcept { return all_; }

 private:
  list<request, in_engine> all_;
  list<request, request> held_;
  std::uint64_t serials_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
