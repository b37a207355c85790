#pragma once

// The protocol engine as its host sees it: lanes, requests and the time go in here.

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <usbrdma/protocol/dispatcher.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// One end of a channel, as a plain state machine: it makes no system call, reads no clock and
/// knows no coroutine. Its host gives it lanes, requests and the time, calls `pump` when woken, and
/// calls `tick` at `next_tick`.
class engine : immovable {
 public:
  using state = lifecycle::state;

  enum class side : std::uint8_t { local, peer };

  struct settings {
    duration peer_timeout;
    duration heartbeat;
    std::uint64_t first_grant;
    std::uint64_t features = feature::all;  // Those that both ends have.
  };

  /// The host keeps `now` and `absence` current. `absence` is zero, except while the host catches
  /// up with what happened when its loop was away, and then it is for how long that was.
  engine(engine_host& host, const time_point& now, const duration& absence, const settings& chosen)
      : host_(&host),
        dispatcher_(host, parts_, lifecycle_),
        parts_(dispatcher_, now, absence, chosen.first_grant, chosen.features),
        lifecycle_(host, parts_, liveness(chosen.peer_timeout, chosen.heartbeat, now)),
        next_tick_(now + chosen.heartbeat) {}

  ~engine() { ensure(parts_.requests.all().empty(), "an engine outlives its requests"); }

  state status() const noexcept { return lifecycle_.status(); }
  errc failure() const noexcept { return lifecycle_.failure(); }
  const std::string& cause() const noexcept { return lifecycle_.cause(); }
  bool has_ended_in_order() const noexcept { return lifecycle_.has_ended_in_order(); }
  bool peer_has_left() const noexcept { return lifecycle_.peer_has_left(); }
  bool has(std::uint64_t feature) const noexcept { return parts_.has(feature); }
  const session_set& sessions() const noexcept { return parts_.sessions; }

  /// When a packet last came from the peer, as of the last tick.
  time_point last_packet() const noexcept { return lifecycle_.peer().last_packet(); }

  /// When the peer was seen to exit, or `never`.
  time_point peer_exit_seen() const noexcept { return lifecycle_.peer().exit_seen(); }

  /// For how long the peer's loop has not run, as far as its heartbeats show.
  duration peer_absence() const noexcept { return lifecycle_.peer().absence(); }
  duration peer_silence() const noexcept { return lifecycle_.peer().silence(); }
  duration peer_timeout() const noexcept { return lifecycle_.peer().timeout(); }
  bool has_requests() noexcept { return !parts_.requests.all().empty(); }

  /// A position in the stream that lies after every message sent so far.
  std::uint64_t send_position() const noexcept { return parts_.stream.flush_segments(); }
  bool is_acknowledged(std::uint64_t position) const noexcept {
    return parts_.stream.acknowledged(position);
  }

  /// Makes a close wait for as long as the peer lives and has messages yet to acknowledge.
  void extend_close_while_unflushed() noexcept { lifecycle_.extend_close_while_unflushed(); }

  /// Both sides reserve a session's id before either can attach it. False if the id is in use,
  /// there are too many sessions, or the channel has ended.
  bool reserve_session(std::uint32_t id) {
    return status() != state::ended && parts_.sessions.reserve(id);
  }
  void release_session(std::uint32_t id) noexcept { parts_.sessions.release(id); }

  /// Starts session `id` on `carrier` and takes ownership of it. False if the peer has already
  /// reported that session as fenced, or the channel has ended.
  bool attach(std::uint32_t id, std::unique_ptr<lane>& carrier, bool carries) {
    lane_session* attached =
        status() != state::ended ? parts_.sessions.attach(id, carrier) : nullptr;
    if (attached == nullptr) return false;
    attached->carry(carries);
    wake();
    return true;
  }

  void carry(std::uint32_t id, bool carries) noexcept {
    if (lane_session* which = parts_.sessions.find(id)) which->carry(carries);
    wake();
  }

