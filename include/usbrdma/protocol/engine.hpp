#pragma once

// The protocol engine: one end of a channel, which dispatches requests, packets and frames.

#include <memory>
#include <string>
#include <string_view>

#include <usbrdma/core/detail/text.hpp>
#include <usbrdma/protocol/engine_host.hpp>
#include <usbrdma/protocol/matching/receiver.hpp>
#include <usbrdma/protocol/matching/sender.hpp>
#include <usbrdma/protocol/reliability/liveness.hpp>
#include <usbrdma/protocol/rma/grant_table.hpp>
#include <usbrdma/protocol/rma/initiator.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// One end of a channel, as a plain state machine: it makes no system call, reads no clock and
/// knows no coroutine. Its host gives it lanes, requests and the time, calls `pump` when woken, and
/// calls `tick` at `next_tick`.
class engine final : session_events, session_set_events, immovable {
 public:
  enum class state : std::uint8_t {
    open,
    closing,      // Our close frame is not yet acknowledged.
    peer_closed,  // The peer's close frame has come, and the acknowledgement is on its way.
    ended,
  };

  struct settings {
    duration peer_timeout;
    duration heartbeat;
    std::uint64_t first_grant;
  };

  /// `now` is the host's clock, which it keeps current.
  engine(engine_host& host, const time_point& now, const settings& chosen)
      : host_(&host),
        core_(*this, *this, now),
        grants_(core_, chosen.first_grant),
        liveness_(chosen.peer_timeout, chosen.heartbeat, now),
        next_tick_(now + chosen.heartbeat) {}

  ~engine() { ensure(core_.requests.all().empty(), "an engine outlives its requests"); }

  state status() const noexcept { return state_; }

  /// Why the channel ended, which is what every later request fails with.
  errc failure() const noexcept { return failure_; }
  const std::string& cause() const noexcept { return cause_; }

  bool peer_has_left() const noexcept {
    return liveness_.has_exited() || state_ == state::peer_closed ||
           (failure_ == errc::closed && !closed_here_);
  }

  const session_set& sessions() const noexcept { return core_.sessions; }

  /// Both sides reserve a session's id before either can attach it. False if the id is in use,
  /// there are too many sessions, or the channel has ended.
  bool reserve_session(std::uint32_t id) {
    return state_ != state::ended && core_.sessions.reserve(id);
  }
  void release_session(std::uint32_t id) noexcept { core_.sessions.release(id); }

  /// Starts session `id` on `carrier` and takes ownership of it. False if the peer has already
  /// reported that session as fenced, or the channel has ended.
  bool attach(std::uint32_t id, std::unique_ptr<lane>& carrier, bool carries) {
    lane_session* attached = state_ != state::ended ? core_.sessions.attach(id, carrier) : nullptr;
    if (attached == nullptr) return false;
    attached->carries = carries;
    wake();
    return true;
  }

  void carry(std::uint32_t id, bool carries) noexcept {
    if (lane_session* which = core_.sessions.find(id)) which->carries = carries;
    wake();
  }

  void fail_session(std::uint32_t id, std::string_view reason) noexcept {
    if (lane_session* which = core_.sessions.find(id)) core_.sessions.fail(*which, {reason});
  }

  void heard_heartbeat(time_point when) noexcept { liveness_.heard_heartbeat(when); }

  /// The peer's process has ended, or has dropped the channel.
  void saw_peer_exit() noexcept {
    liveness_.saw_exit(core_.now);
    wake();
  }

  /// Ends the channel because the host found a note from the peer to be invalid.
  void reject(std::string_view fault) noexcept { end(errc::protocol_error, fault); }

  void send_note(const_bytes note) {
    ensure(note.size() <= limits::eager_message, "a note fits a segment");
    core_.stream.put(frame::note{}, note);
    wake();
  }

