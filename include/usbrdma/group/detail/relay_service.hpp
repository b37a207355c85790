#pragma once

// Runs a joined group's router on the event loop, and gives the group its channels to the ranks
// that no link leads to.

#include <algorithm>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include <usbrdma/channel/detail/connection.hpp>
#include <usbrdma/group/detail/communicator.hpp>
#include <usbrdma/lanes/relay/router.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Every channel of the group keeps it alive, since their engines hold its cells and lanes.
class relay_service final : relay::router_host, flusher, timer {
 public:
  /// Fills the gaps in `channels`. Null if `map` has no use for relays. `ids` are the `peer_id` of
  /// each rank.
  static std::shared_ptr<relay_service> start(event_loop& loop, int rank, const topology& map,
                                              const channel_options& options,
                                              const per_rank<std::string>& ids,
                                              channel_table& channels) {
    if (!has_use_for_relays(map)) return nullptr;
    auto service = make_guarded<relay_service>(loop.lock(), loop, rank, map);
    for (int other = 0; other < map.size(); ++other) {
      if (other == rank) continue;
      std::optional<channel>& peer = channels[other];
      if (!peer) peer = make_laneless_channel(loop, options, ids[other]);
      connection& state = *internal::state(*peer);
      watcher& added = service->watcher_of(other);
      added.channel = &state;
      state.set_watcher({service, &added});
      if (map.linked(rank, other) && !cannot_be_unplugged(map, rank, other) &&
          service->has_detour_to(other))
        state.protocol().expect_standby();
    }
    service->router_.start();
    return service;
  }

  relay_service(event_loop& loop, int rank, const topology& map)
      : loop_(loop), self_(id_of(rank)), router_(*this, loop.now(), costs_of(map), self_) {
    for (int other = 0; other < map.size(); ++other) watchers_.emplace_back(*this, id_of(other));
  }

  ~relay_service() {
    loop_->cancel_flush(*this);
    loop_->timers().clear(*this);
  }

  /// Opens a circuit for `peer`, a channel of the group that has no link.
  void connect(const channel& peer) noexcept { router_.connect(rank_of_channel(peer)); }
  bool is_in_use(const channel& peer) const noexcept {
    return router_.is_in_use(rank_of_channel(peer));
  }

  /// The first step of a close: it cancels what is pending on the channels, and refuses more.
  void close_all_but_relaying() {
    for (const watcher& each : watchers_) {
      if (each.channel != nullptr)
        each.channel->protocol().close_all_but(relay::cell_space, engine::side::local);
    }
  }

  /// Tells all ranks that this one has closed, and relays for as long as others need it to, up to
  /// `timeout`.
  task<> leave(duration timeout) {
    const time_point start = clock::now();
    router_.leave();
    co_await sleep({});
    co_await wait_until(pumped_, [this] { return have_all_left(); }, start + linger);
    co_await wait_until(
        pumped_, [this] { return !router_.relays_for_others(); },
        clock::now() + std::max(timeout, linger));
    if (timeout > duration::zero() && router_.relays_for_others()) {
      log(log_level::warn, "rank ", self_, " has closed its group, and after ", timeout,
          " it no longer relays for the ranks that have not");
    }
  }

 private:
  /// The time in which ranks that are still in their last collective notice a silent link, and ask
  /// this one to relay.
  static constexpr duration linger = std::chrono::milliseconds(200);
  static_assert(linger < relay::router::departure_grace);

  struct watcher final : channel_watcher {
    watcher(relay_service& owner, relay::rank_id far) : service(&owner), rank(far) {}

    void on_change() noexcept override { service->router_.on_change(rank); }
    std::string describe_cut() const override { return service->describe_cut(rank); }

    void on_tick() noexcept override {
      service->announce_detour(*this);
      on_change();
    }

    void on_destroyed() noexcept override {
      service->router_.review_link(rank);
      channel = nullptr;
    }

    relay_service* service;
    relay::rank_id rank;
    connection* channel = nullptr;
    bool is_announced = false;
  };

  static relay::rank_id id_of(int rank) noexcept { return static_cast<relay::rank_id>(rank); }

  static bool cannot_be_unplugged(const topology& map, int one, int other) {
    return topology_access::share_machine(map, one, other) &&
           std::ranges::any_of(map.link(one, other).lanes,
                               [](const lane_info& lane) { return lane.kind != lane_kind::verbs; });
  }

