#pragma once

#include <algorithm>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include <usbrdma/channel/route.hpp>
#include <usbrdma/core/when.hpp>
#include <usbrdma/lanes/surveyor.hpp>

namespace usbrdma::detail {

/// The connecting side's housekeeping: it finds the routes to the peer, opens a lane on each, and
/// opens it again when it is lost, for as long as the channel lives.
class dialler : public std::enable_shared_from_this<dialler>, immovable {
 public:
  /// Over the loopback no interface is looked at.
  dialler(std::shared_ptr<connection> channel, peer_ports ports, bool over_loopback)
      : channel_(std::move(channel)),
        surveyor_(&channel_->loop().service<surveyor>()),
        opener_(*channel_, ports),
        over_loopback_(over_loopback) {}

  /// `given` are the addresses that the user dialled, each with the interface that leads there.
  void start(const std::vector<tcp_way>& given, std::vector<endpoint> offered) {
    remote_ = std::move(offered);
    generation_ = surveyor_->generation();
    local_ = surveyor_->endpoints(channel_->settings().lanes, !over_loopback_);
    for (const tcp_way& way : given) {
      route& added = routes_.emplace_back();
      const auto index = static_cast<std::uint32_t>(routes_.size());
      added.ends = {{lane_kind::tcp, way.interface, index, way.interface, {}},
                    {lane_kind::tcp, {}, index, {}, {}},
                    true};
      added.ways = {{{}, {}, way.to}};
      added.was_given = true;
    }
    find_routes();
    for (route& each : routes_) channel_->spawn(maintain(shared_from_this(), each));
    channel_->spawn(watch_endpoints(shared_from_this()));
  }

  /// Waits until the first lanes are in. Throws if none may carry data.
  task<> settle() {
    const time_point start = clock::now();
    const auto worth_a_wait = [&](const route& each) {
      const duration patience = each.ends.likely ? likely_wait : unlikely_wait;
      return !each.tried && (clock::now() - start < patience || !channel_->lanes().any_carries());
    };
    while (!channel_->has_ended() && std::any_of(routes_.begin(), routes_.end(), worth_a_wait)) {
      co_await when_any(channel_->changed().wait("looking for lanes"), sleep(unlikely_wait));
    }
    if (!channel_->lanes().any_carries()) throw error(errc::no_lane, explain_no_lane());
    announce_fallback();
  }

 private:
  static constexpr std::size_t max_routes = 192;
  static constexpr duration head_start = std::chrono::milliseconds(30);
  static constexpr duration likely_wait = std::chrono::seconds(3);
  static constexpr duration unlikely_wait = std::chrono::milliseconds(150);
  static constexpr duration shortest_pause = std::chrono::milliseconds(10);
  /// A lane that lived at least this long is redialled without a pause.
  static constexpr duration steady_life = std::chrono::seconds(1);

  const lane_record* lane_on(const route& way) const noexcept {
    return channel_->lanes().find(way.ends);
  }

  bool is_open(const route& way) const noexcept {
    const lane_record* lane = lane_on(way);
    return lane != nullptr && lane->link != 0;
  }

  bool has_lived(const route& way) const noexcept {
    const lane_record* lane = lane_on(way);
    return lane != nullptr && lane->has_lived;
  }

  bool is_in_use(const endpoint& end, endpoint pairing::* side) const noexcept {
    return std::any_of(routes_.begin(), routes_.end(), [&](const route& each) {
      return same_place(each.ends.*side, end) && is_open(each);
    });
  }

  bool is_wanted(const route& way) const noexcept {
    // An address that the user gave needs no lane of its own if it is at the end of a cable.
    const auto stands_in = [&](const route& other) {
      const auto same_host = [&](const tcp_way& each) {
        return each.to.host() == way.ways.front().to.host();
      };
      return !other.was_given && std::any_of(other.ways.begin(), other.ways.end(), same_host) &&
             (!other.tried || has_lived(other));
    };
    if (way.was_given) return std::none_of(routes_.begin(), routes_.end(), stands_in);
    if (way.ends.likely) return true;
    const bool near_is_free = !is_in_use(way.ends.local, &pairing::local);
    const bool far_is_free = !is_in_use(way.ends.remote, &pairing::remote);
    return way.ends.local.kind == lane_kind::tcp ? near_is_free || far_is_free
                                                 : near_is_free && far_is_free;
  }

