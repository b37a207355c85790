// How a cluster is cabled in fact, and where that falls short.
#pragma once

#include <string>
#include <vector>

#include <usbrdma/usbrdma.hpp>

#include "plan.hpp"

namespace cli::topo {

struct end {
  int rank = 0;
  std::string port;  ///< The interface or device.
};

/// One lane, or the lack of one. `near` has the lower rank.
struct wire {
  end near;
  end far;
  usbrdma::lane_kind kind{};
  usbrdma::lane_state state{};
  double rate = 0;        ///< Bytes a second. Zero if it carried nothing.
  double round_trip = 0;  ///< Seconds.
  bool flagged = false;
};

struct fault {
  std::string kind;  ///< "slow", "crossed" or "missing".
  int from = 0;
  int to = 0;
  std::string message;
};

struct survey {
  std::vector<std::string> hosts;
  std::vector<wire> wires;
  std::vector<fault> faults;
};

/// `least_rate` is in bytes a second. If it is zero, lanes are compared with each other.
survey take_survey(const usbrdma::topology& found, const plan& wanted, double least_rate);

}  // namespace cli::topo