  /// The request may complete before this returns.
  void submit(request& entry) {
    core_.requests.admit(entry);
    wake();
    if (is_in_closed_space(entry)) return core_.requests.complete(entry, errc::closed);
    if (state_ != state::open) return submit_when_not_open(entry);
    switch (entry.what) {
      case request_params::kind::send: return sender_.submit(entry);
      case request_params::kind::recv:
      case request_params::kind::probe: return receiver_.submit(entry);
      case request_params::kind::write:
      case request_params::kind::read: return initiator_.submit(entry);
      case request_params::kind::revoke: return grants_.revoke(entry);
      case request_params::kind::flush: return await_acknowledgements(entry);
      case request_params::kind::close: return begin_close(entry);
    }
  }

  /// The request completes within the cancellation grace, plus the time that a fence takes.
  void cancel(request& entry) {
    if (!entry.list_node<in_engine>::linked()) return;
    if (std::exchange(entry.cancelled, true) || entry.where == request::stage::fencing) return;
    wake();
    if (entry.what == request_params::kind::close) return end(errc::closed, "it was reset");
    if (entry.what == request_params::kind::revoke) return;
    if (entry.what == request_params::kind::flush || entry.where == request::stage::fresh) {
      deferred_.erase(entry);
      return core_.requests.complete(entry, errc::cancelled);
    }
    if (entry.what == request_params::kind::send) return sender_.cancel(entry);
    if (is_receive(entry)) return receiver_.cancel(entry);
    initiator_.cancel(entry);
  }

  /// From now on a send, receive or probe in `space` fails with `errc::closed`, and a message that
  /// no pending receive takes is dropped, which gives back its credit. Pending requests go on.
  void close_space(std::uint32_t space) {
    receiver_.close_space(space);
    wake();
  }

  bool is_in_closed_space(const request_params& entry) const noexcept {
    return (entry.what == request_params::kind::send || is_receive(entry)) &&
           receiver_.is_closed(entry.key.space);
  }

  /// Returns the grant's id. On a channel that is not open the id is 0, which grants no access.
  std::uint64_t expose(bytes memory, access rights) {
    wake();
    return state_ == state::open ? grants_.expose(memory, rights) : 0;
  }

  /// Revokes a grant before it returns, which may block, and may fence sessions so that their lanes
  /// have to rejoin.
  void evict(std::uint64_t grant) noexcept {
    grants_.force(grant);
    core_.sessions.await_fences();
    wake();
  }

  /// Ends the channel and every request before it returns, which may block.
  void reset() noexcept {
    closed_here_ = true;
    for (request& entry : core_.requests.all()) entry.cancelled = true;
    end(errc::closed, "it was reset");
    core_.sessions.await_fences();
    pump();
  }

  void pump() noexcept {
    if (state_ != state::ended) core_.sessions.advance();
    if (core_.requests.holds_any() && !core_.sessions.any_fencing()) release_held();
    if (state_ != state::ended) make_progress();
    if (state_ != state::ended) return;
    if (!core_.sessions.any_fencing()) release_held();
    core_.sessions.drop_fenced();
  }

  time_point next_tick() const noexcept { return state_ == state::ended ? never : next_tick_; }

  void tick() noexcept {
    if (state_ == state::ended) return;
    next_tick_ = core_.now + liveness_.heartbeat();
    sender_.tick();
    receiver_.tick();
    initiator_.tick();
    grants_.tick();
    core_.sessions.tick(liveness_.heartbeat());
    check_liveness();
    wake();
  }

 private:
  /// How long a channel whose peer has closed waits to see that its acknowledgement got through.
  static constexpr duration linger = std::chrono::seconds(1);
  /// The most bytes of control frames that may wait for room in the stream. More means that the
  /// peer provokes replies and does not acknowledge them.
  static constexpr std::size_t max_overflow = std::size_t{64} << 20;

  static bool is_receive(const request_params& entry) noexcept {
    return entry.what == request_params::kind::recv || entry.what == request_params::kind::probe;
  }

