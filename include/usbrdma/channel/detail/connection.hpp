#pragma once

// The state behind a `channel`: its engine, its lanes and its heartbeat connections.

#include <memory>
#include <optional>
#include <string>

#include <usbrdma/channel/detail/heartbeat/absence_warning.hpp>
#include <usbrdma/channel/detail/heartbeat/set.hpp>
#include <usbrdma/channel/detail/heartbeat/silence_warning.hpp>
#include <usbrdma/channel/detail/lane_table.hpp>
#include <usbrdma/channel/detail/setup/handshake.hpp>
#include <usbrdma/channel/detail/stall_detector.hpp>
#include <usbrdma/channel/detail/status/publisher.hpp>
#include <usbrdma/io/detail/loop/posted_call.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Returns a pointer to `object` with a separate reference count. When its last copy goes, `finish`
/// runs under the loop's lock, although background tasks may keep the object a little longer.
template <class T, class Finish>
std::shared_ptr<T> share_until(std::shared_ptr<T> object, Finish finish) {
  T* pointer = object.get();
  return {pointer, [kept = std::move(object), finish](T* last) mutable {
            const loop_guard guard(last->loop().lock());
            finish(*last);
            kept.reset();
          }};
}

/// Watches a channel for a group that can relay its traffic.
class channel_watcher {
 public:
  /// A session has come or gone, or the channel has ended. This must not call the engine.
  virtual void on_change() noexcept = 0;
  /// Called before each of the engine's ticks.
  virtual void on_tick() noexcept = 0;
  /// The channel, which has ended, is being destroyed.
  virtual void on_destroyed() noexcept = 0;
  /// The cut in the group that keeps the peer from being reached, in words. Empty if there is none.
  virtual std::string describe_cut() const = 0;

 protected:
  ~channel_watcher() = default;
};

/// Holds a channel's parts, and passes on to them what the engine reports.
class connection final : public std::enable_shared_from_this<connection>, ticked_engine_host {
 public:
  connection(event_loop& loop, channel_settings chosen, const session_token& token,
             const identity& peer, std::uint64_t features, std::string_view address)
      : settings_(std::move(chosen)),
        token_(token),
        peer_id_(peer.id),
        peer_name_(concat(printable(peer.id), " (", address, ")")),
        stop_(loop.make_background_stop()),
        status_(loop, settings_.id, peer.id, address, heartbeat_period(peer)),
        driver_(loop, *this,
                {settings_.peer_timeout, heartbeat_period(peer), random_value<std::uint64_t>(),
                 features}),
        heartbeats_(driver_, changed_, liveness_key(token, settings_.key.get()),
                    heartbeat_period(peer), std::max(settings_.peer_timeout, peer.peer_timeout)) {}

  ~connection() {
    reset();
    if (watcher_) watcher_->on_destroyed();
  }

  /// A reference whose last copy resets the channel.
  std::shared_ptr<connection> make_owner() {
    return share_until(shared_from_this(), [](connection& last) { last.reset(); });
  }

  event_loop& loop() const noexcept { return driver_.loop(); }
  engine& protocol() noexcept { return driver_.protocol(); }
  heartbeat_set& heartbeats() noexcept { return heartbeats_; }
  lane_table& lanes() noexcept { return lanes_; }
  const channel_settings& settings() const noexcept { return settings_; }
  const session_token& token() const noexcept { return token_; }
  const std::string& peer_id() const noexcept { return peer_id_; }
  const std::string& peer_name() const noexcept { return peer_name_; }
  bool has_ended() const noexcept { return driver_.protocol().status() == engine::state::ended; }

  /// Notified when a lane or a heartbeat connection comes or goes, a note arrives, or the channel
  /// ends.
  signal& changed() noexcept { return changed_; }

  /// Runs housekeeping until the channel ends.
  void spawn(task<> work) { loop().spawn_background(std::move(work), stop_); }

