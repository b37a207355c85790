#pragma once

// The state behind a `channel`, which runs its engine on the event loop.

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <usbrdma/channel/detail/heartbeat.hpp>
#include <usbrdma/channel/detail/lane_table.hpp>
#include <usbrdma/channel/detail/setup/handshake.hpp>
#include <usbrdma/protocol/engine.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Returns a pointer to `object` with a separate reference count. When its last copy goes, `finish`
/// runs, although background tasks may keep the object itself a little longer.
template <class T, class Finish>
std::shared_ptr<T> share_until(std::shared_ptr<T> object, Finish finish) {
  T* pointer = object.get();
  return {pointer, [kept = std::move(object), finish](T* last) mutable {
            finish(*last);
            kept.reset();
          }};
}

/// The state of a channel: it ties an engine to a loop, to its lanes and to its heartbeat
/// connections.
class connection final : public std::enable_shared_from_this<connection>,
                         engine_host,
                         heartbeat_events,
                         flusher,
                         timer,
                         runnable {
 public:
  connection(event_loop& loop, channel_settings chosen, const session_token& token,
             const identity& peer, std::string_view address)
      : loop_(loop),
        settings_(std::move(chosen)),
        token_(token),
        peer_id_(peer.id),
        peer_name_(concat(printable(peer.id), " (", address, ")")),
        heartbeat_(duration(std::min(
                       {settings_.peer_timeout, peer.peer_timeout, longest_heartbeat * 16})) /
                   16),
        longer_timeout_(std::max(settings_.peer_timeout, peer.peer_timeout)),
        engine_(*this, loop.now(),
                {settings_.peer_timeout, heartbeat_, random_value<std::uint64_t>()}) {}

  ~connection() {
    reset();
    loop_->cancel_flush(*this);
    loop_->timers().clear(*this);
  }

  /// A reference whose last copy resets the channel.
  std::shared_ptr<connection> make_owner() {
    return share_until(shared_from_this(), [](connection& last) { last.reset(); });
  }

  event_loop& loop() const noexcept { return *loop_; }
  engine& protocol() noexcept { return engine_; }
  lane_table& lanes() noexcept { return lanes_; }
  const channel_settings& settings() const noexcept { return settings_; }
  const session_token& token() const noexcept { return token_; }
  const std::string& peer_id() const noexcept { return peer_id_; }
  const std::string& peer_name() const noexcept { return peer_name_; }
  bool peer_has_left() const noexcept { return engine_.peer_has_left(); }
  bool has_ended() const noexcept { return engine_.status() == engine::state::ended; }

  /// Notified when a lane or a heartbeat connection comes or goes, a note arrives, or the channel
  /// ends.
  signal& changed() noexcept { return changed_; }

  /// Runs housekeeping until the channel ends.
  void spawn(task<> work) { loop_->spawn_background(std::move(work), stop_); }

  /// Keeps `something` until the channel ends.
  void keep(std::shared_ptr<void> something) { kept_ = std::move(something); }

  /// The handshake is over: from now on the peer timeout applies, and lane events are reported.
  void establish() {
    established_ = true;
    wake();
  }

  void reset() noexcept { engine_.reset(); }

  /// Adds a lane whose session was reserved. Throws if the peer has fenced that session, a newer
  /// one has replaced it, or the channel has ended.
  void attach(std::uint32_t session_id, std::unique_ptr<lane> carrier, const pairing& ends,
              bool may_carry, const std::string& far_name) {
    lane_record& record = lanes_.record_for(ends);
    if (session_id <= record.session_id || !engine_.attach(session_id, carrier, false)) {
      throw error(errc::closed, "the lane was given up while it opened");
    }
    if (record.session_id != 0) engine_.fail_session(record.session_id, "the peer has replaced it");
    record.info.peer_name = far_name;
    record.ends = ends;
    record.session_id = session_id;
    record.may_carry = may_carry;
  }

  /// Adds a heartbeat connection. The result tells the caller whether it is still open.
  std::weak_ptr<const heartbeat_connection> add_heartbeat_connection(descriptor socket,
                                                                     heartbeat_thread::role use) {
    if (has_ended()) throw error(errc::closed, "the channel has ended");
    std::erase_if(heartbeat_connections_, [](const auto& entry) { return !entry->is_alive(); });
    if (heartbeat_connections_.size() == lane_table::max_lanes)
      throw error(errc::limit_exceeded, "too many heartbeat connections");
    heartbeat_connections_.push_back(std::make_shared<heartbeat_connection>(
        *loop_, std::move(socket), use, static_cast<heartbeat_events&>(*this), heartbeat_,
        longer_timeout_, heartbeat_state_));
    if (use == heartbeat_thread::role::active) had_active_heartbeat_ = true;
    return heartbeat_connections_.back();
  }

  bool has_active_heartbeat() const noexcept {
    return std::any_of(heartbeat_connections_.begin(), heartbeat_connections_.end(),
                       [](const auto& entry) { return entry->is_alive() && !entry->is_standby(); });
  }

  /// The peer's process has answered a new connection, and does not know this channel.
  void on_unknown_to_peer() noexcept {
    if (has_lost_all_connections()) engine_.saw_peer_exit();
  }

  std::optional<std::string> take_note() noexcept { return std::exchange(note_, {}); }

 private:
  static constexpr std::chrono::milliseconds longest_heartbeat{1000};

  void wake() noexcept override { loop_->request_flush(*this); }

  void flush() noexcept override {
    engine_.pump();
    const time_point due = engine_.next_tick();
    if (established_ && due != never && (!pending() || due < deadline()))
      loop_->timers().set(*this, due);
  }

  void on_expiry() noexcept override {
    heartbeat_state_.last_tick.store(loop_->now(), std::memory_order_relaxed);
    engine_.tick();
  }

  void on_session_up(const lane_session& which) noexcept override {
    lane_record* record = lanes_.find(which.id());
    if (record == nullptr) return;
    record->proven = true;
    if (std::exchange(record->has_been_up, true)) ++record->info.recoveries;
    log(log_level::info, "lane ", record->info.name, " to ", peer_name_, " is up");
    update_states();
  }

  void on_session_down(const lane_session& which, const lane_failure& why) noexcept override {
    lane_record* record = lanes_.find(which.id());
    if (record == nullptr) return;
    record->session_id = 0;
    if (std::exchange(record->proven, false)) {
      lane_table::add_session_stats(record->info, which);
      // A reset gets no warning: a peer that exits resets its lanes, and pending operations report
      // the exit.
      const bool deserves_warning = engine_.status() == engine::state::open && record->may_carry &&
                                    why.cause != lane_failure::kind::peer_reset;
      log(deserves_warning ? log_level::warn : log_level::debug, "lane ", record->info.name, " to ",
          peer_name_, " is down: ", why.text);
    }
    update_states();
    check_for_exit();
  }

  void update_states() noexcept {
    for (lane_record& record : lanes_.all()) {
      const lane_state state = lanes_.state_for(record);
      if (std::exchange(record.info.state, state) == state) continue;
      engine_.carry(record.session_id, record.may_carry && state == lane_state::up);
      if (!established_ || !record.may_carry || !settings_.on_lane_event ||
          engine_.status() != engine::state::open)
        continue;
      events_.push_back(lane_table::describe(record, engine_.sessions()));
      if (!std::exchange(reporting_, shared_from_this())) loop_->schedule(*this);
    }
    changed_.notify_all();
  }

  // The user's callback runs from the ready queue, where it may do anything.
  void run() noexcept override {
    const std::shared_ptr<connection> self = std::move(reporting_);
    for (const lane_info& event : std::exchange(events_, {})) {
      try {
        if (!has_ended()) settings_.on_lane_event(event);
      } catch (...) {
        log_exception(log_level::error, "on_lane_event threw");
      }
    }
  }

  void on_note(const_bytes note) noexcept override {
    note_.emplace(reinterpret_cast<const char*>(note.data()), note.size());
    changed_.notify_all();
  }

  void on_end() noexcept override {
    log(log_level::debug, "the channel to ", peer_name_, " has ended: ", engine_.cause());
    stop_->cancel();
    heartbeat_connections_.clear();
    kept_.reset();
    changed_.notify_all();
  }

  void on_heartbeat() noexcept override { engine_.heard_heartbeat(loop_->now()); }

  void on_heartbeat_connection_lost(bool orderly) noexcept override {
    if (orderly) engine_.saw_peer_exit();
    check_for_exit();
    changed_.notify_all();
  }

  bool has_lost_all_connections() const noexcept {
    const bool heartbeat_alive =
        std::any_of(heartbeat_connections_.begin(), heartbeat_connections_.end(),
                    [](const auto& entry) { return entry->is_alive(); });
    return established_ && !heartbeat_alive && !engine_.sessions().any_open();
  }

  /// A reset of every connection may be a firewall's doing, so the lanes get the peer timeout to
  /// rejoin. The exception is a peer of an older release over the loopback, which opens only the
  /// standby heartbeat connection. That one then carries heartbeats, so the peer's death may reset
  /// it. Such a peer never redials, so the reset is taken as its exit.
  void check_for_exit() noexcept {
    if (!had_active_heartbeat_ && has_lost_all_connections()) engine_.saw_peer_exit();
  }

  loop_ref loop_;
  channel_settings settings_;
  session_token token_;
  std::string peer_id_;
  std::string peer_name_;
  duration heartbeat_;
  duration longer_timeout_;
  bool established_ = false;
  bool had_active_heartbeat_ = false;

  std::shared_ptr<cancel_source> stop_ = loop_->make_background_stop();
  signal changed_;
  lane_table lanes_;
  heartbeat_thread::channel_state heartbeat_state_{loop_->now()};
  std::vector<std::shared_ptr<heartbeat_connection>> heartbeat_connections_;
  std::shared_ptr<void> kept_;
  std::optional<std::string> note_;
  std::vector<lane_info> events_;
  std::shared_ptr<connection> reporting_;  // Keeps this alive while it is in the ready queue.
  engine engine_;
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