  static bool has_use_for_relays(const topology& map) {
    for (int one = 0; one < map.size() && map.size() > 2; ++one) {
      for (int other = 0; other < one; ++other) {
        if (!cannot_be_unplugged(map, one, other)) return true;
      }
    }
    return false;
  }

  /// An avoided link costs more than any path without one.
  static relay::cost_table costs_of(const topology& map) {
    relay::cost_table costs;
    for (int from = 0; from < map.size(); ++from) {
      costs.emplace_back();
      for (int to = 0; to < map.size(); ++to) {
        const std::uint32_t cost = map.link(from, to).avoided ? max_ranks : 1;
        costs.back().push_back(map.linked(from, to) ? cost : 0);
      }
    }
    return costs;
  }

  static channel make_laneless_channel(event_loop& loop, const channel_options& options,
                                       const std::string& id) {
    channel_settings settings(options);
    const identity peer{id, settings.peer_timeout};
    // All ranks of a group have one `group_version`, and so the same features.
    const auto state = make_guarded<connection>(loop.lock(), loop, std::move(settings),
                                                session_token{}, peer, feature::all, "relayed");
    state->establish();
    return internal::make<channel>(state->make_owner());
  }

  watcher& watcher_of(int rank) noexcept { return watchers_[id_of(rank)]; }

  relay::rank_id rank_of_channel(const channel& peer) const noexcept {
    const auto found = std::ranges::find(watchers_, internal::state(peer).get(), &watcher::channel);
    ensure(found != watchers_.end(), "a channel of a group is known to its relays");
    return found->rank;
  }

  bool has_detour_to(int rank) const {
    return !router_.links().detour(id_of(rank), 0, [](relay::rank_id) { return false; }).empty();
  }

  bool have_all_left() const noexcept {
    return std::ranges::all_of(watchers_, [this](const watcher& each) {
      return router_.links().has_left(each.rank) || !router_.reaches(each.rank);
    });
  }

  void announce_detour(watcher& link) const {
    const relay::circuit_end& circuit = router_.circuit_to(link.rank);
    if (!link.channel->needs_relay() && std::exchange(link.is_announced, false)) {
      log(log_level::warn, "the link to ", link.channel->peer_name(),
          " has a lane again: its traffic is no longer relayed");
    }
    if (!router_.links().linked(self_, link.rank) || !link.channel->needs_relay() ||
        !circuit.is_open() || std::exchange(link.is_announced, true))
      return;
    log(log_level::warn, "the link to ", link.channel->peer_name(),
        " has no lane left: its traffic is relayed by way of rank ", circuit.way()[1]);
  }

  /// The text is the same on both sides of the cut. A rank that has exited is no cut.
  [[gnu::cold]] std::string describe_cut(relay::rank_id far) const {
    const relay::link_map& links = router_.links();
    if (router_.reaches(far) || links.was_seen_to_exit(far)) return {};
    std::vector<int> with_first;
    std::vector<int> others;
    std::string cut;
    for (relay::rank_id one = 0; one < links.size(); ++one) {
      (router_.reaches(one) == router_.reaches(0) ? with_first : others).push_back(one);
      for (relay::rank_id other = one; other < links.size(); ++other) {
        if (links.linked(one, other) && router_.reaches(one) != router_.reaches(other))
          cut += concat(cut.empty() ? "" : ", ", one, " to ", other);
      }
    }
    return concat("The job is cut between ", list_ranks(with_first), " and ", list_ranks(others),
                  ": check the links from rank ", cut);
  }

  engine* channel_to(relay::rank_id rank) noexcept override {
    connection* found = watchers_[rank].channel;
    return found != nullptr ? &found->protocol() : nullptr;
  }

  void wake() noexcept override { loop_->request_flush(*this); }
  void on_expiry() noexcept override { wake(); }

  void flush() noexcept override {
    router_.pump();
    pumped_.notify_all();
    const time_point due = router_.next_pump();
    if (due > loop_->now() && due != never && (!pending() || due < deadline()))
      loop_->timers().set(*this, due);
  }

  loop_ref loop_;
  relay::rank_id self_;
  std::deque<watcher> watchers_;
  relay::router router_;
  signal pumped_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
