#pragma once

#include <array>
#include <deque>

#include "protocol/sim/host.hpp"

namespace sim {

/// The cables between two hosts, what goes wrong with them, and the dialling that brings lanes
/// back. As in a real channel, only host 0 dials.
class network : immovable {
 public:
  network(stage& world, user_memory& memory) : world_(&world), memory_(&memory) {}

  void connect(host& first, host& second) {
    hosts_ = {&first, &second};
    const std::uint64_t count = 1 + rng().below(4);
    world_->cables_are_sound = rng().one_in(8);
    const std::uint64_t devices_in_four = world_->cables_are_sound ? 0 : rng().below(5);
    while (routes_.size() < count) {
      route& added = routes_.emplace_back();
      static_cast<cable&>(added) = make_cable(rng().below(4) < devices_in_four);
      added.carries = routes_.size() == 1 || !rng().one_in(8);
      dial_later(added);
    }
    for (host* each : hosts_) {
      each->on_lost_session = [this, each](std::uint32_t id) { on_lost_session(each->side, id); };
      each->on_ended = [this, each] { on_ended(each->side); };
    }
  }

  void inject_fault() {
    if (!world_->injecting_faults) return;
    route& victim = routes_[rng().below(routes_.size())];
    const std::size_t side = rng().below(2);
    const duration time = rng().spread(1ms, longest_fault);
    if (world_->cables_are_sound || rng().one_in(8)) return send_away(side, time);
    switch (rng().below(8)) {
      case 0: stall(victim, 1 - side, time); [[fallthrough]];
      case 1: return stall(victim, side, time);
      case 2: mute(victim, 1 - side); [[fallthrough]];
      case 3: return mute(victim, side);
      case 4: return break_lane(victim, side);
      case 5: return flap(victim, time, 1 + rng().below(4));
      case 6:
        for (route& each : routes_) flap(each, time, 1);
        return;
      default: return choose_speed(victim);
    }
  }

  /// Keeps a host from its loop for longer than a cancellation waits.
  void pause_past_grace(const host& which) {
    if (world_->injecting_faults) pause(which.side, limits::cancel_grace + rng().spread(5ms, 50ms));
  }

  /// Nothing gets through ever again.
  void cut_for_good() {
    cut_ = true;
    for (route& each : routes_) each.stalled_until = {world_->now + 1h, world_->now + 1h};
  }

  /// Whether every cable has one session that is up, and no other is remembered.
  bool is_whole() const {
    const auto is_up = [](const auto& each) { return each->status() == lane_session::state::up; };
    return std::ranges::all_of(hosts_, [&](const host* each) {
      const auto& sessions = each->state().sessions().all();
      return sessions.size() == routes_.size() && std::ranges::all_of(sessions, is_up);
    });
  }

  /// How likely a session's end is to bring on another fault.
  std::uint64_t follow_up_faults = 0;

 private:
  static constexpr duration longest_fault = 400ms;

  struct route : cable {
    std::array<std::uint32_t, 2> sessions{};
    std::array<wire_end*, 2> ends{};
  };

  random_source& rng() noexcept { return world_->rng; }

  cable make_cable(bool device) {
    cable made;
    if (device) {
      made.traits.max_direct = rng().spread(8 << 10, 1 << 20);
      made.traits.direct_depth = rng().spread(1, 16);
      made.traits.direct_reads = !rng().one_in(4);
      made.traits.silence_limit = rng().one_in(2) ? 300ms : 20ms;
    } else if (!world_->cables_are_sound) {
      made.traits.cheap_sends = rng().one_in(3);
    }
    made.window = rng().spread(4 << 10, 1 << 20);
    made.loss = !world_->cables_are_sound && rng().one_in(4) ? rng().spread(16, 512) : 0;
    choose_speed(made);
    return made;
  }

