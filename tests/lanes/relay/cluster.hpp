// Several ranks in simulated time: real engines and routers, on the simulator's cables.
#pragma once

#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include <usbrdma/lanes/relay/router.hpp>

#include "protocol/sim/host.hpp"

namespace sim {

using relay::rank_id;
using rank_pair = std::pair<rank_id, rank_id>;

/// One process, with a channel to every other.
class rank final : relay::router_host, immovable {
 public:
  rank(stage& world, const relay::cost_table& costs, rank_id self) : world_(&world), self_(self) {
    router_.emplace(static_cast<relay::router_host&>(*this), world.now, costs, self);
    for (std::size_t far = 0; far < costs.size(); ++far)
      channels_.emplace_back(*this, static_cast<rank_id>(far));
    router_->start();
    wake();
  }

  ~rank() { reset(); }

  relay::router& router() noexcept { return *router_; }
  engine& channel(rank_id far) noexcept { return channels_[far].protocol; }
  bool has_lost(rank_id far) noexcept { return channel(far).status() == engine::state::ended; }
  bool is_running() const noexcept { return !is_dead && world_->now >= away_until_; }

  void watch(wire_end& end) { ends_.push_back(&end); }
  void go_away(duration time) { away_until_ = std::max(away_until_, world_->now + time); }

  void reset() {
    for (channel_host& each : channels_) each.protocol.reset();
  }

