#include "survey.hpp"

#include <algorithm>
#include <chrono>
#include <map>

#include "../units.hpp"

namespace cli::topo {
namespace {

/// A link that trains badly has half the speed or less.
constexpr double slow_share = 0.6;

std::string described(const end& at) { return format("%s of rank %d", at.port.c_str(), at.rank); }

/// What all the names of one socket have in common. The USB4 driver numbers a device
/// 5 x controller + rail, and MLX's rdma_X belongs to the interface X.
std::string socket_of(std::string_view port) {
  constexpr std::string_view rail = "usb4_rdma";
  int number = 0;
  if (port.starts_with(rail) &&
      std::from_chars(port.data() + rail.size(), port.data() + port.size(), number).ec ==
          std::errc{}) {
    return format("usb4 %d", number / 5);
  }
  return std::string(port.starts_with("rdma_") ? port.substr(5) : port);
}

/// "eth0" of "tcp:eth0#2".
std::string port_of(const usbrdma::lane_info& lane) {
  const std::string port = lane.name.substr(lane.name.find(':') + 1);
  return port.substr(0, port.find('#'));
}

bool is_at(const end& actual, const end& wanted) {
  return actual.rank == wanted.rank && socket_of(actual.port) == socket_of(wanted.port);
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

void find_slow_and_dead(survey& result, double least_rate) {
  std::map<std::string, double> best;
  for (const wire& lane : result.wires)
    best[family_of(lane)] = std::max(best[family_of(lane)], lane.rate);
  for (wire& lane : result.wires) {
    const std::string name = described(lane.near) + " to " + described(lane.far);
    if (lane.state == usbrdma::lane_state::down) {
      lane.flagged = true;
      result.faults.push_back({"missing", lane.near.rank, lane.far.rank, name + " went down"});
    }
    const double peers = best[family_of(lane)];
    const double floor = least_rate > 0 ? least_rate : slow_share * peers;
    if (lane.state != usbrdma::lane_state::up || !is_cable(lane) || lane.rate >= floor) continue;
    lane.flagged = true;
    const std::string norm = least_rate > 0 ? ", less than the " + format_rate(floor) + " asked for"
                                            : ", where others like it carry " + format_rate(peers);
    result.faults.push_back({"slow", lane.near.rank, lane.far.rank,
                             name + " carries " + format_rate(lane.rate) + norm});
  }
}

void check_cable(survey& result, const end& one, const end& other) {
  const auto joins = [&](const wire& lane) {
    return is_at(lane.near, one) && is_at(lane.far, other);
  };
  if (std::ranges::any_of(result.wires, joins)) return;

  const std::string wanted = described(one) + " should reach " + described(other);
  for (const end& side : {one, other}) {
    std::vector<wire*> leaving;
    for (wire& lane : result.wires) {
      if (is_at(lane.near, side) || is_at(lane.far, side)) leaving.push_back(&lane);
    }
    // A port that reaches several ranks is on a switch, so the fault is at the other end.
    const auto far_end = [&](const wire* lane) {
      return is_at(lane->near, side) ? lane->far : lane->near;
    };
    const auto elsewhere = [&](const wire* lane) {
      return far_end(lane).rank != far_end(leaving[0]).rank;
    };
    if (leaving.empty() || std::ranges::any_of(leaving, elsewhere)) continue;
    for (wire* lane : leaving) lane->flagged = true;
    result.faults.push_back(
        {"crossed", one.rank, other.rank,
         wanted + ", but " + described(side) + " reaches " + described(far_end(leaving[0]))});
    return;
  }
  result.faults.push_back(
      {"missing", one.rank, other.rank, wanted + ", but nothing crosses there"});
}

void check_pair(survey& result, const usbrdma::topology& found, const plan& wanted, int i, int j) {
  if (wanted.size() != 0) {
    const auto low = static_cast<std::size_t>(i);
    const auto high = static_cast<std::size_t>(j);
    const std::vector<std::string>& ports = wanted.ports[low][high];
    for (std::size_t k = 0; k < ports.size(); ++k) {
      check_cable(result, {i, ports[k]}, {j, wanted.ports[high][low][k]});
    }
    if (!ports.empty()) return;
  }
  const bool needed = wanted.links == shape::mesh || (wanted.links != shape::any && j == i + 1) ||
                      (wanted.links == shape::ring && i == 0 && j == found.size() - 1);
  if (!needed || found.linked(i, j)) return;
  result.faults.push_back({"missing", i, j, format("nothing joins rank %d and rank %d", i, j)});
}

}  // namespace

survey take_survey(const usbrdma::topology& found, const plan& wanted, double least_rate) {
  survey result;
  for (int i = 0; i < found.size(); ++i) {
    result.hosts.push_back(found.host(i));
    for (int j = i + 1; j < found.size(); ++j) {
      for (const usbrdma::lane_info& lane : found.link(i, j).lanes) {
        result.wires.push_back({{i, port_of(lane)},
                                {j, lane.peer_name},
                                lane.kind,
                                lane.state,
                                lane.state == usbrdma::lane_state::up ? lane.rate : 0,
                                std::chrono::duration<double>(lane.round_trip).count()});
      }
    }
  }
  find_slow_and_dead(result, least_rate);
  for (int i = 0; i < found.size(); ++i) {
    for (int j = i + 1; j < found.size(); ++j) check_pair(result, found, wanted, i, j);
  }
  return result;
}

}  // namespace cli::topo
