#pragma once

// Packet framing, acknowledgement and measurement on one connection of a lane.

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <vector>

#include <usbrdma/core/detail/fifo.hpp>
#include <usbrdma/protocol/lane.hpp>
#include <usbrdma/protocol/striping/rate_estimator.hpp>
#include <usbrdma/protocol/striping/transfer.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class lane_session;

/// A packet from when it is queued until it is acknowledged.
struct packet {
  packet_header header;
  const_bytes payload;
  fragment* part = nullptr;
  bool measured = false;
  std::unique_ptr<std::byte[]> spill;  // A copy of the payload, made by `detach`.
};

/// What a session tells the engine. Each call that brings input may throw `violation`.
class session_events {
 public:
  /// Where the whole payload belongs, or nothing to drop it. It is asked anew for each part that
  /// arrives, so nobody holds a pointer into a buffer that a cancellation gives back.
  virtual bytes destination(lane_session& from, const packet_header& header) = 0;

  /// Offers a complete segment that is still in the lane's buffer. True if the engine has consumed
  /// it there, and false if it must be copied to its `destination`.
  virtual bool on_whole_segment(lane_session& from, const packet_header& header,
                                const_bytes payload) = 0;

  /// A packet has arrived. `kept` is false if any of its payload was dropped.
  virtual void on_packet(lane_session& from, const packet_header& header, bool kept) = 0;

  virtual void on_written(const packet& sent) = 0;
  virtual void on_acknowledged(lane_session& over, const packet& sent) = 0;
  virtual void on_direct_complete(lane_session& over, fragment& part) = 0;
  virtual void on_violation(const char* field) noexcept = 0;
  virtual void on_failure(lane_session& which, const lane_failure& why) noexcept = 0;
  virtual bool serves_writes() const noexcept = 0;

  /// Something happened that the next pump must look at.
  virtual void wake() noexcept = 0;

 protected:
  ~session_events() = default;
};

/// One connection of a lane, from its handshake to its fence. It frames packets, counts them in
/// both directions, and measures the lane. A lane that rejoins is a new session with a higher id,
/// which is its epoch.
class lane_session final : lane_sink, immovable {
 public:
  enum class state : std::uint8_t {
    unproven,  // No packet from the peer has arrived on it yet.
    up,
    fencing,
    fenced,
  };

  lane_session(std::uint32_t id, std::unique_ptr<lane> carrier, session_events& events,
               const time_point& now)
      : id_(id),
        lane_(std::move(carrier)),
        traits_(lane_->traits()),
        events_(&events),
        now_(&now),
        last_heard_(now) {
    lane_->start(*this);
  }

  ~lane_session() { lane_.reset(); }

  std::uint32_t id() const noexcept { return id_; }
  state status() const noexcept { return state_; }
  bool is_open() const noexcept { return state_ <= state::up; }
  lane& carrier() noexcept { return *lane_; }
  const lane_traits& traits() const noexcept { return traits_; }

  /// Adds a packet, and returns its number. `transmit` sends it.
  std::uint64_t queue(const packet_header& header, const_bytes payload = {},
                      fragment* part = nullptr) {
    const bool prompt = header.has(packet_flag::prompt);
    const bool measured = prompt && !payload.empty() && part == nullptr;
    if (prompt || header.kind != packet_kind::ack) {
      begin_waiting();
      if (prompt && timed_ <= acknowledged()) start_timing(payload.empty() && part == nullptr);
      (prompt ? last_prompt_ : last_lazy_) = sent_.next() + 1;
    }
    if (measured) outbound.on_sent(payload.size(), *now_);
    if (!prompt) lazy_bytes_ += payload.size();
    sent_.push({header, payload, part, measured, nullptr}).header.ack = arrived_;
    ack_due_ = false;
    return sent_.next() - 1;
  }

  void ping() { queue({.kind = packet_kind::ack, .flags = packet_flag::prompt}); }

  /// Makes the next `transmit` send an acknowledgement, even if no packet asked for one.
  void owe_ack() noexcept { ack_due_ = true; }

