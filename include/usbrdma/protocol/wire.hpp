#pragma once

// What crosses a lane, and the limits that both ends rely on. docs/protocol.md explains it.

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include <usbrdma/core/detail/flat_map.hpp>
#include <usbrdma/core/detail/time.hpp>
#include <usbrdma/protocol/request.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

static_assert(std::endian::native == std::endian::little, "The wire format is little-endian.");

inline constexpr std::uint16_t wire_version = 1;

/// What releases have added to this wire version, as the bits of the handshake. A channel uses
/// those that both its ends have.
namespace feature {
/// `ready` frames, offers that name their transfer, and messages of up to `limits::long_message`.
inline constexpr std::uint64_t no_round_trip = std::uint64_t{1} << 0;
/// The accepting side answers liveness queries at its ports.
inline constexpr std::uint64_t liveness_queries = std::uint64_t{1} << 8;
inline constexpr std::uint64_t all = no_round_trip | liveness_queries;
}  // namespace feature

namespace limits {

/// Messages up to this size are sent before their receives are known to be there: 32 KiB, and a
/// little for a header of the application's own.
inline constexpr std::size_t eager_message = (std::size_t{32} << 10) + 256;
/// Messages up to this size may also go whole, where their copies take less time than a round trip.
inline constexpr std::size_t long_message = (std::size_t{128} << 10) + 256;
/// Up to this size, the copies also take less time than a transfer's acknowledgement.
inline constexpr std::size_t cheaply_copied = (std::size_t{64} << 10) + 256;
/// Eager credit is counted in blocks, and each message takes at least one.
inline constexpr std::size_t eager_block = 256;
inline constexpr std::size_t eager_blocks = 8192;
/// Offers that the receiver holds, besides those that it asked for.
inline constexpr std::size_t offers = 4096;
/// Further offers that it holds, to let through the one that a masked receive waits for.
inline constexpr std::size_t extra_offers = std::size_t{1} << 18;
inline constexpr std::size_t wanted_tags = std::size_t{1} << 20;
/// The largest message that is pushed to a `ready` receive. Beside a larger one a round trip is
/// nothing, and if the receive has been cancelled the bytes are sent in vain.
inline constexpr std::size_t pushed_message = std::size_t{4} << 20;

inline constexpr std::size_t stream_bytes = std::size_t{1} << 20;
inline constexpr std::size_t segment_bytes = std::size_t{64} << 10;
/// A segment is longer than that only if it holds one long message.
inline constexpr std::size_t longest_segment = long_message + 64;
inline constexpr std::size_t segments = 1024;

inline constexpr std::size_t chunk_bytes = std::size_t{1} << 20;
/// Packets that a lane may leave unacknowledged. A peer that exceeds this breaks the protocol.
inline constexpr std::size_t packets = 16384;
inline constexpr std::size_t sessions = 256;
/// Lanes that can reach one buffer directly. Any more carry it in their pipes.
inline constexpr std::size_t direct_sessions = 16;
/// The peer's grants whose keys are kept. Any more are served by the peer's loop.
inline constexpr std::size_t known_grants = 65536;

/// How long a cancellation waits for the peer, before lanes are fenced instead.
inline constexpr duration cancel_grace = std::chrono::milliseconds(50);

}  // namespace limits

/// Thrown inside the engine when the peer breaks the protocol. It ends the channel.
struct violation {
  const char* field;
};

inline void expect(bool holds, const char* field) {
  if (!holds) [[unlikely]]
    throw violation{field};  // NOLINT(hicpp-exception-baseclass)
}

// A lane carries packets. Each end counts them, so they need no sequence number of their own.

enum class packet_kind : std::uint8_t {
  ack = 1,  // Nothing but the acknowledgement that every header has. With `prompt`, a ping.
  segment,  // Part of the stream. id: its number; offset: its place in the ring.
  chunk,    // Part of a large message. id: the receiver's transfer; offset: within the message.
  placed,   // The same, after an RDMA WRITE has brought the bytes. It has no payload.
  write,    // id: the grant; offset: the address.
  denied,   // id: the number, on this lane, of a write that was refused.
  read,     // id: the grant; offset: the address. It has no payload.
  reply,    // The bytes for the oldest unanswered read on this lane.
  fenced,   // id: a session that is closed; offset: how many of its packets arrived.
};

namespace packet_flag {
inline constexpr std::uint8_t prompt = 1;       // Acknowledge this at once.
inline constexpr std::uint8_t refused = 2;      // On a reply, which is then empty.
inline constexpr std::uint8_t has_yours = 4;    // On fenced: your count has reached me.
inline constexpr std::uint8_t wants_yours = 8;  // On fenced: send me your count.
}  // namespace packet_flag

/// No receiver gives a transfer this id, so in every release it drops a chunk that has it.
inline constexpr std::uint64_t no_transfer = 0;

struct packet_header {
  bool has(std::uint8_t flag) const noexcept { return (flags & flag) != 0; }

  std::size_t payload_size() const noexcept {
    return kind == packet_kind::placed || kind == packet_kind::read ? 0 : size;
  }

  /// Whether it is padding that measures the lane.
  bool is_probe() const noexcept { return kind == packet_kind::chunk && id == no_transfer; }

  /// Whether more packets of the same fragment follow.
  bool is_inside_fragment() const noexcept {
    return (kind == packet_kind::chunk || kind == packet_kind::write) && !has(packet_flag::prompt);
  }

  duration absence() const noexcept { return std::chrono::milliseconds(absence_ms); }

  void set_absence(duration length) noexcept {
    const std::int64_t count = std::chrono::ceil<std::chrono::milliseconds>(length).count();
    absence_ms = static_cast<std::uint16_t>(std::min<std::int64_t>(count, UINT16_MAX));
  }