  /// Keeps `something` until the channel ends.
  void keep(std::shared_ptr<void> something) { kept_ = std::move(something); }

  void set_watcher(std::shared_ptr<channel_watcher> watcher) {
    watcher_ = std::move(watcher);
    publish_status();
  }

  std::string describe_cut() const { return watcher_ ? watcher_->describe_cut() : ""; }

  /// Whether it has no lane of its own, and relies on other ranks.
  bool needs_relay() const noexcept { return watcher_ && !lanes_.any_carries(); }

  /// The handshake is over: from now on the peer timeout applies, and lane events are reported.
  void establish() noexcept {
    driver_.establish();
    if (!has_ended()) status_.start();
    publish_status();
  }

  void reset() noexcept { protocol().reset(); }

  /// Adds a lane whose session was reserved. Throws if the peer has fenced that session, a newer
  /// one has replaced it, or the channel has ended.
  void attach(std::uint32_t session_id, std::unique_ptr<lane> carrier, const pairing& ends,
              bool may_carry, const std::string& far_name) {
    lane_record& record = lanes_.record_for(ends);
    if (session_id <= record.session_id || !protocol().attach(session_id, carrier, false)) {
      throw error(errc::closed, "the lane was given up while it opened");
    }
    if (record.session_id != 0)
      protocol().fail_session(record.session_id, "the peer has replaced it");
    record.info.peer_name = far_name;
    record.ends = ends;
    record.session_id = session_id;
    record.may_carry = may_carry;
  }

  /// What may be keeping lanes from opening, for the error if the peer is lost before one does.
  void suspect(std::string obstacle) noexcept { obstacle_ = std::move(obstacle); }
  const std::string& obstacle() const noexcept { return obstacle_; }

  std::optional<std::string> take_note() noexcept { return std::exchange(note_, {}); }

 private:
  /// A sixteenth of the shorter peer timeout, and at most a second.
  duration heartbeat_period(const identity& peer) const noexcept {
    const duration shorter = std::min(settings_.peer_timeout, peer.peer_timeout);
    return std::min<duration>(shorter / 16, std::chrono::seconds(1));
  }

  void wake() noexcept override { driver_.request_pump(); }
  void wake_lazily() noexcept override { driver_.request_lazy_pump(); }

  void on_tick() noexcept override {
    if (has_ended()) return;
    heartbeats_.on_tick();
    absence_warning_.check(protocol(), peer_name_);
    // A relayed channel is silent while it is unused, and its links have warnings of their own.
    if (!lanes_.all().empty())
      silence_warning_.check(protocol().peer_silence(), settings_.peer_timeout, peer_name_);
    stalls_.check(protocol(), loop().now());
    if (watcher_) watcher_->on_tick();
  }

  void after_tick() noexcept override {
    if (status_.is_due()) publish_status();
  }

  void publish_status() noexcept { status_.publish(protocol(), lanes_, needs_relay()); }

  void on_session_up(const lane_session& which) noexcept override {
    if (watcher_) watcher_->on_change();
    lane_record* record = lanes_.find(which.id());
    if (record == nullptr) return;
    record->proven = true;
    obstacle_.clear();
    stalls_.on_session_up(loop().now());
    log_up(*record);
    if (std::exchange(record->has_been_up, true)) ++record->info.recoveries;
    update_states("");
  }

  /// Whoever has read that a lane is down also reads that it is back. A cable may come back under
  /// another name, so any lane that comes up answers a warning.
  void log_up(lane_record& record) {
    const bool answers_warning = record.may_carry && unanswered_warnings_ > 0;
    if (answers_warning) --unanswered_warnings_;
    const time_point since = std::exchange(record.warned_down, never);
    if (since != never) {
      const duration outage = std::chrono::ceil<std::chrono::milliseconds>(loop().now() - since);
      return log(log_level::warn, "lane ", record.info.name, " to ", peer_name_,
                 " is up again after ", outage);
    }
    log(answers_warning ? log_level::warn : log_level::info, "lane ", record.info.name, " to ",
        peer_name_, " is up");
  }

