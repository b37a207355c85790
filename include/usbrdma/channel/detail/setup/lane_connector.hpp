#pragma once

// The connecting side's background tasks, which open a channel's lanes and reopen lost ones.

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include <usbrdma/channel/detail/setup/local_endpoints.hpp>
#include <usbrdma/channel/detail/setup/route_table.hpp>
#include <usbrdma/channel/detail/setup/setting_faults.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Finds the routes to the peer, opens a lane on each, and opens it again when it is lost, for as
/// long as the channel lives.
class lane_connector : public std::enable_shared_from_this<lane_connector>, immovable {
 public:
  /// Over the loopback no interface is looked at.
  lane_connector(std::shared_ptr<connection> channel, peer_ports ports, bool over_loopback)
      : channel_(std::move(channel)),
        opener_(*channel_, ports, remote_),
        routes_(*channel_),
        over_loopback_(over_loopback),
        local_(channel_->loop()) {}

  /// `given` are the addresses that the user dialled, each with the interface that leads there. It
  /// waits until the first lanes are up, and throws if none may carry data.
  task<> start(std::vector<tcp_way> given, remote_endpoints offered) {
    survey_result found = co_await survey();
    local_.update(std::move(found));
    remote_ = std::move(offered);
    start_routes(given);

    const time_point began = clock::now();
    const auto worth_a_wait = [&](const route& each) {
      const duration wait_limit = each.ends.likely ? likely_wait : unlikely_wait;
      return !each.tried && (clock::now() - began < wait_limit || !channel_->lanes().any_carries());
    };
    while (!channel_->has_ended() && std::ranges::any_of(routes_.all(), worth_a_wait)) {
      co_await wait_for(channel_->changed(), unlikely_wait, "looking for lanes");
    }
    if (!channel_->lanes().any_carries()) throw error(errc::no_lane, explain_no_lane());
    for (const lane_kind_traits& kind : lane_kinds) announce_fallback_from(kind);
    warn_of_cables(duration::zero());
  }

 private:
  static constexpr duration head_start = std::chrono::milliseconds(30);
  static constexpr duration likely_wait = std::chrono::seconds(3);
  static constexpr duration unlikely_wait = std::chrono::milliseconds(150);
  static constexpr duration shortest_pause = std::chrono::milliseconds(10);
  static constexpr duration filtered_pause = std::chrono::seconds(30);
  /// A lane that stayed up at least this long is redialled without a pause.
  static constexpr duration stable_session_time = std::chrono::seconds(1);

  [[gnu::cold]] task<survey_result> survey() const {
    return channel_->loop().service<endpoint_survey>().survey(channel_->settings().lanes,
                                                              !over_loopback_);
  }

  [[gnu::cold]] void start_routes(const std::vector<tcp_way>& given) {
    for (const tcp_way& way : given) routes_.add_given(way);
    remote_.take_change();
    routes_.update(local_.all(), remote_.all());
    for (route& each : routes_.all()) channel_->spawn(maintain(shared_from_this(), each));
    channel_->spawn(watch_endpoints(shared_from_this()));
  }

  bool lacks_heartbeat(const route& way) const noexcept {
    if (way.ways.empty()) return false;
    // The loopback cannot be unplugged, so one heartbeat connection serves all its routes.
    if (way.ways.front().to.is_loopback()) return !channel_->heartbeats().has_active();
    const auto entry = way.heartbeat.connection.lock();
    return !(entry && entry->is_alive());
  }

  [[gnu::cold]] task<> open(route& way) {
    // A replugged interface has a new index, which is part of a link-local address.
    if (way.is_found_interface()) way.ways = control_transport::ways_for(way.ends);
    if (!routes_.is_open(way)) {
      std::vector<tcp_way> ways = way.ways.empty() ? routes_.any_ways() : way.ways;
      co_await opener_.open_lane(way, std::move(ways));
    }
    if (routes_.is_open(way) && lacks_heartbeat(way)) co_await opener_.open_heartbeat(way);
    while (routes_.is_open(way) && !routes_.lane_on(way)->proven) {
      co_await channel_->changed().wait();
    }
  }

  duration longest_pause(const route& way) const noexcept {
    if (routes_.has_been_up(way) || way.was_given || is_cut_off_)
      return std::chrono::milliseconds(way.ways.empty() ? 1000 : 400);
    return std::chrono::seconds(way.ends.likely && !way.ways.empty() ? 1 : 30);
  }

  void mark_tried(route& way) noexcept {
    if (!std::exchange(way.tried, true)) channel_->changed().notify_all();
  }

