// What each rank finds out by itself, and how rank 0 comes to know it.
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include <usbrdma/usbrdma.hpp>

#include "../doctor/ports.hpp"

namespace cli::topo {

/// One direction of a lane, as its sender measured it.
struct lane_report {
  int peer = 0;
  std::string port;
  std::string peer_port;
  usbrdma::lane_kind kind{};
  usbrdma::lane_state state{};
  double rate = 0;        ///< Bytes a second. Zero if it carried nothing.
  double round_trip = 0;  ///< Seconds.
};

struct rank_report {
  std::string host;
  /// Equal for ranks that share a kernel and its network interfaces.
  std::string machine;
  doctor::advice commands;
  std::vector<doctor::port> ports;
  doctor::lane_choice choice;
  std::string choice_fix;
  std::vector<lane_report> lanes;
};

/// All of this rank's report that needs no group.
rank_report examine_own_machine();

/// A collective. Loads each link one way and then the other, for at least `time` each, and sets
/// `lanes` to those that leave this rank. One that was there already keeps its rate if that is
/// higher.
usbrdma::task<> measure_lanes(usbrdma::context& ctx, usbrdma::group& world,
                              std::chrono::duration<double> time, std::vector<lane_report>& lanes);

/// A collective. Yields every rank's report on rank 0, and none on the others.
usbrdma::task<std::vector<rank_report>> gather_reports(usbrdma::group& world,
                                                       const rank_report& own);

}  // namespace cli::topo
