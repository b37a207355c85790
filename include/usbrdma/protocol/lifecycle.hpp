#pragma once

// How a channel ends, by a close or a lost peer, and what then becomes of its requests.

#include <string>
#include <string_view>

#include <usbrdma/core/detail/text.hpp>
#include <usbrdma/protocol/engine_host.hpp>
#include <usbrdma/protocol/engine_parts.hpp>
#include <usbrdma/protocol/reliability/liveness.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Takes a channel from open to ended, and keeps the requests that wait for that or for a flush.
class lifecycle : immovable {
 public:
  enum class state : std::uint8_t {
    open,
    closing,      // Our close frame is not yet acknowledged.
    peer_closed,  // The peer's close frame has come, and the acknowledgement is on its way.
    ended,
  };

  lifecycle(engine_host& host, engine_parts& parts, const liveness& peer)
      : host_(&host), parts_(&parts), liveness_(peer) {}

  state status() const noexcept { return state_; }

  /// Why the channel ended, which is what every later request fails with.
  errc failure() const noexcept { return failure_; }
  const std::string& cause() const noexcept { return cause_; }

  /// Whether it was closed or reset, and has not failed. If the peer acknowledged all our messages
  /// before it left, our close has succeeded.
  bool has_ended_in_order() const noexcept {
    return failure_ == errc::closed ||
           (failure_ == errc::peer_lost && closed_here_ && is_flushed());
  }

  bool peer_has_left() const noexcept {
    return liveness_.has_exited() || state_ == state::peer_closed ||
           (failure_ == errc::closed && !closed_here_);
  }

  liveness& peer() noexcept { return liveness_; }
  const liveness& peer() const noexcept { return liveness_; }

  void extend_close_while_unflushed() noexcept { extends_close_ = true; }

  /// Whether a request waits for acknowledgements, or for the end.
  bool has_deferred() const noexcept { return !deferred_.empty(); }

  void await_acknowledgements(request& flush) {
    flush.flush_segments = parts_->stream.flush_segments();
    flush.where = request::stage::waiting;
    deferred_.push_back(flush);
  }

  /// The engine then cancels what is pending, and sends the close frame.
  void begin_close(request& close) {
    state_ = state::closing;
    closed_here_ = true;
    close_deadline_ = parts_->now + liveness_.timeout();
    deferred_.push_back(close);
  }

  void on_peer_close() noexcept {
    state_ = state::peer_closed;
    close_deadline_ = std::min(close_deadline_, parts_->now + linger);
    for (const auto& each : parts_->sessions.all()) each->owe_ack();
  }

  void submit_when_not_open(request& entry) {
    if (has_message_for(entry)) return parts_->receives.submit(entry);
    if (state_ != state::ended && entry.what == request_params::kind::revoke)
      return parts_->grants.revoke(entry);
    if (state_ != state::ended) return deferred_.push_back(entry);
    parts_->requests.hold(entry, outcome_at_end(entry, failure_));
  }

  void cancel_deferred(request& entry) noexcept {
    deferred_.erase(entry);
    parts_->requests.complete(entry, errc::cancelled);
  }

  /// Completes or restarts the requests that waited for fences, once no session is fencing.
  void release_held() {
    if (parts_->sessions.any_fencing()) return;
    while (request* entry = parts_->requests.next_held()) {
      const bool interrupted =
          entry->is_receive() && entry->outcome == errc::cancelled && !entry->cancelled;
      if (!interrupted) {
        parts_->requests.complete(*entry, entry->outcome);
      } else if (state_ == state::ended && !has_message_for(*entry)) {
        parts_->requests.complete(*entry, failure_);
      } else {
        parts_->receives.resume(*entry);
      }
    }
  }

  void check_flushes_and_end() {
    if (state_ == state::open && deferred_.empty() && !liveness_.has_exited()) return;
    for (request& entry : deferred_) {
      const bool is_flush =
          entry.what == request_params::kind::flush && entry.where == request::stage::waiting;
      if (!is_flush || !parts_->stream.acknowledged(entry.flush_segments)) continue;
      deferred_.erase(entry);
      parts_->requests.complete(entry, success);
    }
    const bool peer_gone = liveness_.has_exited() && !parts_->sessions.any_open();
    // This also applies when both sides closed at once, or each would wait for the other to
    // disconnect.
    if (state_ != state::ended && closed_here_ && parts_->stream.drained()) {
      end(errc::closed, "it was closed");
    } else if (state_ == state::peer_closed &&
               (liveness_.has_exited() || !parts_->sessions.any_open())) {
      end_for_peer("");
    } else if (peer_gone) {
      end_for_peer(exit_cause);
    }
  }