  void on_session_down(const lane_session& which, const lane_failure& why) noexcept override {
    if (watcher_) watcher_->on_change();
    lane_record* record = lanes_.find(which.id());
    if (record == nullptr) return;
    record->session_id = 0;
    if (std::exchange(record->proven, false)) {
      lane_table::add_session_stats(record->info, which);
      stalls_.on_session_down(which, protocol().sessions(), loop().now());
      // A reset gets no warning: a peer that exits resets its lanes, and pending operations report
      // the exit.
      const bool deserves_warning = protocol().status() == engine::state::open &&
                                    record->may_carry &&
                                    why.cause != lane_failure::kind::peer_reset;
      log(deserves_warning ? log_level::warn : log_level::debug, "lane ", record->info.name, " to ",
          peer_name_, " is down: ", why.text);
      if (deserves_warning) {
        record->warned_down = loop().now();
        ++unanswered_warnings_;
      }
    }
    update_states(why.text);
    heartbeats_.check_for_exit();
  }

  /// `fault` is why a lane has gone down, if one has.
  void update_states(std::string_view fault) noexcept {
    for (lane_record& record : lanes_.all()) {
      const lane_state state = lanes_.state_for(record);
      if (std::exchange(record.info.state, state) == state) continue;
      protocol().carry(record.session_id, record.may_carry && state == lane_state::up);
      if (record.may_carry) report(record, state == lane_state::down ? fault : "");
    }
    if (!has_ended()) publish_status();
    changed_.notify_all();
  }

  /// The user's callback runs from the ready queue, where it may do anything.
  void report(const lane_record& record, std::string_view fault) {
    if (!driver_.is_established() || protocol().status() != engine::state::open) return;
    status_.add_event(record.info.name, record.info.state, fault);
    if (!settings_.on_lane_event) return;
    auto call = [self = shared_from_this(),
                 event = lane_table::describe(record, protocol().sessions())] {
      if (!self->has_ended()) self->settings_.on_lane_event(event);
    };
    loop().schedule(*new posted_call(std::move(call), "on_lane_event threw"));
  }

  void on_note(const_bytes note) noexcept override {
    note_.emplace(reinterpret_cast<const char*>(note.data()), note.size());
    changed_.notify_all();
  }

  void on_end() noexcept override {
    log(log_level::debug, "the channel to ", peer_name_, " has ended: ", protocol().cause());
    if (!protocol().has_ended_in_order())
      status_.add_event("", lane_state::down, protocol().cause());
    status_.stop();
    stop_->cancel();
    heartbeats_.end();
    kept_.reset();
    if (watcher_) watcher_->on_change();
    changed_.notify_all();
  }

  channel_settings settings_;
  session_token token_;
  std::string peer_id_;
  std::string peer_name_;
  std::shared_ptr<cancel_source> stop_;
  status_publisher status_;
  signal changed_;
  lane_table lanes_;
  std::shared_ptr<void> kept_;
  std::optional<std::string> note_;
  absence_warning absence_warning_{settings_.peer_timeout};
  silence_warning silence_warning_;
  std::size_t unanswered_warnings_ = 0;  // That a lane is down.
  std::string obstacle_;
  stall_detector stalls_{settings_.peer_timeout};
  std::shared_ptr<channel_watcher> watcher_;  // Before `driver_`, whose relay lanes refer to it.
  engine_driver driver_;
  heartbeat_set heartbeats_;
};

/// Holds a session's id while its handshake runs.
class session_reservation : immovable {
 public:
  session_reservation(connection& channel, std::uint32_t id)
      : engine_(&channel.protocol()), id_(id) {
    if (id == 0 || !engine_->reserve_session(id))
      throw error(errc::limit_exceeded, "the channel takes no such lane now");
  }

  ~session_reservation() { engine_->release_session(id_); }

 private:
  engine* engine_;
  std::uint32_t id_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