  void make_progress() {
    if (state_ == state::open) sender_.pump();
    core_.stripes.pump();
    if (!deferred_.empty() || core_.stream.is_crowded()) core_.sessions.prompt();
    for (const auto& each : core_.sessions.all()) {
      each->transmit();
      each->flush();
    }
    if (state_ != state::open || !deferred_.empty() || liveness_.has_exited())
      check_flushes_and_end();
    if (next_tick_ > core_.now + session_set::tick_period && needs_fast_ticks()) {
      next_tick_ = core_.now + session_set::tick_period;
    }
  }

  bool needs_fast_ticks() const noexcept {
    return core_.sessions.any_waiting() || sender_.awaits_peer() || receiver_.awaits_peer() ||
           initiator_.awaits_peer() || grants_.needs_ticks() || liveness_.has_exited();
  }

  void release_held() {
    while (request* entry = core_.requests.next_held()) {
      const bool interrupted =
          is_receive(*entry) && entry->outcome == errc::cancelled && !entry->cancelled;
      if (!interrupted) {
        core_.requests.complete(*entry, entry->outcome);
      } else if (state_ == state::ended && !has_message_for(*entry)) {
        core_.requests.complete(*entry, failure_);
      } else {
        receiver_.resume(*entry);
      }
    }
  }

  void await_acknowledgements(request& flush) {
    flush.flush_segments = core_.stream.flush_segments();
    flush.where = request::stage::waiting;
    deferred_.push_back(flush);
  }

  void begin_close(request& close) {
    state_ = state::closing;
    closed_here_ = true;
    close_deadline_ = core_.now + liveness_.timeout();
    deferred_.push_back(close);
    // Cancel the newest request first. Otherwise a cancelled receive could pass its message to a
    // later receive, and complete that one.
    std::vector<request*> pending;
    for (request& entry : core_.requests.all()) pending.push_back(&entry);
    for (auto entry = pending.rbegin(); entry != pending.rend(); ++entry) {
      if (*entry != &close) cancel(**entry);
    }
    grants_.close_all();
    core_.stream.put(frame::close{});
  }

  /// Messages that had arrived whole can still be received when the channel is no longer open.
  bool has_message_for(const request& entry) noexcept {
    return is_receive(entry) && !closed_here_ && receiver_.skip_to_whole(entry.key);
  }

  void submit_when_not_open(request& entry) {
    if (has_message_for(entry)) return receiver_.submit(entry);
    if (state_ != state::ended && entry.what == request_params::kind::revoke)
      return grants_.revoke(entry);
    if (state_ != state::ended) return deferred_.push_back(entry);
    core_.requests.hold(entry, outcome_at_end(entry, failure_));
  }

  void check_flushes_and_end() {
    for (request& entry : deferred_) {
      const bool is_flush =
          entry.what == request_params::kind::flush && entry.where == request::stage::waiting;
      if (!is_flush || !core_.stream.acknowledged(entry.flush_segments)) continue;
      deferred_.erase(entry);
      core_.requests.complete(entry, success);
    }
    const bool peer_gone = liveness_.has_exited() && !core_.sessions.any_open();
    // This also applies when both sides closed at once, or each would wait for the other to
    // disconnect.
    if (state_ != state::ended && closed_here_ && core_.stream.drained()) {
      end(errc::closed, "it was closed");
    } else if (state_ == state::peer_closed &&
               (liveness_.has_exited() || !core_.sessions.any_open())) {
      end_for_peer("");
    } else if (peer_gone) {
      end_for_peer(exit_cause);
    }
  }

