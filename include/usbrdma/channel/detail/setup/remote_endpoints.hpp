#pragma once

// The accepting side's endpoints, as the connecting side has last heard of them.

#include <algorithm>
#include <list>
#include <string>
#include <vector>

#include <usbrdma/channel/detail/lane_table.hpp>
#include <usbrdma/channel/detail/setup/handshake.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A list comes when the channel opens, in notes, and with the reply to a lane's handshake. Those
/// can overtake each other, so each has a revision.
class remote_endpoints {
 public:
  const std::vector<endpoint>& all() const noexcept { return latest_; }
  std::uint32_t revision() const noexcept { return revision_; }

  /// True once after each new list.
  bool take_change() noexcept { return std::exchange(changed_, false); }

  [[gnu::cold]] void take(std::string encoded) {
    record_reader list(std::move(encoded));
    std::vector<endpoint> ends = decode_endpoints(list);
    for (const endpoint& end : ends) {
      if (end.kind == control_kind) interface_of(end);  // It throws if the details are malformed.
    }
    // The first release sends no revision, and sends lists in order.
    const auto revision = list.at_end() ? revision_ : list.get<std::uint32_t>("revision");
    if (revision < revision_) return;
    revision_ = revision;
    latest_ = std::move(ends);
    changed_ = true;
  }

  /// The list, and the addresses that lanes have reached and that it no longer has. While no lane
  /// works the peer cannot say that a cable is back, so those are worth a try.
  [[gnu::cold]] std::vector<endpoint> with_former(const std::list<lane_record>& lanes) const {
    std::vector<endpoint> ends = latest_;
    for (const lane_record& lane : lanes) {
      const endpoint& reached = lane.ends.remote;
      if (!lane.has_been_up || reached.kind != control_kind || reached.details.empty()) continue;
      network_interface former = interface_of(reached);
      std::uint32_t namesakes = 0;
      for (const endpoint& end : ends) {
        if (end.kind != control_kind) continue;
        const network_interface listed = interface_of(end);
        std::erase_if(former.subnets, [&](const subnet& own) { return listed.owns(own.host); });
        if (end.name == former.name) ++namesakes;
      }
      if (former.subnets.empty()) continue;
      ends.push_back(endpoint_for(former));
      ends.back().index = namesakes;
    }
    return ends;
  }

 private:
  std::vector<endpoint> latest_;
  std::uint32_t revision_ = 0;
  bool changed_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