  /// The ways for a handshake that may take any: those that have a lane now, or else the given
  /// ones.
  std::vector<tcp_way> any_ways() const {
    std::vector<tcp_way> ways;
    for (const bool open : {true, false}) {
      for (const route& each : routes_) {
        if (open ? is_open(each) : each.was_given && !is_open(each))
          ways.insert(ways.end(), each.ways.begin(), each.ways.end());
      }
    }
    return ways;
  }

  static bool lacks_keeper(const route& way) noexcept {
    const auto line = way.keeper.lock();
    return !way.ways.empty() && !way.ways.front().to.is_loopback() && !(line && line->is_alive());
  }

  task<> open(route& way) {
    // A replugged interface has a new index, which is part of a link-local address.
    if (!way.was_given && !way.ways.empty()) way.ways = tcp_transport::ways_for(way.ends);
    if (!is_open(way)) {
      std::vector<tcp_way> ways = way.ways.empty() ? any_ways() : way.ways;
      co_await opener_.open_lane(way, std::move(ways));
    }
    if (lacks_keeper(way)) co_await opener_.open_keeper(way);
    while (is_open(way) && !lane_on(way)->proven) co_await channel_->changed().wait();
  }

  duration longest_pause(const route& way) const noexcept {
    if (has_lived(way) || way.was_given)
      return std::chrono::milliseconds(way.ways.empty() ? 1000 : 400);
    return std::chrono::seconds(way.ends.likely && !way.ways.empty() ? 1 : 30);
  }

  void mark_tried(route& way) noexcept {
    if (!std::exchange(way.tried, true)) channel_->changed().notify_all();
  }

  /// Whether a route that is not wanted now may be once the first attempts of others are over.
  bool waits_for_others(const route& way) const noexcept {
    return way.was_given && std::any_of(routes_.begin(), routes_.end(), [](const route& other) {
             return !other.was_given && !other.ways.empty() && other.ends.likely && !other.tried;
           });
  }

  /// A wrong guess on RDMA holds a helper thread for a second, so likely routes try a port first.
  bool gives_way(const route& way) const noexcept {
    if (way.ends.likely || way.ends.local.kind != lane_kind::verbs) return false;
    return std::any_of(routes_.begin(), routes_.end(), [&](const route& other) {
      return other.ends.likely && !other.tried &&
             (same_place(other.ends.local, way.ends.local) ||
              same_place(other.ends.remote, way.ends.remote));
    });
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): the frame keeps `self` alive.
  task<> maintain(std::shared_ptr<dialler> /*self*/, route& way) {
    if (!way.ends.likely) co_await sleep(head_start);
    while (gives_way(way)) co_await channel_->changed().wait();
    duration pause{};
    time_point opened = clock::now();
    // A route that has worked is never forgotten: the news of its return might need that very
    // route.
    while (way.offered || has_lived(way) || is_open(way)) {
      if (is_open(way) ? !lacks_keeper(way) : !is_wanted(way)) {
        if (!waits_for_others(way)) mark_tried(way);
        co_await channel_->changed().wait();
        if (opened != never && clock::now() - opened >= steady_life) pause = {};
        continue;
      }
      if (pause > duration::zero()) co_await when_any(sleep(pause), rerouted_.wait());
      pause = std::clamp(2 * pause, shortest_pause, longest_pause(way));
      if (!is_open(way) && !is_wanted(way)) continue;
      const result<> outcome = co_await attempt(open(way));
      if (outcome.code() == errc::cancelled) outcome.value();
      opened = outcome ? clock::now() : never;
      if (!outcome) {
        way.last_failure = outcome.error().what();
        log(log_level::debug, "no lane from ", way.ends.local.name, " to ", channel_->peer_name(),
            ": ", way.last_failure);
      }
      mark_tried(way);
    }
    routes_.remove_if([&](const route& each) { return &each == &way; });
    channel_->changed().notify_all();
  }