  /// Gives the lane what is queued, with an acknowledgement if one is due.
  void transmit() {
    if (!is_open() || blocked_) return;
    if (ack_due_) queue({.kind = packet_kind::ack});
    while (written_ != sent_.next() && !blocked_) write_some();
    if (acknowledged() >= std::min(peer_ack_, written_)) return;
    retire();  // The acknowledgement came before the lane said that it had sent these.
    events_->wake();
  }

  void post(const direct_transfer& transfer) {
    lane_->post(transfer);
    ++on_device_;
    unflushed_ = true;
  }

  void flush() noexcept {
    if (std::exchange(unflushed_, false) && is_open()) lane_->flush();
  }

  /// Stops referring to the unwritten payloads for which `concerns` is true. A read reply that has
  /// not begun to leave becomes a refusal. Any other payload is copied, so that a packet is never
  /// torn.
  template <class Concerns>
  void detach(Concerns concerns) {
    if (!is_open() || written_ == sent_.next()) return;
    lane_->recall();
    for (std::uint64_t number = written_; number != sent_.next(); ++number) {
      packet& entry = sent_[number];
      if (entry.payload.empty() || entry.spill || !concerns(entry)) continue;
      if (entry.header.kind == packet_kind::reply && (number != written_ || partly_ == 0)) {
        refuse(entry);
        continue;
      }
      entry.spill = std::make_unique_for_overwrite<std::byte[]>(entry.payload.size());
      copy_bytes(entry.payload, entry.spill.get());
      entry.payload = {entry.spill.get(), entry.payload.size()};
    }
    blocked_ = false;
  }

  void fence() noexcept {
    state_ = state::fencing;
    if (lane_->fence()) state_ = state::fenced;
  }

  void await_fence() noexcept {
    if (state_ != state::fencing) return;
    lane_->await_fence();
    fenced();
  }

  /// The packets that the peer has not acknowledged.
  fifo<packet>& unacknowledged() noexcept { return sent_; }
  std::uint64_t acknowledged() const noexcept { return sent_.first(); }
  std::uint64_t arrived() const noexcept { return arrived_; }

  bool blocked() const noexcept { return blocked_; }
  std::size_t on_device() const noexcept { return on_device_; }

  /// Whether the peer's engine, or the device, owes an answer at once.
  bool awaits_answer() const noexcept {
    return last_prompt_ > acknowledged() || !fragments.empty();
  }

  /// Whether there are packets whose acknowledgement the peer may delay.
  bool awaits_lazily() const noexcept {
    return last_lazy_ > std::max(acknowledged(), last_prompt_);
  }

  /// Whether so much awaits a delayed acknowledgement that the next packet should ask for one.
  bool should_prompt() const noexcept {
    return lazy_bytes_ >= limits::segment_bytes || sent_.size() >= 64;
  }

  /// Call before adding to `fragments`.
  void begin_waiting() noexcept {
    if (!awaits_answer() && !awaits_lazily()) waiting_since_ = *now_;
  }

  /// How long the session has waited for an answer, or zero if anything has come since the last
  /// call. Measuring from the last arrival would count a pause of this process as silence.
  duration take_silence() noexcept {
    if (std::exchange(had_activity_, false) || (!awaits_answer() && !awaits_lazily())) return {};
    return *now_ - waiting_since_;
  }

  time_point last_heard() const noexcept { return last_heard_; }

  /// Whether, since the last call, the peer's engine has acknowledged something.
  bool take_answered() noexcept { return std::exchange(answered_, false); }

  /// Whether more of a still incomplete packet has arrived since the last call. The peer sees no
  /// acknowledgement of such progress.
  bool take_partial_progress() noexcept {
    return std::exchange(partial_progress_, false) && header_fill_ == sizeof header_;
  }

  /// Whether it may be given data, as opposed to only pings and `fenced` packets.
  bool carries = true;

  rate_estimator outbound;
  rate_estimator inbound;  // Of the reads that this side asked for.
  round_trip latency;
  time_point busy_until;  // When the packets that `outbound` does not measure should have left.
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;

