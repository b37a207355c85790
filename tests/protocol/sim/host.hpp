#pragma once

#include <array>
#include <deque>
#include <functional>
#include <optional>

#include "protocol/sim/extents.hpp"
#include "protocol/sim/wire.hpp"

namespace sim {

inline constexpr duration peer_timeout = 5s;
inline constexpr duration heartbeat = peer_timeout / 16;

class host;

class operation final : public request {
 public:
  using completion_check = std::function<void(const operation&)>;

  operation(host& on, const request_params& params, sim::buffer* lent, completion_check when_done)
      : request(params), memory(lent), host_(&on), check_(std::move(when_done)) {}

  void on_complete() noexcept override;

  sim::buffer* memory;
  extent_vector extent_storage;
  bool finished = false;
  time_point cancelled_at = never;

 private:
  friend host;
  host* host_;
  completion_check check_;
};

/// One process: a real engine, the loop that drives it, and the rules that all operations share.
class host final : engine_host, immovable {
 public:
  host(stage& world, std::size_t index) : side(index), world_(&world) {
    const heap::charge theirs(true);
    engine_.emplace(static_cast<engine_host&>(*this), world.now, absence_,
                    engine::settings{peer_timeout, heartbeat, world.rng.next(), world.features});
    wake();
  }

  const engine& state() const noexcept { return *engine_; }
  bool has_ended() const noexcept { return engine_->status() == engine::state::ended; }
  bool is_away() const noexcept { return world_->now < away_until_; }
  std::size_t pending() const noexcept { return pending_; }

  /// Calls the engine.
  template <class Call>
  auto with_engine(Call call) {
    const heap::charge theirs(true);
    return call(*engine_);
  }

  /// Runs `work` after `delay`, or else as soon as the loop is back.
  void after(duration delay, std::function<void()> work) {
    world_->after(delay, [this, later = std::move(work)] {
      if (is_away()) return after(away_until_ - world_->now, later);
      later();
    });
  }

  void go_away(duration time) {
    left_at_ = std::min(left_at_, world_->now);
    away_until_ = std::max(away_until_, world_->now + time);
    wake();
  }

  /// Computes for `time` between passes, for as long as `goes_on()`.
  void compute_between_passes(duration time, std::function<bool()> goes_on) {
    if (!goes_on()) return;
    go_away(time);
    after(time + 30us,
          [this, time, more = std::move(goes_on)] { compute_between_passes(time, more); });
  }

  void watch(wire_end& end) { ends_.push_back(&end); }

  /// `when_done` sees the buffer before it is taken back, and must not call the engine.
  operation& submit(request_params params, buffer* memory, operation::completion_check when_done,
                    extent_vector extents = {}, const request_params* notice = nullptr) {
    const bool has_buffers =
        !extents.empty() && (params.what == request_params::kind::send || params.is_receive());
    if (memory != nullptr && !has_buffers) params.buffer = memory->memory;
    operation& added = operations_.emplace_back(*this, params, memory, std::move(when_done));
    added.extents = added.extent_storage = std::move(extents);
    added.notice = notice;
    if (!added.extents.empty()) world_->count(concat("lists: ", name_of(added)));
    ++pending_;
    world_->trace("host ", side, " starts ", name_of(added), " ", operations_.size(), " of ",
                  added.payload().size(), " bytes, tag ", params.key.tag);
    gave_up |= params.what == request_params::kind::close;
    with_engine([&](engine& protocol) { protocol.submit(added); });
    return added;
  }

  void cancel(operation& which) {
    if (which.finished || which.cancelled_at != never) return;
    which.cancelled_at = world_->now;
    const std::string what = concat("cancelled: ", name_of(which), ", ",
                                    stage_names.at(static_cast<std::size_t>(which.where)));
    world_->count(what);
    world_->trace("host ", side, " ", what, " (", which.serial, ")");
    with_engine([&](engine& protocol) { protocol.cancel(which); });
  }

  /// Cancels `which` a while from now, if `allowed()` then.
  void cancel_later(operation& which, std::function<bool()> allowed = [] { return true; }) {
    after(world_->rng.spread(100ns, 200ms), [this, &which, may = std::move(allowed)] {
      if (may()) cancel(which);
    });
  }

  void reset() {
    world_->trace("host ", side, " resets");
    gave_up = true;
    with_engine([](engine& protocol) { protocol.reset(); });
    world_->check(pending_ == 0, "an operation outlived a reset");
  }