  void choose_speed(cable& which) {
    which.rate = static_cast<double>(rng().spread(4'000'000, 4'000'000'000));
    which.latency = rng().spread(1us, 2ms);
    which.jitter = rng().one_in(4) ? rng().spread(1us, 2ms) : duration::zero();
    which.burst = rng().one_in(4) ? rng().spread(4 << 10, 256 << 10) : 0;
  }

  void stall(route& which, std::size_t side, duration time) {
    world_->trace("session ", which.sessions[side], " stalls from host ", side, " for ", time);
    which.stalled_until[side] = std::max(which.stalled_until[side], world_->now + time);
  }

  void mute(route& which, std::size_t side) {
    world_->trace("session ", which.sessions[side], " goes mute from host ", side);
    if (which.ends[side] != nullptr) which.ends[side]->mute();
  }

  void break_lane(route& which, std::size_t side) {
    world_->trace("session ", which.sessions[side], " breaks at host ", side);
    if (which.ends[side] != nullptr) which.ends[side]->report_failure();
  }

  void flap(route& which, duration time, std::uint64_t times) {
    if (!world_->injecting_faults || times == 0) return;
    which.unplugged_until = world_->now + time;
    for (const std::size_t side : {0U, 1U}) break_lane(which, side);
    world_->after(time + rng().spread(1ms, 30ms),
                  [this, &which, time, times] { flap(which, time, times - 1); });
  }

  void send_away(std::size_t side, duration time) {
    if (rng().one_in(4)) return compute_between_passes(side, time / 4);
    if (world_->cables_are_sound && rng().one_in(8)) return stop_process(side);
    pause(side, rng().one_in(24) ? peer_timeout + 1s : time);
  }

  void compute_between_passes(std::size_t side, duration time) {
    if (world_->now < computes_until_.at(side)) return;
    world_->trace("host ", side, " computes for ", time, " between passes");
    world_->count("hosts that compute between passes");
    const time_point until = world_->now + (time * static_cast<int>(rng().spread(2, 32)));
    computes_until_.at(side) = until + time + 1ms;
    hosts_[side]->compute_between_passes(
        time, [this, until] { return world_->injecting_faults && world_->now < until; });
  }

  /// Its heartbeat thread stops too.
  void stop_process(std::size_t side) {
    if (world_->may_end || hosts_[0]->is_away() || hosts_[1]->is_away()) return;
    world_->trace("host ", side, " is stopped");
    world_->count("processes stopped for half the peer timeout");
    hosts_[side]->go_away(peer_timeout / 2);
  }

  void pause(std::size_t side, duration time) {
    // No long pause once the channel may end: a close would then rightly time out.
    if (time > longest_fault && world_->may_end) return;
    world_->trace("host ", side, " leaves its loop for ", time);
    if (time > peer_timeout) world_->count("absences longer than the peer timeout");
    hosts_[side]->go_away(time);
    for (duration when = heartbeat * 3 / 2; when < time; when += heartbeat) {
      hosts_[1 - side]->after(when, [this, side] {
        if (cut_) return;
        hosts_[1 - side]->with_engine([&](engine& peer) { peer.heard_heartbeat(world_->now); });
      });
    }
  }

  void on_lost_session(std::size_t side, std::uint32_t id) {
    if (world_->injecting_faults && rng().one_in(follow_up_faults)) {
      world_->count("faults during a recovery");
      world_->after(rng().spread(1us, 10ms), [this] { inject_fault(); });
    }
    for (route& each : routes_) {
      if (each.sessions[side] != id) continue;
      each.sessions[side] = 0;
      if (side == 0) dial_later(each);
    }
  }

  /// The heartbeat connections close with the channel.
  void on_ended(std::size_t side) {
    hosts_[1 - side]->after(rng().spread(1us, 20ms), [this, side] {
      if (!cut_) hosts_[1 - side]->with_engine([](engine& peer) { peer.saw_peer_exit(); });
    });
  }

  void dial_later(route& way, duration least = 100us) {
    hosts_[0]->after(rng().spread(least, 40ms), [this, &way] { dial(way); });
  }

  void dial(route& way) {
    if (cut_ || hosts_[0]->has_ended() || hosts_[1]->has_ended()) return;
    const time_point usable =
        std::max({way.unplugged_until, way.stalled_until[0], way.stalled_until[1]});
    if (world_->now < usable || hosts_[1]->is_away()) return dial_later(way, 20ms);
    const std::uint32_t id = ++last_session_id_;
    std::array<wire_end*, 2> ends{};
    for (host* each : hosts_) {
      world_->check(each->with_engine([&](engine& side) { return side.reserve_session(id); }),
                    "memory: an engine remembers too many sessions");
      ends[each->side] =
          &ends_.emplace_back(*world_, *memory_, way, each->side, [each] { each->wake(); });
    }
    for (host* each : hosts_) {
      ends[each->side]->join(*ends[1 - each->side]);
      const duration handshake =
          rng().spread(1us, world_->injecting_faults && rng().one_in(8) ? 50ms : 1ms);
      each->after(handshake,
                  [this, &way, each, id, end = ends[each->side]] { attach(way, *each, id, *end); });
    }
  }

  /// Each side ends its half of the handshake in its own time, or fails to.
  void attach(route& way, host& at, std::uint32_t id, wire_end& end) {
    std::unique_ptr<lane> carrier = std::make_unique<simulated_lane>(end);
    const bool may_fail = world_->injecting_faults && !world_->cables_are_sound;
    const bool fails = id < way.sessions[at.side] || (may_fail && rng().one_in(16));
    const bool attached = at.with_engine([&](engine& side) {
      const bool taken = !fails && side.attach(id, carrier, way.carries);
      side.release_session(id);
      return taken;
    });
    if (!attached) {
      world_->count(fails ? "handshakes that failed" : "handshakes that were forestalled");
      if (at.side == 0) dial_later(way);
      return;
    }
    at.watch(end);
    way.ends[at.side] = &end;
    const std::uint32_t old = std::exchange(way.sessions[at.side], id);
    at.with_engine([&](engine& side) { side.fail_session(old, "the peer has replaced it"); });
  }

  stage* world_;
  user_memory* memory_;
  std::array<host*, 2> hosts_{};
  std::deque<route> routes_;
  std::deque<wire_end> ends_;
  std::array<time_point, 2> computes_until_{};
  std::uint32_t last_session_id_ = 0;
  bool cut_ = false;
};

}  // namespace sim