  list<fragment, fragment> fragments;  // In flight, oldest first.
  std::size_t fragment_count = 0;
  fifo<fragment*> reads{64};  // Those that await a reply, in the order of the replies.

  /// The state of this session's failover, which `session_set` maintains.
  struct {
    bool silent = false;
    unsigned silent_ticks = 0;
    std::optional<std::uint64_t> peer_count;
    bool peer_has_ours = false;
    bool must_send_count = true;
    bool settled = false;
    bool is_barrier = false;
  } failover;

 private:
  static constexpr std::size_t max_parts = 64;
  static constexpr unsigned opening_pings = 4;

  void start_timing(bool only_a_ping) noexcept {
    timed_empty_ = only_a_ping && !awaits_answer() && outbound.in_flight() == 0;
    timed_ = sent_.next() + 1;
    timed_at_ = *now_;
  }

  void refuse(packet& reply) noexcept {
    outbound.on_delivered(reply.payload.size(), *now_);
    reply.header.flags |= packet_flag::refused;
    reply.header.size = 0;
    reply.payload = {};
    reply.measured = false;
  }

  void write_some() {
    std::size_t count = 0;
    std::size_t offered = 0;
    std::size_t skip = partly_;
    for (std::uint64_t number = written_; number != sent_.next() && count + 2 <= max_parts;
         ++number) {
      for (const const_bytes part : {bytes_of(sent_[number].header), sent_[number].payload}) {
        const std::size_t skipped = std::min(skip, part.size());
        skip -= skipped;
        if (skipped == part.size()) continue;
        parts_[count++] = part.subspan(skipped);
        offered += part.size() - skipped;
      }
    }
    const std::size_t taken = lane_->send(std::span(parts_).first(count));
    unflushed_ = true;
    blocked_ = taken < offered;
    partly_ += taken;
    while (written_ != sent_.next()) {
      const std::size_t size = sizeof(packet_header) + sent_[written_].payload.size();
      if (partly_ < size) break;
      partly_ -= size;
      events_->on_written(sent_[written_++]);
    }
  }

  // Drops the packets that are both acknowledged and written. If the peer copies bytes straight
  // from our memory, the acknowledgement can come before the lane reports them as written.
  void retire() {
    while (acknowledged() < std::min(peer_ack_, written_)) {
      const packet done = sent_.pop();
      if (done.measured) outbound.on_delivered(done.payload.size(), *now_);
      if (!done.header.has(packet_flag::prompt)) lazy_bytes_ -= done.payload.size();
      if (acknowledged() == timed_) latency.observe(*now_ - timed_at_, timed_empty_);
      events_->on_acknowledged(*this, done);
    }
  }

  /// Runs a step that parses the peer's bytes, and reports a protocol violation that it throws.
  template <class Step>
  void guarded(Step step) noexcept {
    if (!is_open()) return;
    events_->wake();
    try {
      step();
    } catch (const violation& broken) {
      events_->on_violation(broken.field);
    }
  }

  void note_heard() noexcept {
    last_heard_ = *now_;
    had_activity_ = true;
  }

  void receive(const_bytes data) noexcept override {
    guarded([&] {
      note_heard();
      while (!data.empty() && is_open()) {
        if (header_fill_ < sizeof header_) {
          read_header(data);
        } else {
          read_payload(data);
        }
      }
    });
  }

  void read_header(const_bytes& data) {
    const std::size_t count = std::min(data.size(), sizeof header_ - header_fill_);
    copy_bytes(data.first(count), reinterpret_cast<std::byte*>(&header_) + header_fill_);
    data = data.subspan(count);
    header_fill_ += count;
    if (header_fill_ < sizeof header_) return;

    expect(header_.kind >= packet_kind::ack && header_.kind <= packet_kind::fenced, "packet kind");
    expect(header_.size <= limits::chunk_bytes, "packet size");
    expect(header_.ack >= peer_ack_ && header_.ack <= sent_.next(), "packet ack");
    const std::size_t size = header_.payload_size();
    if (header_.kind == packet_kind::segment && data.size() >= size &&
        events_->on_whole_segment(*this, header_, data.first(size))) {
      data = data.subspan(size);
      end_packet();
    } else if (size == 0) {
      advance(0);
    }
  }