  /// Stops dialling a route if only a system setting can mend it, and says so.
  [[gnu::cold]] void check_settings(route& way) {
    if (way.fault != setting_fault::none) return;
    const setting_fault fault = find_setting_fault(way, routes_);
    if (fault == setting_fault::none) return;
    way.fault = fault;
    way.fault_found = clock::now();
    if (is_first_warning(std::string(describe(fault)))) {
      log(log_level::warn, way.ends.local.name, " cannot be used to reach ", channel_->peer_name(),
          ": ", describe(fault));
    }
    route* added = fault == setting_fault::arp_flux ? routes_.fall_back_from(way) : nullptr;
    if (added != nullptr) channel_->spawn(maintain(shared_from_this(), *added));
    channel_->changed().notify_all();
  }

  /// A cable that is out, or a peer that computes, looks the same as a reverse-path filter. So such
  /// routes are dialled afresh now and then, and when a link has changed.
  void retry_filtered_routes(bool links_changed) noexcept {
    for (route& each : routes_.all()) {
      if (each.fault != setting_fault::reverse_path_filter) continue;
      if (!links_changed && clock::now() - each.fault_found < filtered_pause) continue;
      each.fault = setting_fault::none;
      each.failing_since = never;
      channel_->changed().notify_all();
    }
  }

  void note_attempt(route& way, unsigned variant, const result<>& outcome) {
    wires_changed_ |=
        way.is_found_interface() && (!way.tried || way.is_failing() == outcome.has_value());
    way.failing_since = outcome ? never : std::min(way.failing_since, clock::now());
    if (outcome) {
      way.variant = 0;
      way.first_variant_works = variant == 0;
    } else {
      log(log_level::debug, "no lane from ", way.ends.local.name, " to ", channel_->peer_name(),
          ": ", outcome.error().what());
      // The first variant is the one that should have worked.
      if (variant == 0) way.last_failure = outcome.error().what();
    }
    const bool moves_on = outcome.code() == errc::device_error && !way.first_variant_works;
    if (moves_on) ++way.variant;
    way.tried |= !moves_on || way.variant >= way.ends.variants;
    channel_->changed().notify_all();
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): the frame keeps `self` alive.
  [[gnu::cold]] task<> maintain(std::shared_ptr<lane_connector> /*self*/, route& way) {
    if (!way.ends.likely) co_await sleep(head_start);
    duration pause{};
    time_point opened = clock::now();
    std::uint64_t changes_seen = changes_;
    while (routes_.is_kept(way)) {
      routes_.check_heartbeat(way);
      if (routes_.is_open(way) ? !lacks_heartbeat(way) : !routes_.is_wanted(way)) {
        if (!routes_.waits_for_others(way)) mark_tried(way);
        co_await channel_->changed().wait();
        if (opened != never && clock::now() - opened >= stable_session_time) pause = {};
        continue;
      }
      if (pause > duration::zero()) co_await wait_for(rerouted_, pause);
      // A new address takes a moment to become usable, so the back-off starts again.
      if (std::exchange(changes_seen, changes_) != changes_) pause = {};
      // Wait here, not by restarting the loop. That would repeat the pause, and a conflicting route
      // with the same pause would always go first.
      while (!way.was_given && !routes_.is_open(way) && routes_.waits_for_others(way)) {
        co_await channel_->changed().wait();
      }
      if (way.tried && !routes_.is_open(way)) check_settings(way);
      if (!routes_.is_open(way) && !(routes_.is_kept(way) && routes_.is_wanted(way))) continue;
      const unsigned variant = way.variant % way.ends.variants;
      pause = std::clamp(2 * pause, shortest_pause, longest_pause(way));
      way.opening = true;
      const result<> outcome = co_await attempt(open(way));
      way.opening = false;
      if (outcome.code() == errc::cancelled) outcome.value();
      opened = outcome ? clock::now() : never;
      note_attempt(way, variant, outcome);
      if (remote_.take_change()) reroute(true);
      if (outcome) routes_.close_replaced_lanes();
    }
    routes_.remove(way);
    channel_->changed().notify_all();
  }

  /// Call it when either side's endpoints, or only what is known of the wires, may have changed.
  [[gnu::cold]] void reroute(bool endpoints_changed) {
    routes_.close_misnamed_lanes(local_.all(), remote_.all());
    is_cut_off_ = !channel_->lanes().any_carries();
    const std::vector<endpoint> remote =
        is_cut_off_ ? remote_.with_former(channel_->lanes().all()) : remote_.all();
    for (route* each : routes_.update(local_.all(), remote)) {
      channel_->spawn(maintain(shared_from_this(), *each));
    }
    channel_->changed().notify_all();
    if (!endpoints_changed) return;
    ++changes_;
    rerouted_.notify_all();
  }