  void fail_session(std::uint32_t id, std::string_view reason) noexcept {
    if (lane_session* which = parts_.sessions.find(id)) parts_.sessions.fail(*which, {reason});
  }

  void heard_heartbeat(time_point when) noexcept { lifecycle_.peer().heard_heartbeat(when); }

  /// See `liveness::vouch` and `session_set::expect_standby`.
  void vouch_for_peer(time_point when) noexcept { lifecycle_.peer().vouch(when); }
  void expect_standby() noexcept { parts_.sessions.expect_standby(); }

  /// The peer's process has ended, or has dropped the channel.
  void saw_peer_exit() noexcept {
    lifecycle_.peer().saw_exit(parts_.now);
    wake();
  }

  /// Ends the channel because the host found a note from the peer to be invalid.
  void reject(std::string_view fault) noexcept { lifecycle_.end(errc::protocol_error, fault); }

  /// Ends the channel because the host has found that no lane to the peer is of any use.
  void give_up(std::string_view cause) noexcept { lifecycle_.end(errc::peer_lost, cause); }

  /// Ends the channel because the host has learnt of a close by another way than its lanes.
  void end_as_closed(std::string_view cause) noexcept { lifecycle_.end(errc::closed, cause); }

  /// Acts as a close by `closer` does, except that messages in `space` go on. For the peer's side,
  /// call it only when all that the peer sent before has arrived.
  void close_all_but(std::uint32_t space, side closer) {
    if (partial_close_ || status() != state::open) return;
    partial_close_ = {space, closer};
    for (request* entry : newest_first()) {
      if (!is_shut_out(*entry)) continue;
      entry->is_orphaned = closer == side::peer && !entry->cancelled;
      cancel(*entry);
    }
    parts_.grants.close_all();
    wake();
  }

  /// The side that has called for `close_all_but`, if one has.
  std::optional<side> partly_closed_by() const noexcept {
    return partial_close_ ? std::optional(partial_close_->closer) : std::nullopt;
  }

  void send_note(const_bytes note) {
    ensure(note.size() <= limits::eager_message, "a note fits a segment");
    parts_.stream.put(frame::note{}, note);
    wake();
  }

  /// The request may complete before this returns.
  void submit(request& entry) {
    parts_.requests.admit(entry);
    wake();
    if (is_in_closed_space(entry)) return parts_.requests.complete(entry, errc::closed);
    if (status() != state::open) return lifecycle_.submit_when_not_open(entry);
    if (is_shut_out(entry) && !has_last_message_for(entry))
      return parts_.requests.complete(entry, errc::closed);
    switch (entry.what) {
      case request_params::kind::send:
        parts_.receives.piggyback_credit();
        return parts_.sends.submit(entry);
      case request_params::kind::recv:
      case request_params::kind::probe: return parts_.receives.submit(entry);
      case request_params::kind::write:
      case request_params::kind::read: return parts_.one_sided.submit(entry);
      case request_params::kind::revoke: return parts_.grants.revoke(entry);
      case request_params::kind::flush: return lifecycle_.await_acknowledgements(entry);
      case request_params::kind::close: return begin_close(entry);
    }
  }

  /// The request completes within the cancellation grace, plus the time that a fence takes.
  void cancel(request& entry) {
    if (!entry.list_node<in_engine>::linked()) return;
    if (std::exchange(entry.cancelled, true) || entry.where == request::stage::fencing) return;
    wake();
    if (entry.what == request_params::kind::close)
      return lifecycle_.end(errc::closed, "it was reset");
    if (entry.what == request_params::kind::revoke) return;
    if (entry.what == request_params::kind::flush || entry.where == request::stage::fresh)
      return lifecycle_.cancel_deferred(entry);
    if (entry.what == request_params::kind::send) return parts_.sends.cancel(entry);
    if (entry.is_receive()) return parts_.receives.cancel(entry);
    parts_.one_sided.cancel(entry);
  }

