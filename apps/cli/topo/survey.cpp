#include "survey.hpp"

#include <algorithm>
#include <map>

namespace cli::topo {
namespace {

/// A link that trains badly has half the speed or less.
constexpr double slow_share = 0.6;

void add_wires(survey& found, int from, int to) {
  std::vector<lane_report> back;
  if (found.report(from).machine != found.report(to).machine) {
    std::ranges::copy_if(found.report(to).lanes, std::back_inserter(back),
                         [&](const lane_report& lane) { return lane.peer == from; });
  }
  for (const lane_report& lane : found.report(from).lanes) {
    if (lane.peer != to) continue;
    wire& added = found.wires.emplace_back(wire{{from, lane.port},
                                                {to, lane.peer_port},
                                                lane.kind,
                                                lane.state,
                                                lane.rate,
                                                {},
                                                lane.round_trip});
    const auto reverse = std::ranges::find_if(back, [&](const lane_report& other) {
      return other.kind == lane.kind && other.port == lane.peer_port &&
             other.peer_port == lane.port;
    });
    if (reverse == back.end()) continue;
    if (reverse->state == usbrdma::lane_state::down) added.state = reverse->state;
    if (reverse->state == usbrdma::lane_state::up) added.reverse_rate = reverse->rate;
    back.erase(reverse);
  }
}

/// Lanes that should be equally fast. A LAN beside USB4 cables is slower, and is no fault.
std::string family_of(const wire& lane) {
  const auto stem = [](const std::string& port) {
    return port.substr(0, port.find_first_of("0123456789"));
  };
  const std::string near = stem(lane.near.port);
  const std::string far = stem(lane.far.port);
  return std::string(to_string(lane.kind)) + " " + std::min(near, far) + " " + std::max(near, far);
}

bool is_cable(const wire& lane) {
  return lane.kind != usbrdma::lane_kind::shm && lane.near.port != "lo";
}

/// A channel may leave a LAN idle beside faster cables, which says nothing about that LAN.
bool was_passed_over(const survey& found, const wire& lane) {
  return lane.slower_rate() == 0 && std::ranges::any_of(found.wires, [&](const wire& other) {
           return other.near.rank == lane.near.rank && other.far.rank == lane.far.rank &&
                  other.faster_rate() > lane.faster_rate() && family_of(other) != family_of(lane);
         });
}

/// `best` is the rate of the fastest lane of its family.
void check_rate(survey& found, wire& lane, double least_rate, double best) {
  const double floor = least_rate > 0 ? least_rate : slow_share * best;
  if (lane.slower_rate() >= floor) return;
  if (lane.faster_rate() >= least_rate && was_passed_over(found, lane)) return;
  const bool is_one_way = lane.faster_rate() >= floor;
  const bool is_reverse = is_one_way && lane.rate >= floor;
  const end& from = is_reverse ? lane.far : lane.near;
  const end& to = is_reverse ? lane.near : lane.far;

  std::string message =
      from.title() + " to " + to.title() + " carries " + format_rate(lane.slower_rate());
  if (least_rate > 0) message += ", less than the " + format_rate(floor) + " asked for";
  if (is_one_way) {
    message += ", but " + format_rate(lane.faster_rate()) + " in the other direction";
  } else if (least_rate == 0) {
    message += ", where others like it carry " + format_rate(best);
  }
  lane.flagged = true;
  found.faults.push_back({"slow", lane.near.rank, lane.far.rank, message,
                          "plug it in again or try another cable, and run doctor at both ends"});
}

void check_lanes(survey& found, double least_rate) {
  std::map<std::string, double> best;
  for (const wire& lane : found.wires) {
    double& fastest = best[family_of(lane)];
    fastest = std::max(fastest, lane.faster_rate());
  }
  for (wire& lane : found.wires) {
    if (lane.state == usbrdma::lane_state::down) {
      lane.flagged = true;
      found.faults.push_back({"missing", lane.near.rank, lane.far.rank,
                              lane.near.title() + " to " + lane.far.title() + " went down",
                              "look for a loose plug"});
    } else if (lane.state == usbrdma::lane_state::up && is_cable(lane)) {
      check_rate(found, lane, least_rate, best[family_of(lane)]);
    }
  }
}

}  // namespace

survey take_survey(std::vector<rank_report> ranks, const plan& wanted, double least_rate) {
  survey found;
  found.ranks = std::move(ranks);
  for (int from = 0; from < found.size(); ++from) {
    for (int to = from + 1; to < found.size(); ++to) add_wires(found, from, to);
  }
  check_lanes(found, least_rate);
  check_plan(found, wanted);
  check_ports(found);
  return found;
}

}  // namespace cli::topo
