#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include <usbrdma/lanes/verbs_handshake.hpp>

namespace usbrdma::detail {

/// Offers each usable RDMA port, which on USB4 is each rail, and opens one queue pair for it.
class verbs_transport final : public transport, blocking_call {
 public:
  explicit verbs_transport(event_loop& loop) : loop_(&loop) {}

  /// Opening a card takes milliseconds. So while channels keep asking, they get the last answer and
  /// the next is worked out off the loop.
  std::vector<endpoint> survey() override {
    const duration age = clock::now() - surveyed_;
    if (surveyed_ == time_point() || age > std::chrono::seconds(3)) {
      adopt(take_stock());
    } else if (age > std::chrono::milliseconds(200) && !refreshing_) {
      if (stock_.devices == 0) {
        adopt(take_stock());  // Not worth a thread.
      } else {
        loop_->offload(*this);
        refreshing_ = true;
      }
    }
    return stock_.endpoints;
  }

  std::string complaint() const override {
    return stock_.complaint.empty() ? mismatch_ : stock_.complaint;
  }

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
  struct stock {
    std::size_t devices = 0;
    std::vector<endpoint> endpoints;
    std::string complaint;
  };

  static stock take_stock() {
    stock found;
    for (const port_facts& port : survey_ports()) {
      const verbs::device_info& info = port.info;
      ++found.devices;
      if (!info.problem.empty()) {
        found.complaint +=
            concat(found.complaint.empty() ? "" : "; ", info.name, ": ", info.problem);
        continue;
      }
      record_writer details;
      offer_of(port).write(details);
      // The netdev of a USB4 rail only lends it a GID, and may be any other wire.
      found.endpoints.push_back({lane_kind::verbs, info.name, info.port,
                                 info.usb4 ? port.usb4.interface : info.netdev, details.data()});
    }
    if (found.devices == 0) {
      found.complaint = "libibverbs finds no RDMA device. `usbrdma doctor` may say why";
    }
    return found;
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

  void adopt(stock found) noexcept {
    stock_ = std::move(found);
    surveyed_ = clock::now();
  }

  void perform() noexcept override { next_ = take_stock(); }

  void run() noexcept override {
    adopt(std::move(next_));
    refreshing_ = false;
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
  stock stock_;
  time_point surveyed_;
  std::string mismatch_;
  /// The helper thread's, while `refreshing_`.
  stock next_;
  bool refreshing_ = false;
};

}  // namespace usbrdma::detail
