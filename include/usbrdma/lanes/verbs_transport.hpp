#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include <usbrdma/lanes/verbs_handshake.hpp>

namespace usbrdma::detail {

/// Offers each usable RDMA port, which on USB4 is each rail, and opens one queue pair for it.
class verbs_transport final : public transport {
 public:
  explicit verbs_transport(event_loop& loop) : loop_(&loop) {}

  /// Opening a card takes milliseconds, so channels that ask together share one answer.
  std::vector<endpoint> survey() override {
    if (clock::now() >= stale_from_) take_stock();
    return endpoints_;
  }

  std::string complaint() const override { return problems_.empty() ? mismatch_ : problems_; }

  std::vector<pairing> pair(std::span<const endpoint> local,
                            std::span<const endpoint> remote) override {
    std::vector<pairing> pairings = pair_ports(local, remote);
    mismatch_.clear();
    if (pairings.empty() && !local.empty() && !remote.empty()) {
      mismatch_ =
          concat("no RDMA port here is on a link with one of the peer's. Here: ", describe(local),
                 ". There: ", describe(remote));
    }
    return pairings;
  }

  task<std::unique_ptr<lane>> dial(parley& talk, const pairing& ends) override {
    return open(talk, ends.local, verbs_handshake::role::dialler);
  }

  task<std::unique_ptr<lane>> answer(parley& talk, const pairing& ends) override {
    return open(talk, ends.local, verbs_handshake::role::answerer);
  }

 private:
  void take_stock() {
    endpoints_.clear();
    problems_.clear();
    const std::vector<port_facts> ports = survey_ports();
    for (const port_facts& port : ports) {
      const verbs::device_info& info = port.info;
      if (!info.problem.empty()) {
        problems_ += concat(problems_.empty() ? "" : "; ", info.name, ": ", info.problem);
        continue;
      }
      record_writer details;
      offer_of(port).write(details);
      // The netdev of a USB4 rail only lends it a GID, and may be any other wire.
      endpoints_.push_back({lane_kind::verbs, info.name, info.port,
                            info.usb4 ? port.usb4.interface : info.netdev, details.data()});
    }
    const std::vector<std::string> in_kernel = entries_starting("/sys/class/infiniband", "");
    if (ports.empty() && !in_kernel.empty()) {
      problems_ = concat("the kernel has ", in_kernel.front(), ", but libibverbs finds no device. ",
                         "`usbrdma doctor` can say why");
    }
    stale_from_ = clock::now() + std::chrono::milliseconds(100);
  }

  static std::string describe(std::span<const endpoint> places) {
    std::string text;
    for (const offered_port& port : read_offers(places)) {
      text += concat(text.empty() ? "" : "; ", printable(port.place->name));
      if (port.offer.usb4) {
        text += concat(" joins ", quote(port.offer.near), " to ", quote(port.offer.far));
      } else {
        text += concat(" has ", gids_text(port.offer));
      }
    }
    return text;
  }

  /// The rails of a cable share one open device, so a region is pinned once for all of them. It is
  /// the lanes that own it: it closes with the last, as the removal of a device requires.
  std::pair<std::shared_ptr<verbs_domain>, port_facts> open_port(const endpoint& place) {
    record_reader details(place.details);
    std::weak_ptr<verbs_domain>& known = domains_[port_offer::read(details).cable];
    if (std::shared_ptr<verbs_domain> shared = known.lock()) {
      try {
        return {shared, shared->describe_usable()};
      } catch (const error&) {
        known.reset();  // It may be on its way out, so leave it to the lanes that still hold it.
      }
    }
    const auto opened = std::make_shared<verbs_domain>(loop_->memory(), place.name,
                                                       static_cast<std::uint8_t>(place.index),
                                                       verbs_domain::regions::writable_by_peers);
    known = opened;
    return {opened, opened->describe_usable()};
  }

  task<std::unique_ptr<lane>> open(parley& talk, endpoint place, verbs_handshake::role side) {
    std::pair<std::shared_ptr<verbs_domain>, port_facts> port = open_port(place);
    port.second.info.name = place.name;
    verbs_handshake handshake(*loop_, talk, side, std::move(port.first), std::move(port.second));
    co_return co_await handshake.run();
  }

  event_loop* loop_;
  std::map<std::string, std::weak_ptr<verbs_domain>> domains_;
  std::vector<endpoint> endpoints_;
  std::string problems_;
  std::string mismatch_;
  time_point stale_from_;
};

}  // namespace usbrdma::detail
