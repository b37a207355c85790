#pragma once

// One connection of a lane: it joins the lane to its packet reader, send window and measurements.

#include <algorithm>
#include <array>
#include <memory>
#include <optional>

#include <usbrdma/protocol/reliability/failover.hpp>
#include <usbrdma/protocol/reliability/packet_reader.hpp>
#include <usbrdma/protocol/reliability/send_window.hpp>
#include <usbrdma/protocol/reliability/session_events.hpp>
#include <usbrdma/protocol/striping/lane_metrics.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// One connection of a lane, from its handshake to its fence. A lane that rejoins is a new session
/// with a higher id, which is its epoch.
class lane_session final : lane_sink, immovable {
 public:
  enum class state : std::uint8_t {
    unproven,  // No packet from the peer has arrived on it yet.
    up,
    fencing,
    fenced,
  };

  lane_session(std::uint32_t id, std::unique_ptr<lane> carrier, session_events& events,
               const time_point& now, const duration& absence)
      : id_(id),
        lane_(std::move(carrier)),
        traits_(lane_->traits()),
        events_(&events),
        now_(&now),
        absence_(&absence),
        last_heard_(now) {
    lane_->start(*this);
  }

  ~lane_session() { lane_.reset(); }

  std::uint32_t id() const noexcept { return id_; }
  state status() const noexcept { return state_; }
  bool is_open() const noexcept { return state_ <= state::up; }
  lane& carrier() noexcept { return *lane_; }
  const lane_traits& traits() const noexcept { return traits_; }

  const send_window& window() const noexcept { return window_; }
  const lane_metrics& metrics() const noexcept { return metrics_; }
  std::uint64_t arrived() const noexcept { return reader_.arrived(); }
  time_point last_heard() const noexcept { return last_heard_; }
  bool blocked() const noexcept { return blocked_; }

  /// Whether it may be given data, as opposed to only pings and `fenced` packets.
  bool takes_data() const noexcept { return carries_ && state_ == state::up; }
  void carry(bool carries) noexcept { carries_ = carries; }

  /// Adds a packet, which `transmit` sends.
  void queue(const packet_header& header, const_bytes payload = {}, fragment* part = nullptr) {
    const bool prompt = header.has(packet_flag::prompt);
    const bool measured = prompt && !payload.empty() && part == nullptr;
    if (prompt || header.kind != packet_kind::ack) begin_waiting();
    if (prompt) {
      const bool is_empty = payload.empty() && part == nullptr && !awaits_answer() &&
                            metrics_.outbound.in_flight() == 0;
      metrics_.latency.on_sent(window_.packets().next(), is_empty, *now_);
    }
    if (measured) metrics_.outbound.on_sent(payload.size(), *now_);
    if (part == nullptr && !header.is_probe()) metrics_.bytes_sent += payload.size();
    stamp(window_.push(header, payload, part, measured));
    ack_due_ = false;
  }

  /// Does as `queue` and `transmit`. If nothing waits in front of the packet, the lane gets it
  /// first, and it travels while it is recorded here.
  void send(packet_header header, const_bytes payload) {
    if (has_output() || !is_open()) {
      queue(header, payload);
      return transmit();
    }
    stamp(header);
    const std::array parts{bytes_of(header), payload};
    const std::size_t taken = lane_->send(parts);
    queue(header, payload);
    blocked_ = taken != sizeof header + payload.size();
    unflushed_ = true;
    window_.count_written(taken, [&](const packet& sent) { on_written(sent); });
  }

  void ping() { queue({.kind = packet_kind::ack, .flags = packet_flag::prompt}); }

  /// Measures the lane, which must have nothing in flight, with bytes that the peer drops.
  void probe(const_bytes padding, const probe_purpose& purpose) {
    metrics_.probes.on_sent(purpose, *now_);
    pings_ = opening_pings - 1;  // The peer is awake afterwards, which gives a true round trip.
    queue({.kind = packet_kind::chunk,
           .flags = packet_flag::prompt,
           .size = static_cast<std::uint32_t>(padding.size()),
           .id = no_transfer},
          padding);
  }

  /// Makes the next `transmit` send an acknowledgement, even if no packet asked for one.
  void owe_ack() noexcept { ack_due_ = true; }

