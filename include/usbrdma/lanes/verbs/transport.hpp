#pragma once

// Finds and opens RDMA lanes.

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include <usbrdma/lanes/verbs/handshake.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Offers each usable RDMA port, which on USB4 is each rail, and opens one queue pair for it.
class verbs_transport final : public transport {
 public:
  explicit verbs_transport(event_loop& loop) : loop_(&loop) {}

  /// Opening a card takes milliseconds, so the result is cached briefly.
  [[gnu::cold]] survey_result survey() override {
    if (clock::now() < stale_from_) return surveyed_;
    surveyed_ = survey_devices();
    stale_from_ = clock::now() + std::chrono::milliseconds(100);
    return surveyed_;
  }

  std::string no_pairing_reason() const override { return mismatch_; }

  [[gnu::cold]] std::vector<pairing> pair(std::span<const endpoint> local,
                                          std::span<const endpoint> remote,
                                          std::span<const pairing> wires) override {
    std::vector<pairing> pairings = port_pairing(local, remote).find(wires);
    mismatch_.clear();
    if (pairings.empty() && !local.empty() && !remote.empty()) {
      mismatch_ =
          concat("no RDMA port here is on a link with one of the peer's. Here: ", describe(local),
                 ". There: ", describe(remote));
    }
    return pairings;
  }

  task<std::unique_ptr<lane>> dial(record_socket& control, const pairing& ends) override {
    return open(control, ends, verbs_handshake::role::connecting);
  }

  task<std::unique_ptr<lane>> answer(record_socket& control, const pairing& ends) override {
    return open(control, ends, verbs_handshake::role::accepting);
  }

 private:
  [[gnu::cold]] survey_result survey_devices() const {
    survey_result found;
    const std::vector<port_facts> ports = survey_ports(settings_);
    for (const port_facts& port : ports) {
      if (port.info.problem.empty()) {
        found.endpoints.push_back(endpoint_of(port));
      } else {
        found.faults.push_back({lane_kind::verbs, port.info.name, port.cable, port.info.problem,
                                port.info.active || !port.was_queried});
      }
    }
    if (std::ranges::any_of(ports, [](const port_facts& port) { return port.info.usb4; })) {
      add_refused_cables(ports, found.faults);
    }
    if (!ports.empty()) return found;
    for (const std::string& name : entries_starting(sysfs_ + "/class/infiniband", "")) {
      found.faults.push_back({lane_kind::verbs, name, "",
                              "the kernel has it, but libibverbs finds no device. "
                              "`usbrdma doctor` can say why"});
      break;
    }
    return found;
  }

  void add_refused_cables(const std::vector<port_facts>& ports,
                          std::vector<port_fault>& faults) const {
    for (const unsigned domain : usb4_domains_with_peers(sysfs_)) {
      const std::string cable = usb4_cable_name(domain);
      if (std::ranges::count(ports, cable, &port_facts::cable) != 0) continue;
      if (std::ranges::count(faults, cable, &port_fault::cable) != 0) continue;
      faults.push_back({lane_kind::verbs, concat(usb4_name_prefix, domain * usb4_names_per_domain),
                        cable,
                        "its cable is plugged in, but the driver has made no device for it, as on "
                        "a stock kernel with a second cable. `usbrdma doctor` can say why"});
    }
  }

  static std::string describe(std::span<const endpoint> places) {
    std::string text;
    for (const offered_cable& port : read_offers(places)) {
      text += concat(text.empty() ? "" : "; ", printable(port.rails.front()->name));
      if (port.offer.usb4) {
        text += concat(" joins ", quote(port.offer.near), " to ", quote(port.offer.far));
      } else {
        text += concat(" has ", gids_text(port.offer));
      }
    }
    return text;
  }

  /// The lanes of a cable share one open device, so a region is pinned once for all of them. Only
  /// the lanes own the device, so it closes with the last of them. The kernel cannot remove a
  /// device that is open.
  [[gnu::cold]] std::pair<std::shared_ptr<verbs_domain>, port_facts> open_port(
      const endpoint& place) {
    record_reader details(place.details);
    const std::lock_guard lock(domains_mutex_);
    std::weak_ptr<verbs_domain>& known = domains_[port_offer::read(details).cable];
    if (std::shared_ptr<verbs_domain> shared = known.lock()) {
      try {
        return {shared, shared->describe_usable()};
      } catch (const error&) {
        known.reset();  // The device may be being removed. Leave it to its lanes, and open it anew.
      }
    }
    const auto opened = std::make_shared<verbs_domain>(
        *loop_, place.name, static_cast<std::uint8_t>(place.index), settings_);
    known = opened;
    return {opened, opened->describe_usable()};
  }

  [[gnu::cold]] task<std::unique_ptr<lane>> open(record_socket& control, pairing ends,
                                                 verbs_handshake::role side) {
    // The accepting side pins memory only for a lane that the connecting side has memory for. Where
    // the memlock limit allows one lane, the two could otherwise each choose a different one.
    std::optional<record_reader> hello;
    if (side == verbs_handshake::role::accepting) {
      record_reader received = co_await control.receive();
      hello = std::move(received);
    }
    // Capturing `this` is safe: the loop waits for its blocking pool before it destroys this
    // transport.
    auto make = [this, place = ends.local] {
      auto [domain, facts] = open_port(place);
      facts.info.name = place.name;
      return verbs_resources(*loop_, domain, std::move(facts));
    };
    verbs_resources made = co_await offload(std::move(make), "opening an RDMA device");
    verbs_handshake handshake(*loop_, control, side, std::move(made), ends.variant);
    co_return co_await handshake.run(hello);
  }

  event_loop* loop_;
  const verbs_settings settings_ = verbs_settings::from_environment();
  const std::string sysfs_ = sysfs_root();
  std::string mismatch_;

  // These belong to whichever thread runs `survey`.
  survey_result surveyed_;
  time_point stale_from_;

  std::mutex domains_mutex_;
  std::map<std::string, std::weak_ptr<verbs_domain>> domains_;
};

inline constexpr lane_kind_traits verbs_traits{
    .kind = lane_kind::verbs,
    .transport_of = transport_service<verbs_transport>,
    .name_syntax = "DEVICE",
    .hardware = "RDMA",
    .exclusive_ends = true,
    .check_environment = [] { static_cast<void>(verbs_settings::from_environment()); },
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