  packet_kind kind{};
  std::uint8_t flags = 0;
  /// For how long the sender's loop had been away, if it has only just come back. Otherwise zero.
  std::uint16_t absence_ms = 0;
  std::uint32_t size = 0;
  std::uint64_t ack = 0;  // How many packets have arrived whole on this lane.
  std::uint64_t id = 0;
  std::uint64_t offset = 0;
};

// The stream's segments hold frames: a header, a body, and perhaps a tail, padded to 8 bytes.

enum class frame_kind : std::uint8_t {
  message = 1,
  offer,
  accept,
  done,
  withdraw,
  stop,
  stopped,
  credit,
  blocked,
  want,
  key,
  revoke,
  revoked,
  note,
  close,
  ready,
};

struct frame_header {
  frame_kind kind{};
  std::array<std::uint8_t, 3> reserved{};
  std::uint32_t size = 0;  // Of the body and the tail.
};

constexpr std::uint64_t hash_of(const match_key& key) noexcept {
  return hash_of(key.tag ^ hash_of(key.space));
}

/// An RDMA remote key and the one session on which it is valid, so that fencing that session
/// revokes the key.
struct session_rkey {
  std::uint32_t session_id = 0;
  std::uint32_t key = 0;
};

namespace frame {

/// A small message, whose bytes are the tail.
struct message {
  static constexpr frame_kind kind = frame_kind::message;
  match_key key;
  type_code type;
};

/// A message that waits at the sender. If it is being pushed, the tail is the `ready` transfer.
struct offer {
  static constexpr frame_kind kind = frame_kind::offer;
  match_key key;
  type_code type;
  std::uint64_t size;
  std::uint64_t id;
  std::uint64_t wanted;  // Nonzero if it answers a `want`, and so takes no credit.
};

/// Asks for the bytes of an offer. The tail is an array of `session_rkey` for `address`.
struct accept {
  static constexpr frame_kind kind = frame_kind::accept;
  std::uint64_t offer;
  std::uint64_t transfer;
  std::uint64_t address;
};

/// A receive waits for the first message with `key` after the `seen` messages and offers that have
/// arrived. If that one is offered, its chunks may go to `transfer` without waiting for an
/// `accept`.
struct ready {
  static constexpr frame_kind kind = frame_kind::ready;
  match_key key;
  type_code type;
  std::uint64_t capacity;
  std::uint64_t transfer;
  std::uint64_t seen;
};

/// The receiver is finished with an offer.
struct done {
  static constexpr frame_kind kind = frame_kind::done;
  std::uint64_t offer;
  std::uint64_t taken;  // Zero if it was withdrawn in time.
};

struct withdraw {
  static constexpr frame_kind kind = frame_kind::withdraw;
  std::uint64_t offer;
};

/// Takes back an `accept`.
struct stop {
  static constexpr frame_kind kind = frame_kind::stop;
  std::uint64_t offer;
  std::uint64_t transfer;
};

/// No byte of that transfer can land any more.
struct stopped {
  static constexpr frame_kind kind = frame_kind::stopped;
  std::uint64_t transfer;
};

/// Running totals of what the receiver has freed.
struct credit {
  static constexpr frame_kind kind = frame_kind::credit;
  std::uint64_t blocks;
  std::uint64_t offers;
};

/// The sender has offers that wait for credit. Round zero says that it has none any more.
struct blocked {
  static constexpr frame_kind kind = frame_kind::blocked;
  std::uint64_t round;
};

/// A receive waits for this tag, so one offer with it may come without credit.
struct want {
  static constexpr frame_kind kind = frame_kind::want;
  match_key key;
  std::uint64_t round;
};

/// A grant can be reached directly over one session.
struct key {
  static constexpr frame_kind kind = frame_kind::key;
  std::uint64_t grant;
  std::uint64_t address;
  std::uint64_t size;
  std::uint64_t rights;
  session_rkey entry;
};

struct revoke {
  static constexpr frame_kind kind = frame_kind::revoke;
  std::uint64_t grant;
};

/// The keys of that grant are forgotten, and nothing that used them is in flight.
struct revoked {
  static constexpr frame_kind kind = frame_kind::revoked;
  std::uint64_t grant;
};

/// The tail is for the layer above, which sends its endpoints this way.
struct note {
  static constexpr frame_kind kind = frame_kind::note;
  std::uint64_t reserved;
};

/// The last frame.
struct close {
  static constexpr frame_kind kind = frame_kind::close;
  std::uint64_t reserved;
};

}  // namespace frame

template <class T>
concept wire_struct = std::has_unique_object_representations_v<T>;

static_assert(wire_struct<packet_header> && sizeof(packet_header) == 32);

template <wire_struct T>
const_bytes bytes_of(const T& value) noexcept {
  return std::as_bytes(std::span(&value, 1));
}

/// Takes a `T` off the front of `data`. The copy is what gets checked, so a peer that shares the
/// memory cannot change it afterwards.
template <wire_struct T>
T take(const_bytes& data, const char* field) {
  expect(data.size() >= sizeof(T), field);
  T value;  // NOLINT(*-member-init)
  std::memcpy(&value, data.data(), sizeof value);
  data = data.subspan(sizeof value);
  return value;
}

/// Like memcpy, but an empty span with a null pointer is allowed.
inline void copy_bytes(const_bytes from, std::byte* to) noexcept {
  if (!from.empty()) std::memcpy(to, from.data(), from.size());
}

constexpr std::size_t blocks_for(std::size_t message_size) noexcept {
  return message_size == 0 ? 1 : (message_size + limits::eager_block - 1) / limits::eager_block;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
