// How a cluster is cabled in fact, and where that falls short.
#pragma once

#include <compare>
#include <optional>
#include <string>
#include <vector>

#include <usbrdma/usbrdma.hpp>

#include "../units.hpp"
#include "plan.hpp"
#include "report.hpp"

namespace cli::topo {

struct end {
  int rank = 0;
  std::string port;  ///< The interface or device.

  auto operator<=>(const end&) const = default;
  std::string title() const { return format("%s of rank %d", port.c_str(), rank); }
};

/// One lane. `near` has the lower rank.
struct wire {
  end near;
  end far;
  usbrdma::lane_kind kind{};
  usbrdma::lane_state state{};
  double rate = 0;  ///< Bytes a second from `near` to `far`. Zero if it carried nothing.
  std::optional<double> reverse_rate;  ///< Nothing within a machine.
  double round_trip = 0;               ///< Seconds.
  bool flagged = false;

  double slower_rate() const { return std::min(rate, reverse_rate.value_or(rate)); }
  double faster_rate() const { return std::max(rate, reverse_rate.value_or(rate)); }
};

struct fault {
  std::string kind;  ///< "slow", "crossed", "missing", "order", "down", "mtu" or "lanes".
  int from = 0;
  int to = 0;  ///< The same as `from` if no second rank is known.
  std::string message;
  std::string fix;
};

struct survey {
  std::vector<rank_report> ranks;
  std::vector<wire> wires;
  std::vector<fault> faults;

  int size() const { return static_cast<int>(ranks.size()); }
  const rank_report& report(int rank) const { return ranks.at(static_cast<std::size_t>(rank)); }

  /// The lowest rank on the machine of `rank`, which stands for that machine.
  int machine_of(int rank) const {
    const auto first = std::ranges::find(ranks, report(rank).machine, &rank_report::machine);
    return static_cast<int>(first - ranks.begin());
  }

  /// The same port, under the rank that stands for its machine.
  end on_machine(const end& at) const { return {machine_of(at.rank), at.port}; }

  /// Null for an RDMA device.
  const doctor::port* interface_at(const end& at) const {
    const std::vector<doctor::port>& ports = report(at.rank).ports;
    const auto found = std::ranges::find(ports, at.port, &doctor::port::name);
    return found == ports.end() ? nullptr : &*found;
  }
};

/// `least_rate` is in bytes a second. If it is zero, lanes are compared with each other.
survey take_survey(std::vector<rank_report> ranks, const plan& wanted, double least_rate);

/// The parts of `take_survey`. Each adds its faults.
void check_plan(survey& found, const plan& wanted);
void check_ports(survey& found);

}  // namespace cli::topo