  /// `changed` says whether this side's endpoints have.
  void apply_changes(bool changed) {
    if (std::optional<std::string> note = channel_->take_note()) remote_.take(std::move(*note));
    changed |= remote_.take_change();
    changed |= is_cut_off_ == channel_->lanes().any_carries();
    if (std::exchange(wires_changed_, false) || changed) reroute(changed);
    routes_.close_replaced_lanes();
    routes_.close_crossed_lanes();
    warn_of_cables(cable_settling_time);
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): the frame keeps `self` alive.
  [[gnu::cold]] task<> watch_endpoints(std::shared_ptr<lane_connector> /*self*/) {
    for (;;) {
      co_await sleep(device_monitor::period);
      try {
        bool changed = false;
        const bool links_changed = local_.needs_survey();
        if (links_changed) {
          survey_result found = co_await survey();
          changed = local_.update(std::move(found));
        }
        retry_filtered_routes(links_changed);
        apply_changes(changed);
      } catch (const error& failure) {
        if (failure.code() == errc::cancelled) throw;
        if (failure.code() == errc::protocol_error) channel_->protocol().reject(failure.what());
        log(log_level::info, "cannot look for new lanes to ", channel_->peer_name(), ": ",
            failure.what());
      }
    }
  }

  /// What is wrong with this side's ports of a kind, or else why none pairs with the peer's.
  std::string problem_with(lane_kind kind) const {
    std::string text;
    for (const port_fault& fault : local_.faults()) {
      if (fault.kind == kind)
        text += concat(text.empty() ? "" : "; ", fault.name, ": ", fault.problem);
    }
    if (!text.empty() || !channel_->settings().lanes.allows_some(kind)) return text;
    return transport_for(channel_->loop(), kind).no_pairing_reason();
  }

  [[gnu::cold]] std::string explain_no_lane() const {
    const auto list_of = [](const std::vector<endpoint>& ends) {
      std::string names;
      for (const endpoint& end : ends) names += concat(names.empty() ? "" : ", ", lane_name(end));
      return names.empty() ? "only the address that was dialled" : names;
    };
    std::string text = concat("no lane may carry data. This side has ", list_of(local_.all()),
                              "; the peer offers ", list_of(remote_.all()));
    const auto remark = [&text](const std::string& words) {
      if (!words.empty()) text += concat("; ", words);
    };
    remark(channel_->settings().lanes.describe());
    for (const lane_kind_traits& each : lane_kinds) remark(problem_with(each.kind));
    remark(channel_->protocol().cause());
    remark(channel_->obstacle());
    for (const route& each : routes_.all()) {
      const std::string name = lane_name(each.ends.local);
      if (routes_.is_open(each))
        text += concat("; ", name, " connects, but one side's USBRDMA_LANES rules it out");
      if (!routes_.is_open(each) && !each.last_failure.empty())
        text += concat("; ", name, " to ", each.ends.remote.name, ": ", each.last_failure);
    }
    if (local_.all().empty())
      text += ". `usbrdma doctor` lists this side's interfaces and RDMA devices";
    return text;
  }

  /// If the channel has opened with TCP alone, says why the hardware of `better` is not used. The
  /// cables that the message names get no further warning.
  void announce_fallback_from(const lane_kind_traits& better) const {
    if (better.hardware.empty()) return;
    const route* failed = nullptr;
    for (const route& each : routes_.all()) {
      if (each.ends.local.kind != control_kind && routes_.is_open(each)) return;
      if (each.ends.local.kind == better.kind && each.ends.likely) failed = &each;
    }
    const std::string reason = failed != nullptr ? failed->last_failure : problem_with(better.kind);
    if (reason.empty()) return;
    announce("using TCP, because ", better.hardware, " is not available: ", reason);
    if (failed != nullptr) {
      is_first_warning(failed->ends.cable);
      return;
    }
    for (const port_fault& fault : local_.faults()) {
      if (fault.kind == better.kind && fault.deserves_warning) is_first_warning(fault.cable);
    }
  }

  /// Warns of the cables that have been of no use for at least `time`.
  void warn_of_cables(duration time) {
    local_.warn_of_faults(*channel_, time);
    const time_point since = clock::now() - time;
    for (route& each : routes_.all()) {
      const bool should_work = !traits_of(each.ends.local.kind).hardware.empty() && each.offered &&
                               each.ends.likely && each.tried && routes_.is_wanted(each);
      if (!should_work || each.failing_since > since || !needs_cables(*channel_)) continue;
      if (std::exchange(each.was_warned_of, true) || !is_first_warning(each.ends.cable)) continue;
      log(log_level::warn, each.ends.local.name, " cannot be used to reach ", channel_->peer_name(),
          ": ", each.last_failure);
    }
  }

  std::shared_ptr<connection> channel_;
  remote_endpoints remote_;
  route_opener opener_;
  route_table routes_;
  bool over_loopback_;
  local_endpoints local_;
  bool is_cut_off_ = false;  // Whether no lane could carry data at the last `reroute`.
  std::uint64_t changes_ = 0;
  bool wires_changed_ = false;
  signal rerouted_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