  void read_payload(const_bytes& data) {
    const std::size_t count = std::min(data.size(), header_.payload_size() - payload_fill_);
    const bytes whole = events_->destination(*this, header_);
    if (whole.empty()) {
      kept_ = false;
    } else {
      copy_bytes(data.first(count), whole.data() + payload_fill_);
    }
    data = data.subspan(count);
    advance(count);
  }

  void advance(std::size_t count) {
    payload_fill_ += count;
    partial_progress_ = true;
    if (payload_fill_ < header_.payload_size()) return;
    events_->on_packet(*this, header_, kept_);
    end_packet();
  }

  // The acknowledgement counts only now, after the packet that bears it: a denial must be seen
  // before the acknowledgement of the write that it refuses.
  void end_packet() {
    // What was just delivered may have fenced this session. The packet still counts, because the
    // peer is sent the count only in a later pump.
    ++arrived_;
    ack_due_ |= header_.has(packet_flag::prompt);
    header_fill_ = payload_fill_ = 0;
    kept_ = true;
    partial_progress_ = false;
    if (!is_open()) return;
    expect(sent_.size() <= limits::packets, "count of unacknowledged packets");
    state_ = state::up;
    if (header_.ack == peer_ack_) return;
    peer_ack_ = header_.ack;
    answered_ = true;
    retire();
    // The first round trips include the peer's start-up time, so measure a few.
    if (pings_ < opening_pings && !awaits_answer()) {
      ++pings_;
      ping();
    }
  }

  bytes landing() noexcept override {
    if (header_fill_ < sizeof header_) return {};
    bytes whole;
    guarded([&] { whole = events_->destination(*this, header_); });
    return whole.empty() ? whole : whole.subspan(payload_fill_);
  }

  void landed(std::size_t count) noexcept override {
    guarded([&] {
      note_heard();
      advance(count);
    });
  }

  bool may_have_stale_writes() const noexcept override { return events_->serves_writes(); }

  void writable() noexcept override {
    blocked_ = false;
    events_->wake();
  }

  void completed(void* cookie) noexcept override {
    guarded([&] {
      --on_device_;
      had_activity_ = true;
      events_->on_direct_complete(*this, *static_cast<fragment*>(cookie));
    });
  }

  void failed(const lane_failure& why) noexcept override {
    if (is_open()) events_->on_failure(*this, why);
  }

  void fenced() noexcept override {
    state_ = state::fenced;
    events_->wake();
  }

  std::uint32_t id_;
  std::unique_ptr<lane> lane_;
  lane_traits traits_;
  session_events* events_;
  const time_point* now_;
  state state_ = state::unproven;

  fifo<packet> sent_{256};
  std::uint64_t written_ = 0;  // Packets that the lane has taken whole,
  std::size_t partly_ = 0;     // and bytes of the next.
  std::uint64_t peer_ack_ = 0;
  std::uint64_t last_prompt_ = 0;  // The ack that covers the last prompt, and lazy, packet.
  std::uint64_t last_lazy_ = 0;
  std::size_t lazy_bytes_ = 0;
  std::size_t on_device_ = 0;
  bool blocked_ = false;
  bool unflushed_ = false;
  std::array<const_bytes, max_parts> parts_;  // A local would be cleared on every call.

  packet_header header_;
  std::size_t header_fill_ = 0;
  std::size_t payload_fill_ = 0;
  bool kept_ = true;
  std::uint64_t arrived_ = 0;
  bool ack_due_ = false;

  std::uint64_t timed_ = 0;  // The acknowledgement whose round trip is being timed.
  time_point timed_at_;
  bool timed_empty_ = false;
  unsigned pings_ = 0;
  time_point waiting_since_;
  time_point last_heard_;
  bool had_activity_ = false;
  bool answered_ = false;
  bool partial_progress_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