  void check_liveness() noexcept {
    bool has_data_lane = false;
    for (const auto& each : core_.sessions.all()) {
      if (each->arrived() > 0) liveness_.heard(each->last_heard());
      has_data_lane |= takes_data(*each);
    }
    switch (liveness_.check(core_.now, has_data_lane)) {
      case liveness::verdict::alive: break;
      case liveness::verdict::redial: core_.sessions.fail_all("every lane is silent"); break;
      case liveness::verdict::gone: return end_for_peer(exit_cause);
      case liveness::verdict::silent:
        return end_for_peer(
            concat("nothing was heard from it for ", liveness_.timeout(),
                   ". Check its process and its cables, or raise USBRDMA_PEER_TIMEOUT_MS"));
      case liveness::verdict::laneless:
        return end_for_peer(concat("no lane to it could carry data for ", liveness_.timeout(),
                                   ". Check the cables"));
    }
    if (core_.now < close_deadline_) return;
    if (state_ == state::peer_closed) return end_for_peer("");
    end(errc::timed_out,
        concat("its loop did not acknowledge the close within ", liveness_.timeout()));
  }

  void end_for_peer(std::string_view cause) noexcept {
    if (state_ == state::peer_closed) return end(errc::closed, "the peer closed the channel");
    end(errc::peer_lost, cause);
  }

  errc outcome_at_end(const request& entry, errc failure) const noexcept {
    if (entry.what == request_params::kind::revoke) return success;
    if (entry.cancelled) return errc::cancelled;
    const bool flushed = core_.stream.acknowledged(core_.stream.flush_segments());
    if (entry.what == request_params::kind::flush && flushed && failure == errc::closed)
      return success;
    if (entry.what != request_params::kind::close) return failure;
    // If the peer acknowledged all our messages before it left, our close has succeeded.
    const bool in_order =
        failure == errc::closed || (failure == errc::peer_lost && flushed && closed_here_);
    return in_order ? success : failure;
  }

  /// Ends the channel and fails its requests. Afterwards only the receiver's complete messages are
  /// used, so the other state is not cleaned up.
  void end(errc failure, std::string_view cause) noexcept {
    if (state_ == state::ended) return;
    state_ = state::ended;
    failure_ = failure;
    cause_ = cause;
    core_.sessions.fail_all(cause);
    grants_.clear();
    for (request& entry : core_.requests.all()) {
      if (entry.where == request::stage::fencing) continue;
      errc outcome = outcome_at_end(entry, failure);
      if (entry.where == request::stage::fresh || entry.what == request_params::kind::flush) {
        deferred_.erase(entry);
      } else if (entry.what == request_params::kind::send) {
        if (sender_.drop(entry)) outcome = success;
      } else if (is_receive(entry)) {
        if (receiver_.drop(entry)) outcome = errc::cancelled;  // `release_held` tries it again.
      }
      core_.requests.hold(entry, outcome);
    }
    host_->on_end();
    wake();
  }

  void on_frame(frame_kind kind, const_bytes body) {
    expect(state_ != state::peer_closed, "frame after the close");
    expect(core_.stream.overflow() <= max_overflow, "count of unacknowledged frames");
    switch (kind) {
      case frame_kind::message: {
        const auto header = take<frame::message>(body, "message frame");
        return receiver_.on(header, body);
      }
      case frame_kind::accept: {
        const auto header = take<frame::accept>(body, "accept frame");
        return sender_.on(header, body);
      }
      case frame_kind::note: take<frame::note>(body, "note frame"); return host_->on_note(body);
      case frame_kind::offer: return receiver_.on(take<frame::offer>(body, "offer frame"));
      case frame_kind::withdraw: return receiver_.on(take<frame::withdraw>(body, "withdraw frame"));
      case frame_kind::stopped: return receiver_.on(take<frame::stopped>(body, "stopped frame"));
      case frame_kind::blocked: return receiver_.on(take<frame::blocked>(body, "blocked frame"));
      case frame_kind::done: return sender_.on(take<frame::done>(body, "done frame"));
      case frame_kind::stop: return sender_.on(take<frame::stop>(body, "stop frame"));
      case frame_kind::credit: return sender_.on(take<frame::credit>(body, "credit frame"));
      case frame_kind::want: return sender_.on(take<frame::want>(body, "want frame"));
      case frame_kind::key: return initiator_.on(take<frame::key>(body, "key frame"));
      case frame_kind::revoke: return initiator_.on(take<frame::revoke>(body, "revoke frame"));
      case frame_kind::revoked: return grants_.on(take<frame::revoked>(body, "revoked frame"));
      case frame_kind::close:
        state_ = state::peer_closed;
        close_deadline_ = std::min(close_deadline_, core_.now + linger);
        for (const auto& each : core_.sessions.all()) each->owe_ack();
        return;
    }
    expect(false, "frame kind");
  }