  void wake() noexcept override {
    if (!std::exchange(is_scheduled_, true))
      world_->after(duration(world_->rng.below(20'000)), [this] { pass(); });
  }

  bool is_dead = false;
  /// If not, its channels work but it neither sends nor receives cells.
  bool runs_router = true;
  /// Runs in each pass, as the user's tasks do.
  std::vector<std::function<void()>> tasks;

 private:
  struct channel_host final : engine_host {
    channel_host(rank& near, rank_id far)
        : owner(&near),
          far(far),
          protocol(*this, near.world_->now, near.absence_, {peer_timeout, heartbeat, 1}) {
      protocol.expect_standby();
    }

    void wake() noexcept override {
      is_woken = true;
      owner->wake();
    }

    void on_session_up(const lane_session& which) noexcept override {
      owner->world_->trace(owner->self_, " to ", far, ": session ", which.id(), " is up");
      owner->router_->on_change(far);
    }

    void on_session_down(const lane_session& which, const lane_failure& why) noexcept override {
      owner->world_->trace(owner->self_, " to ", far, ": session ", which.id(), ": ", why.text);
      owner->world_->count(why.text);
      owner->router_->on_change(far);
    }

    void on_note(const_bytes /*note*/) noexcept override {}

    void on_end() noexcept override {
      owner->world_->trace(owner->self_, " to ", far, " has ended: ", protocol.cause());
      owner->router_->on_change(far);
    }

    rank* owner;
    rank_id far;
    bool is_woken = true;
    engine protocol;
  };

  engine* channel_to(rank_id far) noexcept override {
    return far != self_ ? &channel(far) : nullptr;
  }

  void pass() {
    if (is_dead) return;
    if (!is_running()) return world_->at(away_until_, [this] { pass(); });
    is_scheduled_ = false;
    std::erase_if(ends_, [](const wire_end* end) { return end->is_gone(); });
    for (wire_end* end : ends_) end->poll();
    for (const std::function<void()>& task : tasks) task();
    time_point due = never;
    for (channel_host& each : channels_) {
      if (each.far == self_) continue;
      if (world_->now >= each.protocol.next_tick()) {
        router_->on_change(each.far);
        each.protocol.tick();
      }
      if (std::exchange(each.is_woken, false)) each.protocol.pump();
      due = std::min(due, each.protocol.next_tick());
    }
    if (runs_router) {
      router_->pump();
      due = std::min(due, router_->next_pump());
    }
    due = std::max(due, world_->now);
    if (due == never || (timer_ > world_->now && timer_ <= due)) return;
    timer_ = due;
    world_->at(due, [this] { wake(); });
  }

  stage* world_;
  rank_id self_;
  duration absence_{};
  std::optional<relay::router> router_;
  std::deque<channel_host> channels_;
  std::vector<wire_end*> ends_;
  time_point away_until_;
  time_point timer_;
  bool is_scheduled_ = false;
};

/// Stands in for the lane connector and the heartbeat thread of each link.
class cluster : immovable {
 public:
  struct link {
    rank_pair ranks;
    cable wiring;
    bool is_plugged = true;
    std::uint32_t session = 0;
    std::array<wire_end*, 2> ends{};
  };

  static std::vector<rank_pair> ring(rank_id size) {
    std::vector<rank_pair> pairs;
    for (rank_id at = 0; at < size; ++at) pairs.emplace_back(at, (at + 1) % size);
    return pairs;
  }

  cluster(std::uint64_t seed, rank_id size, const std::vector<rank_pair>& pairs)
      : world(seed, counts, std::getenv("USBRDMA_TEST_TRACE") != nullptr) {
    relay::cost_table costs(size, std::vector<std::uint32_t>(size));
    for (const rank_pair& pair : pairs) {
      costs[pair.first][pair.second] = costs[pair.second][pair.first] = 1;
      cable& wiring = links.emplace_back(link{pair, {}}).wiring;
      wiring.rate = static_cast<double>(world.rng.spread(30'000'000, 2'000'000'000));
      wiring.latency = world.rng.spread(5us, 500us);
      wiring.window = world.rng.spread(64 << 10, 4 << 20);
    }
    for (rank_id self = 0; self < size; ++self) ranks.emplace_back(world, costs, self);
    for (link& each : links) maintain(each);
    world.run_for(20ms);
  }

  /// Nobody is told, unless the ends `notice`.
  void unplug(link& which, bool notice) {
    world.trace("the link ", which.ranks.first, " to ", which.ranks.second, " is unplugged");
    which.is_plugged = false;
    for (wire_end* end : which.ends) {
      end->mute();
      if (notice) end->report_failure();
    }
  }

  /// Its neighbours see its sockets close if it `exits`, and otherwise only silence.
  void kill(rank_id victim, bool exits) {
    world.trace("rank ", victim, " dies");
    ranks[victim].is_dead = true;
    for (link& each : links) {
      const auto [one, other] = each.ranks;
      if (one != victim && other != victim) continue;
      if (exits && each.is_plugged) ranks[one + other - victim].channel(victim).saw_peer_exit();
      unplug(each, exits);
    }
  }

  tally counts;
  stage world;
  std::deque<link> links;

 private:
  user_memory memory_{world};
  std::deque<wire_end> ends_;

 public:
  std::deque<rank> ranks;  // Last, since their engines refer to the cables.

 private:
  void maintain(link& which) {
    world.after(world.rng.spread(50ms, 200ms), [this, &which] { maintain(which); });
    const auto [one, other] = which.ranks;
    if (!which.is_plugged || ranks[one].has_lost(other) || ranks[other].has_lost(one)) return;
    bool is_open = true;
    for (const auto& [near, far] : {which.ranks, rank_pair{other, one}}) {
      const lane_session* session = ranks[near].channel(far).sessions().find(which.session);
      is_open &= session != nullptr && session->is_open();
      if (!ranks[far].is_running() && !ranks[far].is_dead)
        ranks[near].channel(far).heard_heartbeat(world.now);
    }
    if (!is_open && ranks[one].is_running() && ranks[other].is_running()) dial(which);
  }

  void dial(link& which) {
    const auto [one, other] = which.ranks;
    ++which.session;
    for (const std::size_t side : {0U, 1U}) {
      rank& near = ranks[side == 0 ? one : other];
      wire_end& end =
          ends_.emplace_back(world, memory_, which.wiring, side, [&near] { near.wake(); });
      which.ends.at(side) = &end;
      near.watch(end);
    }
    which.ends[0]->join(*which.ends[1]);
    which.ends[1]->join(*which.ends[0]);
    for (const std::size_t side : {0U, 1U}) {
      engine& channel = side == 0 ? ranks[one].channel(other) : ranks[other].channel(one);
      std::unique_ptr<lane> carrier = std::make_unique<simulated_lane>(*which.ends.at(side));
      channel.fail_session(which.session - 1, "it was replaced");
      world.check(
          channel.reserve_session(which.session) && channel.attach(which.session, carrier, true),
          "a lane was refused");
    }
  }
};

/// A request that is submitted again and again.
class reusable_request {
 public:
  bool is_pending() const noexcept { return current_ && !current_->is_done; }
  const request* last() const noexcept { return current_ ? &*current_ : nullptr; }

  void submit(engine& channel, request_params::kind what, bytes buffer, std::uint32_t space = 0) {
    request_params params = params_for(what);
    params.buffer = buffer;
    params.key.space = space;
    channel.submit(current_.emplace(params));
  }

 private:
  struct noted final : request {
    using request::request;
    void on_complete() noexcept override { is_done = true; }
    bool is_done = false;
  };

  std::optional<noted> current_;
};

/// Messages of random sizes from one rank to another, each of which is checked on arrival. The
/// ranks must be reset before it is destroyed.
class message_stream : immovable {
 public:
  message_stream(cluster& all, rank_id from, rank_id to, duration longest_pause)
      : from(from), to(to), all_(&all), longest_pause_(longest_pause) {
    all.ranks[from].router().connect(to);
    all.ranks[from].tasks.emplace_back([this] { send_next(); });
    all.ranks[to].tasks.emplace_back([this] { receive_next(); });
  }

  bool is_drained() const noexcept { return expected_.empty(); }

  const rank_id from;
  const rank_id to;
  bool is_sending = true;
  std::size_t received = 0;

 private:
  static constexpr std::size_t largest = 400'000;

  void send_next() {
    stage& world = all_->world;
    if (!is_sending || send_.is_pending() || world.now < next_send_) return;
    if (all_->ranks[from].has_lost(to)) return;
    std::vector<std::byte>& message = expected_.emplace_back(world.rng.spread(1, largest));
    for (std::size_t at = 0; at < message.size(); at += 97)
      message[at] = static_cast<std::byte>(world.rng.next());
    out_ = message;
    send_.submit(all_->ranks[from].channel(to), request_params::kind::send, out_);
    next_send_ = world.now + world.rng.spread(longest_pause_ / 64, longest_pause_);
    world.at(next_send_, [this] { all_->ranks[from].wake(); });
  }

  void receive_next() {
    if (receive_.is_pending()) return;
    if (const request* done = receive_.last()) {
      if (done->outcome != success) return;
      all_->world.check(
          !expected_.empty() && done->found_size == expected_.front().size() &&
              std::memcmp(in_.data(), expected_.front().data(), done->found_size) == 0,
          "wrong bytes from rank ", from, " to rank ", to);
      expected_.pop_front();
      ++received;
    }
    receive_.submit(all_->ranks[to].channel(from), request_params::kind::recv, in_);
  }

  cluster* all_;
  duration longest_pause_;
  time_point next_send_;
  std::deque<std::vector<std::byte>> expected_;
  std::vector<std::byte> out_;
  std::vector<std::byte> in_ = std::vector<std::byte>(largest);
  reusable_request send_;
  reusable_request receive_;
};

/// A cluster and its traffic.
struct job : cluster {
  using cluster::cluster;

  ~job() {
    for (rank& each : ranks) each.reset();
  }

  std::deque<message_stream> streams;
  std::deque<reusable_request> requests;
};

}  // namespace sim