  /// Gives the lane what is queued, with an acknowledgement if one is due.
  void transmit() {
    if (!is_open() || blocked_) return;
    if (reader_.has_header()) acknowledge_slow_packet();
    if (ack_due_) queue({.kind = packet_kind::ack});
    while (window_.has_unwritten() && !blocked_) {
      blocked_ = !window_.write_some(*lane_, [&](const packet& sent) { on_written(sent); });
      unflushed_ = true;
    }
    if (!window_.can_retire()) return;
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

  /// See `send_window::detach`.
  template <class Concerns>
  void detach(Concerns concerns) {
    if (!is_open() || !window_.has_unwritten()) return;
    lane_->recall();
    window_.detach(concerns,
                   [&](std::size_t size) { metrics_.outbound.on_delivered(size, *now_); });
    blocked_ = false;
  }

  /// Notes the time that a segment will take on the wire.
  void expect_segment(std::size_t size) noexcept {
    const std::chrono::duration<double> time(metrics_.outbound.seconds_for(size));
    metrics_.busy_until =
        std::max(metrics_.busy_until, *now_) + std::chrono::duration_cast<duration>(time);
  }

  /// The fragments in flight, oldest first.
  const list<fragment, fragment>& fragments() const noexcept { return fragments_; }
  std::size_t fragment_count() const noexcept { return fragment_count_; }
  std::size_t extent_count() const noexcept { return extent_count_; }
  std::size_t on_device() const noexcept { return on_device_; }

  void begin_fragment(fragment& part) noexcept {
    begin_waiting();
    fragments_.push_back(part);
    ++fragment_count_;
    extent_count_ += part.extents;
    rate_estimator& estimator = part.parent->is_read() ? metrics_.inbound : metrics_.outbound;
    estimator.on_sent(part.size, *now_);
    part.departure = estimator.mark(*now_);
  }

  void end_fragment(fragment& part) noexcept {
    metrics_.on_fragment_delivered(part.departure, part.size, part.parent->is_read(), *now_);
    fragments_.erase(part);
    --fragment_count_;
    extent_count_ -= part.extents;
  }

  /// Gives up the fragments of a session whose failover has settled.
  list<fragment, fragment> take_fragments() noexcept { return std::move(fragments_); }

  void queue_read(const packet_header& header, fragment& part) {
    reads_.push({&part, header.size});
    queue(header);
  }

  /// The read that `reply` answers. Replies come in the order of their reads.
  pending_read answered_by(const packet_header& reply) {
    expect(!reads_.empty(), "reply to no read");
    const pending_read read = reads_.front();
    expect(reply.size == (reply.has(packet_flag::refused) ? 0 : read.size), "reply size");
    return read;
  }

  /// Whether the peer's engine, or the device, owes an answer at once.
  bool awaits_answer() const noexcept { return window_.awaits_promptly() || !fragments_.empty(); }
  bool waits() const noexcept { return awaits_answer() || window_.awaits_lazily(); }

  /// Whether, since the last call, the peer's engine has acknowledged something.
  bool take_answered() noexcept { return std::exchange(answered_, false); }

  /// Makes it a barrier until what it has sent so far is acknowledged, or both ends are fenced.
  void raise_barrier() noexcept { barrier_ = window_.last_prompt(); }

  /// Whether it is still a barrier.
  bool update_barrier() noexcept {
    if (barrier_ && (is_open() ? window_.packets().first() >= *barrier_ : failover_.is_settled()))
      barrier_.reset();
    return barrier_.has_value();
  }

  silence_detector& silence() noexcept { return silence_; }
  count_exchange& failover() noexcept { return failover_; }

  void fence() noexcept {
    state_ = state::fencing;
    if (lane_->fence()) state_ = state::fenced;
  }

  void await_fence() noexcept {
    if (state_ != state::fencing) return;
    lane_->await_fence();
    fenced();
  }

 private:
  static constexpr unsigned opening_pings = 4;

  /// Whether `transmit` may have anything to do.
  bool has_output() const noexcept {
    return ack_due_ || window_.has_unwritten() || reader_.has_header() || window_.can_retire();
  }

  void stamp(packet_header& header) const noexcept {
    header.ack = arrived();
    if (*absence_ > duration::zero()) header.set_absence(*absence_);
  }

  void begin_waiting() noexcept {
    if (!waits()) silence_.begin_waiting(*now_);
  }

  void on_written(const packet& sent) {
    // A fragment that waited for room may have waited for this loop too.
    if (sent.part != nullptr) sent.part->departure = metrics_.outbound.mark(*now_);
    events_->on_written(sent);
  }

  /// The peer would take a fragment that is long in arriving for silence, so it hears of progress.
  void acknowledge_slow_packet() noexcept {
    if (*now_ < progress_due_ && *absence_ == duration::zero()) return;
    if (!reader_.take_partial_progress()) return;
    ack_due_ = true;
    progress_due_ = *now_ + tick_period;
  }

  /// What is happening now may have waited for this side's loop, and for the peer's.
  void note_absences(duration peers = {}) noexcept {
    if (const duration both = *absence_ + peers; both > duration::zero()) metrics_.on_absence(both);
  }

  void retire() {
    while (window_.can_retire()) {
      const packet done = window_.retire();
      if (done.header.is_probe()) {
        metrics_.on_probe_delivered(done.payload.size(), *now_);
      } else if (done.measured) {
        metrics_.outbound.on_delivered(done.payload.size(), *now_);
      }
      metrics_.latency.on_acknowledged(window_.packets().first(), *now_);
      events_->on_acknowledged(*this, done);
    }
    if (metrics_.probes.knows_capacity())
      lane_->note_capacity(metrics_.probes.capacity(metrics_.outbound));
  }

  /// Runs a step that brings input, if the session is open, and asks for a pump.
  template <class Step>
  void guarded(Step step) noexcept {
    if (!is_open()) return;
    events_->wake();
    checked(step);
  }

  /// Runs a step that parses the peer's bytes, and reports a protocol violation that it throws.
  template <class Step>
  void checked(Step step) noexcept {
    try {
      step();
    } catch (const violation& broken) {
      events_->on_violation(broken.field);
    }
  }

  void note_heard() noexcept {
    last_heard_ = *now_;
    silence_.note_activity();
    note_absences(reader_.has_header() ? reader_.header().absence() : duration::zero());
  }

  bytes destination() {
    return events_->destination(*this, reader_.header(), reader_.payload_fill());
  }

  void receive(const_bytes data) noexcept override {
    if (!is_open()) return;
    const bool awaited_answer = awaits_answer();
    const std::uint64_t count = arrived();
    checked([&] {
      note_heard();
      while (!data.empty() && is_open()) {
        if (reader_.has_header()) {
          if (reader_.read_payload(data, destination())) deliver();
        } else if (reader_.read_header(data)) {
          begin_packet(data);
        }
      }
    });
    const bool is_lone_segment =
        arrived() == count + 1 && reader_.header().kind == packet_kind::segment;
    is_lone_segment && !awaited_answer && !has_output() ? events_->wake_lazily() : events_->wake();
  }

  void begin_packet(const_bytes& data) {
    const packet_header& header = reader_.header();
    expect(window_.is_possible(header.ack), "packet ack");
    note_absences(header.absence());
    progress_due_ = std::min(progress_due_, *now_ + tick_period);
    const std::size_t size = header.payload_size();
    if (header.kind == packet_kind::segment && data.size() >= size &&
        events_->on_whole_segment(*this, header, data.first(size))) {
      data = data.subspan(size);
      metrics_.bytes_received += size;
      end_packet();
    } else if (size == 0) {
      deliver();
    }
  }

  void deliver() {
    const packet_header& header = reader_.header();
    if (header.kind != packet_kind::read && header.kind != packet_kind::reply && !header.is_probe())
      metrics_.bytes_received += header.size;
    events_->on_packet(*this, header, reader_.kept());
    if (header.kind == packet_kind::reply) reads_.pop();
    end_packet();
  }

  // The acknowledgement counts only now, after the packet that bears it: a denial must be seen
  // before the acknowledgement of the write that it refuses.
  void end_packet() {
    // What was just delivered may have fenced this session. The packet still counts, because the
    // peer is sent the count only in a later pump.
    reader_.end_packet();
    ack_due_ |= reader_.header().has(packet_flag::prompt);
    if (!reader_.header().is_inside_fragment()) progress_due_ = never;
    if (!is_open()) return;
    expect(window_.packets().size() <= limits::packets, "count of unacknowledged packets");
    state_ = state::up;
    if (!window_.acknowledge(reader_.header().ack)) return;
    answered_ = true;
    retire();
    // The first round trips include the peer's start-up time, so measure a few.
    if (pings_ < opening_pings && !awaits_answer()) {
      ++pings_;
      ping();
    }
  }

  bytes landing() noexcept override {
    bytes place;
    if (reader_.has_header()) guarded([&] { place = destination(); });
    return place;
  }

  void landed(std::size_t count) noexcept override {
    guarded([&] {
      note_heard();
      if (reader_.advance(count)) deliver();
    });
  }

  bool may_have_stale_writes() const noexcept override { return events_->serves_writes(); }

  void writable() noexcept override {
    blocked_ = false;
    note_absences();
    events_->wake();
  }

  void completed(void* cookie) noexcept override {
    guarded([&] {
      --on_device_;
      silence_.note_activity();
      note_absences();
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
  const duration* absence_;
  state state_ = state::unproven;
  bool carries_ = true;
  bool blocked_ = false;
  bool unflushed_ = false;
  bool ack_due_ = false;
  bool answered_ = false;
  unsigned pings_ = 0;
  time_point last_heard_;
  time_point progress_due_ = never;
  std::optional<std::uint64_t> barrier_;  // The acknowledgement that ends it.

  list<fragment, fragment> fragments_;
  std::size_t fragment_count_ = 0;
  std::size_t extent_count_ = 0;
  std::size_t on_device_ = 0;
  fifo<pending_read> reads_{256};

  lane_metrics metrics_;
  silence_detector silence_;
  count_exchange failover_;
  packet_reader reader_;
  send_window window_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