  auto frame_reader() {
    return [this](frame_kind kind, const_bytes body) { on_frame(kind, body); };
  }

  bytes destination(lane_session& from, const packet_header& header) override {
    switch (header.kind) {
      case packet_kind::segment: return incoming_.place_for(header);
      case packet_kind::chunk: return receiver_.destination(header);
      case packet_kind::write: return grants_.memory_for(header, access::write);
      case packet_kind::reply: return striper::destination(from, header);
      default: expect(false, "size of a packet without a payload"); return {};
    }
  }

  bool on_whole_segment(lane_session& from, const packet_header& header,
                        const_bytes payload) override {
    if (!incoming_.try_read(header, payload, frame_reader())) return false;
    from.bytes_received += header.size;
    core_.stripes.note_segment_on(from);
    return true;
  }

  void on_packet(lane_session& from, const packet_header& header, bool kept) override {
    if (header.kind != packet_kind::read && header.kind != packet_kind::reply)
      from.bytes_received += header.size;
    switch (header.kind) {
      case packet_kind::ack: return;
      case packet_kind::segment:
        core_.stripes.note_segment_on(from);
        return incoming_.on_landed(header, frame_reader());
      case packet_kind::chunk:
      case packet_kind::placed: return receiver_.on_chunk(header, kept);
      case packet_kind::write: return grant_table::on_write(from, kept);
      case packet_kind::denied: return core_.stripes.on_denied(from, header);
      case packet_kind::read: return grants_.on_read(from, header);
      case packet_kind::reply: return core_.stripes.on_reply(from, header);
      case packet_kind::fenced: return core_.sessions.on_fenced_packet(from, header);
    }
  }

  void on_written(const packet& sent) override {
    if (sent.header.kind == packet_kind::segment) core_.stream.on_written(sent.header.id);
  }

  void on_acknowledged(lane_session& over, const packet& sent) override {
    if (sent.header.kind == packet_kind::segment)
      return core_.stream.on_acknowledged(sent.header.id);
    core_.stripes.on_acknowledged(over, sent);
  }

  void on_direct_complete(lane_session& over, fragment& part) override {
    core_.stripes.on_direct_complete(over, part);
  }

  void on_violation(const char* field) noexcept override {
    end(errc::protocol_error, concat("it sent a bad ", field));
  }

  void on_failure(lane_session& which, const lane_failure& why) noexcept override {
    core_.sessions.fail(which, why);
  }
  bool serves_writes() const noexcept override { return grants_.serves_writes(); }
  void wake() noexcept override { host_->wake(); }

  void on_session_up(lane_session& which) override {
    grants_.on_session_up(which);
    host_->on_session_up(which);
  }

  void on_session_down(lane_session& which, const lane_failure& why) noexcept override {
    if (which.arrived() > 0) liveness_.heard(which.last_heard());
    grants_.on_session_down(which);
    host_->on_session_down(which, why);
  }

  void on_session_settled(lane_session& which, std::uint64_t count) override {
    core_.stripes.on_session_settled(which, count);
  }

  static constexpr std::string_view exit_cause =
      "its process ended, or it dropped the channel without closing it";

  engine_host* host_;
  engine_core core_;
  incoming_stream incoming_;
  sender sender_{core_};
  receiver receiver_{core_};
  initiator initiator_{core_};
  grant_table grants_;
  liveness liveness_;

  state state_ = state::open;
  errc failure_ = success;
  std::string cause_;
  bool closed_here_ = false;
  list<request, request> deferred_;  // Flushes, and whatever waits for the channel's end.
  time_point close_deadline_ = never;
  time_point next_tick_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
