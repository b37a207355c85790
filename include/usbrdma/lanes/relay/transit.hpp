#pragma once

// The circuits that pass through a rank, and the forwarding of their cells.

#include <array>
#include <map>
#include <utility>

#include <usbrdma/lanes/relay/hops.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::relay {

/// Holds at most one circuit from each opener to each target, and each has at most `window` cells
/// of data on their way in each direction. That bounds a relay's memory.
class transit_table : immovable {
 public:
  transit_table(hop_set& hops, const time_point& now) : hops_(&hops), now_(&now) {}

  bool empty() const noexcept { return circuits_.empty(); }

  /// When a circuit between each two ends was last closed, unless their channel is known to have
  /// ended. A link anywhere on its path may have failed, so they may want another.
  const std::map<circuit_ends, time_point>& closed() const noexcept { return closed_; }

  /// Forwards a cell of the kind `open`. False if a later circuit has replaced it already.
  bool open(const cell_header& header, rank_id from, rank_id to) {
    const auto earlier = circuits_.find(ends_of(header.circuit));
    if (earlier != circuits_.end()) {
      if (earlier->second.id.serial >= header.circuit.serial) return false;
      close(earlier->second);
    }
    circuits_[ends_of(header.circuit)] = {header.circuit, {from, to}};
    hops_->forward(to, header);
    return true;
  }

  /// Forwards any other cell of a circuit, or drops it if that is closed.
  void forward(const cell_header& header, bool has_payload, rank_id from) {
    const auto found = circuits_.find(ends_of(header.circuit));
    if (found == circuits_.end() || found->second.id != header.circuit) return;
    circuit& way = found->second;
    expect(from == way.neighbours[0] || from == way.neighbours[1], "sender of a cell");
    const std::size_t near = from == way.neighbours[0] ? 0 : 1;
    if (header.kind == cell_kind::accept)
      expect(near == 1 && !std::exchange(way.is_accepted, true), "acceptance of a circuit");
    if (header.kind == cell_kind::data) {
      expect(way.is_accepted && (has_payload || header.credit > 0), "data of a circuit");
      expect(header.credit <= way.in_flight.at(1 - near), "credit of a circuit");
      way.in_flight.at(1 - near) -= header.credit;
      expect(!has_payload || ++way.in_flight.at(near) <= window, "window of a circuit");
    }
    hops_->forward(way.neighbours.at(1 - near), header);
    if (header.kind != cell_kind::close) return;
    circuits_.erase(found);
    closed_[ends_of(header.circuit)] = *now_;
    if (header.credit != channel_ended) return;
    closed_.erase(ends_of(header.circuit));
    closed_.erase({header.circuit.target, header.circuit.opener});
  }

  /// Closes the circuits that use the link to `neighbour`.
  void close_over(rank_id neighbour) {
    std::erase_if(circuits_, [&](const auto& entry) {
      const circuit& way = entry.second;
      if (way.neighbours[0] != neighbour && way.neighbours[1] != neighbour) return false;
      close(way);
      closed_[entry.first] = *now_;
      return true;
    });
  }

 private:
  struct circuit {
    circuit_id id;
    std::array<rank_id, 2> neighbours{};       // Towards the opener, and towards the target.
    std::array<std::uint32_t, 2> in_flight{};  // The cells with data from each of them.
    bool is_accepted = false;
  };

  void close(const circuit& way) {
    for (const rank_id neighbour : way.neighbours)
      hops_->send(neighbour, {.kind = cell_kind::close, .circuit = way.id});
  }

  hop_set* hops_;
  const time_point* now_;
  std::map<circuit_ends, circuit> circuits_;
  std::map<circuit_ends, time_point> closed_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::relay