  void wake() noexcept override {
    woken_ = true;
    if (std::exchange(scheduled_, true)) return;
    world_->after(duration(world_->rng.below(20'000)), [this] { pass(); });
  }

  const std::size_t side;
  /// If set, sending takes the loop's time, at so many bytes a second. That is no absence.
  double send_rate = 0;
  /// Whether it has closed or reset the channel.
  bool gave_up = false;
  std::function<void(std::uint32_t session_id)> on_lost_session;
  std::function<void()> on_ended;

 private:
  friend operation;

  static constexpr std::array<const char*, 7> stage_names{"fresh",  "waiting", "parked", "copied",
                                                          "posted", "moving",  "fencing"};
  /// Fences that follow each other hold a request for longer than one does.
  static constexpr duration cancel_limit = limits::cancel_grace + (10 * wire_end::longest_fence);
  /// For both engines. Their rings and stores take 10 MiB from the start.
  static constexpr std::size_t heap_limit = std::size_t{18} << 20;

  static const char* name_of(const request_params& which) {
    constexpr std::array names{"send", "recv",  "probe",  "write",
                               "read", "flush", "revoke", "close"};
    return names.at(static_cast<std::size_t>(which.what));
  }

  void pass() {
    if (is_away()) return world_->at(away_until_, [this] { pass(); });
    if (world_->now < sending_until_) return world_->at(sending_until_, [this] { pass(); });
    scheduled_ = false;
    const heap::charge theirs(true);
    if (left_at_ != never) absence_ = away_until_ - std::exchange(left_at_, never);
    std::erase_if(ends_, [](const wire_end* end) { return end->is_gone(); });
    for (wire_end* end : ends_) end->poll();
    if (world_->now >= engine_->next_tick()) engine_->tick();
    if (std::exchange(woken_, false)) engine_->pump();
    absence_ = {};
    if (send_rate > 0) spend_time_on_sends();
    world_->check(heap::held <= heap_limit, "memory: the engines hold ", heap::held, " bytes");
    set_timer();
  }

  void spend_time_on_sends() {
    std::size_t size = 0;
    for (wire_end* end : ends_) size += end->take_count_sent();
    sending_until_ = world_->now + time_for(size, send_rate);
  }

  void set_timer() {
    const time_point due = engine_->next_tick();
    if (due == never || (timer_ > world_->now && timer_ <= due)) return;
    timer_ = due;
    world_->at(due, [this] {
      if (world_->now == timer_ && !std::exchange(scheduled_, true)) pass();
    });
  }

  void finish(operation& done) {
    const heap::charge ours(false);
    world_->trace("host ", side, " ends ", name_of(done), " ", done.serial, ": ",
                  static_cast<int>(done.outcome));
    world_->check(!std::exchange(done.finished, true), "an operation completed twice");
    --pending_;
    const bool cancelled = done.cancelled_at != never;
    const bool lost = done.outcome == errc::closed || done.outcome == errc::peer_lost;
    world_->check(done.outcome != errc::cancelled || cancelled || gave_up, name_of(done),
                  " was cancelled by nobody");
    world_->check(!lost || world_->may_end, name_of(done), " failed on a sound channel");
    world_->check(
        !cancelled || world_->now - std::max(done.cancelled_at, away_until_) <= cancel_limit,
        "hang: a cancelled ", name_of(done), " took too long");
    done.check_(done);
    std::ranges::fill(done.extent_storage, byte_extent{});
    if (done.memory != nullptr) user_memory::take_back(*done.memory);
  }

  void on_session_up(const lane_session& which) noexcept override {
    world_->trace("host ", side, ": session ", which.id(), " is up");
  }

  void on_session_down(const lane_session& which, const lane_failure& why) noexcept override {
    const heap::charge ours(false);
    world_->trace("host ", side, ": session ", which.id(), " is down: ", why.text);
    if (has_ended()) return;
    world_->check(!world_->cables_are_sound || world_->may_end,
                  "a sound lane was lost: ", why.text);
    world_->count(concat("link down: ", why.text));
    on_lost_session(which.id());
  }

  void on_note(const_bytes /*note*/) noexcept override {
    world_->check(false, "a note from nobody");
  }

  void on_end() noexcept override {
    const heap::charge ours(false);
    world_->trace("host ", side, " has ended: ", engine_->cause());
    world_->check(world_->may_end && engine_->failure() != errc::protocol_error,
                  "the channel ended: ", engine_->cause());
    on_ended();
  }

  stage* world_;
  std::deque<operation> operations_;
  std::size_t pending_ = 0;
  std::vector<wire_end*> ends_;
  time_point left_at_ = never;
  time_point away_until_;
  time_point sending_until_;
  duration absence_{};
  time_point timer_;
  bool woken_ = false;
  bool scheduled_ = false;
  std::optional<engine> engine_;
};

inline void operation::on_complete() noexcept { host_->finish(*this); }

inline request_params params_for(request_params::kind what) {
  request_params params;
  params.what = what;
  return params;
}

}  // namespace sim