  void check_liveness() noexcept {
    bool has_data_lane = false;
    for (const auto& each : parts_->sessions.all()) {
      if (each->arrived() > 0) liveness_.heard(each->last_heard());
      has_data_lane |= each->takes_data();
    }
    switch (liveness_.check(parts_->now, has_data_lane)) {
      case liveness::verdict::alive: break;
      case liveness::verdict::suspect: parts_->sessions.fail_unreachable(silence_cause); break;
      case liveness::verdict::redial: parts_->sessions.fail_all(silence_cause); break;
      case liveness::verdict::gone: return end_for_peer(exit_cause);
      case liveness::verdict::silent:
        return end_for_peer(
            concat("nothing was heard from it for ", liveness_.timeout(),
                   ". Check its process and its cables, or raise USBRDMA_PEER_TIMEOUT_MS"));
      case liveness::verdict::laneless:
        return end_for_peer(concat("no lane to it could carry data for ", liveness_.timeout(),
                                   ". Check the cables"));
    }
    if (state_ == state::closing && extends_close_ && !is_flushed())
      close_deadline_ = parts_->now + liveness_.timeout();
    if (parts_->now < close_deadline_) return;
    if (state_ == state::peer_closed) return end_for_peer("");
    end(errc::timed_out,
        concat("its loop did not acknowledge the close within ", liveness_.timeout()));
  }

  void reset() noexcept {
    closed_here_ = true;
    for (request& entry : parts_->requests.all()) entry.cancelled = true;
    end(errc::closed, "it was reset");
  }

  /// Ends the channel and fails its requests. Afterwards only the receiver's complete messages are
  /// used, so the other state is not cleaned up.
  void end(errc failure, std::string_view cause) noexcept {
    if (state_ == state::ended) return;
    state_ = state::ended;
    failure_ = failure;
    cause_ = cause;
    parts_->sessions.fail_all(cause);
    parts_->grants.clear();
    for (request& entry : parts_->requests.all()) {
      if (entry.where == request::stage::fencing) continue;
      errc outcome = outcome_at_end(entry, failure);
      if (entry.where == request::stage::fresh || entry.what == request_params::kind::flush) {
        deferred_.erase(entry);
      } else if (entry.what == request_params::kind::send) {
        if (parts_->sends.drop(entry)) outcome = success;
      } else if (entry.is_receive()) {
        // `release_held` tries such a receive again.
        if (parts_->receives.drop(entry)) outcome = errc::cancelled;
      }
      parts_->requests.hold(entry, outcome);
    }
    host_->on_end();
    host_->wake();
  }

 private:
  /// How long a channel whose peer has closed waits to see that its acknowledgement got through.
  static constexpr duration linger = std::chrono::seconds(1);
  static constexpr std::string_view silence_cause = "every lane is silent";
  static constexpr std::string_view exit_cause =
      "its process ended, or it dropped the channel without closing it";

  bool is_flushed() const noexcept {
    return parts_->stream.acknowledged(parts_->stream.flush_segments());
  }

  /// Messages that had arrived whole can still be received when the channel is no longer open.
  bool has_message_for(const request& entry) noexcept {
    return entry.is_receive() && !closed_here_ && parts_->receives.skip_to_whole(entry);
  }

  void end_for_peer(std::string_view cause) noexcept {
    if (state_ == state::peer_closed) return end(errc::closed, "the peer closed the channel");
    end(errc::peer_lost, cause);
  }

  errc outcome_at_end(const request& entry, errc failure) const noexcept {
    if (entry.what == request_params::kind::revoke) return success;
    if (entry.cancelled) return errc::cancelled;
    if (entry.what == request_params::kind::flush && is_flushed() && failure == errc::closed)
      return success;
    return entry.what == request_params::kind::close && has_ended_in_order() ? success : failure;
  }

  engine_host* host_;
  engine_parts* parts_;
  liveness liveness_;
  state state_ = state::open;
  errc failure_ = success;
  std::string cause_;
  bool closed_here_ = false;
  bool extends_close_ = false;
  list<request, request> deferred_;  // Flushes, and whatever waits for the channel's end.
  time_point close_deadline_ = never;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
