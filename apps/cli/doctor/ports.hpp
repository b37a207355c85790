// A machine's network interfaces, and what USBRDMA_LANES makes of them. `topo` asks this too.
#pragma once

#include <string>
#include <vector>

#include "advice.hpp"
#include "examination.hpp"

namespace cli::doctor {

enum class port_state { up, no_carrier, switched_off };

struct port {
  std::string name;
  port_state state = port_state::up;
  long mtu = 0;  ///< Zero if it is not known.
  /// Whether it is meant to have a cable, unlike an empty socket, a bridge or a radio.
  bool is_cabled = false;
  bool has_default_route = false;
  /// Its IPv4 subnets, such as "192.0.2.0/24", even while it is down.
  std::vector<std::string> subnets;
};

std::vector<port> list_ports(const examination& machine);

/// For a port that is not up: how it is down, and the way to mend that.
std::string describe_outage(const port& down);
std::string mend_outage(const port& down, const advice& commands);

/// The entries of USBRDMA_LANES, by whether this machine has what they name.
struct lane_choice {
  std::vector<std::string> matched;
  std::vector<std::string> unmatched;

  bool matches_nothing() const { return matched.empty() && !unmatched.empty(); }
  bool allows(const port& interface) const;
};

lane_choice read_lane_choice(const examination& machine, const std::vector<port>& ports);

/// The entries that would match, as advice.
std::string mend_lane_choice(const examination& machine, const std::vector<port>& ports);

}  // namespace cli::doctor