  /// From now on a send, receive or probe in `space` fails with `errc::closed`, and a message that
  /// no pending receive takes is dropped, which gives back its credit. Pending requests go on.
  void close_space(std::uint32_t space) {
    parts_.receives.close_space(space);
    wake();
  }

  bool is_in_closed_space(const request& entry) const noexcept {
    const request_params& message = entry.notice != nullptr ? *entry.notice : entry;
    return (message.what == request_params::kind::send || message.is_receive()) &&
           parts_.receives.is_closed(message.key.space);
  }

  /// Returns the grant's id. On a channel that is not open the id is 0, which grants no access.
  std::uint64_t expose(bytes memory, access rights) {
    wake();
    return status() == state::open ? parts_.grants.expose(memory, rights) : 0;
  }

  /// Revokes a grant before it returns, which may block, and may fence sessions so that their lanes
  /// have to rejoin.
  void evict(std::uint64_t grant) noexcept {
    parts_.grants.force(grant);
    parts_.sessions.await_fences();
    wake();
  }

  /// Ends the channel and every request before it returns, which may block.
  void reset() noexcept {
    lifecycle_.reset();
    parts_.sessions.await_fences();
    pump();
  }

  void pump() noexcept {
    if (status() != state::ended) parts_.sessions.advance();
    if (parts_.requests.holds_any()) lifecycle_.release_held();
    if (status() != state::ended) make_progress();
    if (status() != state::ended) return;
    lifecycle_.release_held();
    parts_.sessions.drop_fenced();
  }

  time_point next_tick() const noexcept { return status() == state::ended ? never : next_tick_; }

  void tick() noexcept {
    if (status() == state::ended) return;
    next_tick_ = parts_.now + lifecycle_.peer().heartbeat();
    parts_.sends.tick();
    parts_.receives.tick();
    parts_.one_sided.tick();
    parts_.grants.tick();
    parts_.sessions.tick(lifecycle_.peer().heartbeat());
    lifecycle_.check_liveness();
    wake();
  }

 private:
  struct partial_close {
    std::uint32_t open_space;
    side closer;
  };

  void wake() noexcept { host_->wake(); }

  bool is_shut_out(const request& entry) const noexcept {
    return partial_close_ && entry.what < request_params::kind::flush &&
           entry.key.space != partial_close_->open_space;
  }

  bool has_last_message_for(const request& entry) noexcept {
    return partly_closed_by() == side::peer && entry.is_receive() &&
           parts_.receives.skip_to_whole(entry);
  }

  /// The order in which to cancel. Otherwise a cancelled receive could pass its message to a later
  /// receive, and complete that one.
  std::vector<request*> newest_first() {
    std::vector<request*> pending;
    for (request& entry : parts_.requests.all()) pending.push_back(&entry);
    return {pending.rbegin(), pending.rend()};
  }

  void make_progress() {
    if (status() == state::open) parts_.sends.pump();
    parts_.stripes.pump();
    if (lifecycle_.has_deferred() || parts_.stream.is_crowded()) parts_.sessions.prompt();
    for (const auto& each : parts_.sessions.all()) {
      each->transmit();
      each->flush();
    }
    lifecycle_.check_flushes_and_end();
    if (next_tick_ > parts_.now + tick_period && needs_fast_ticks()) {
      next_tick_ = parts_.now + tick_period;
    }
  }

  bool needs_fast_ticks() noexcept {
    return parts_.sessions.any_waiting() || parts_.sends.awaits_peer() ||
           parts_.receives.awaits_peer() || parts_.one_sided.awaits_peer() ||
           parts_.grants.needs_ticks() || lifecycle_.peer().has_exited();
  }

  void begin_close(request& close) {
    lifecycle_.begin_close(close);
    for (request* entry : newest_first()) {
      if (entry != &close) cancel(*entry);
    }
    parts_.grants.close_all();
    parts_.stream.put(frame::close{});
  }

  engine_host* host_;
  dispatcher dispatcher_;
  engine_parts parts_;
  lifecycle lifecycle_;
  time_point next_tick_;
  std::optional<partial_close> partial_close_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