  /// Brings the routes in line with both sides' endpoints, and returns those that are new.
  std::vector<route*> find_routes() {
    std::vector<route*> fresh;
    for (route& each : routes_) each.offered = each.was_given;
    for (const lane_kind kind : lane_kinds) {
      const auto of_kind = [kind](std::vector<endpoint> ends) {
        std::erase_if(ends, [kind](const endpoint& end) { return end.kind != kind; });
        return ends;
      };
      const std::vector<endpoint> here = of_kind(local_);
      if (here.empty()) continue;
      for (pairing& ends : transport_for(channel_->loop(), kind)->pair(here, of_kind(remote_))) {
        auto known = std::find_if(routes_.begin(), routes_.end(),
                                  [&](const route& each) { return same_places(each.ends, ends); });
        if (known == routes_.end() && routes_.size() >= max_routes) continue;
        if (known == routes_.end()) fresh.push_back(&*(known = routes_.emplace(known)));
        if (kind == lane_kind::tcp) known->ways = tcp_transport::ways_for(ends);
        known->ends = std::move(ends);
        known->offered = true;
      }
    }
    return fresh;
  }

  void look_for_changes() {
    bool changed = false;
    if (std::optional<std::string> note = channel_->take_note()) {
      remote_ = decode_endpoints(std::move(*note));
      changed = true;
    }
    if (const std::uint64_t now = surveyor_->generation(); now != std::exchange(generation_, now)) {
      std::vector<endpoint> found =
          surveyor_->endpoints(channel_->settings().lanes, !over_loopback_);
      changed |= found != local_;
      local_ = std::move(found);
    }
    if (!changed) return;
    for (route* each : find_routes()) channel_->spawn(maintain(shared_from_this(), *each));
    rerouted_.notify_all();
    channel_->changed().notify_all();
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): the frame keeps `self` alive.
  task<> watch_endpoints(std::shared_ptr<dialler> /*self*/) {
    for (;;) {
      co_await sleep(surveyor::period);
      try {
        look_for_changes();
      } catch (const error& failure) {
        if (failure.code() == errc::protocol_error) channel_->protocol().reject(failure.what());
        log(log_level::info, "cannot look for new lanes to ", channel_->peer_name(), ": ",
            failure.what());
      }
    }
  }

  std::string complaint_of(lane_kind kind) const {
    const transport* source = channel_->settings().lanes.allows_some(kind)
                                  ? transport_for(channel_->loop(), kind)
                                  : nullptr;
    return source != nullptr ? source->complaint() : "";
  }

  std::string explain_no_lane() const {
    const auto list_of = [](const std::vector<endpoint>& ends) {
      std::string names;
      for (const endpoint& end : ends) {
        names += concat(names.empty() ? "" : ", ", to_string(end.kind));
        if (!end.name.empty()) names += concat(":", end.name);
      }
      return names.empty() ? "only the address that was dialled" : names;
    };
    std::string text = concat("no lane may carry data. This side has ", list_of(local_),
                              "; the peer offers ", list_of(remote_));
    for (const std::string& remark :
         {channel_->settings().lanes.describe(), complaint_of(lane_kind::verbs),
          channel_->protocol().cause()}) {
      if (!remark.empty()) text += concat("; ", remark);
    }
    for (const route& each : routes_) {
      const std::string name = concat(to_string(each.ends.local.kind), ":", each.ends.local.name);
      if (is_open(each))
        text += concat("; ", name, " connects, but one side's USBRDMA_LANES rules it out");
      if (!is_open(each) && !each.last_failure.empty())
        text += concat("; ", name, " to ", each.ends.remote.name, ": ", each.last_failure);
    }
    if (local_.empty()) text += ". `usbrdma doctor` lists this side's interfaces and RDMA devices";
    return text;
  }

  void announce_fallback() const {
    std::string reason = complaint_of(lane_kind::verbs);
    for (const route& each : routes_) {
      if (each.ends.local.kind != lane_kind::tcp && is_open(each)) return;
      if (each.ends.local.kind == lane_kind::verbs && each.ends.likely) reason = each.last_failure;
    }
    if (!reason.empty()) announce("using TCP, because RDMA is not available: ", reason);
  }

  std::shared_ptr<connection> channel_;
  surveyor* surveyor_;
  route_opener opener_;
  bool over_loopback_;
  std::uint64_t generation_ = 0;
  std::vector<endpoint> local_;
  std::vector<endpoint> remote_;
  std::list<route> routes_;
  signal rerouted_;
};

}  // namespace usbrdma::detail
