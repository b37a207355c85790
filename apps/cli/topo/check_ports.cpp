// Faults in the ranks' interfaces and settings, which no plan is needed to see.

#include <algorithm>
#include <map>
#include <set>

#include "survey.hpp"

namespace cli::topo {
namespace {

/// The interfaces that should carry a lane, once for each machine.
std::map<end, const doctor::port*> expected_ports(const survey& found) {
  std::map<end, const doctor::port*> ports;
  for (int rank = 0; rank < found.size(); ++rank) {
    const rank_report& report = found.report(rank);
    for (const doctor::port& each : report.ports) {
      if (!each.is_cabled || !report.choice.allows(each)) continue;
      ports.try_emplace(found.on_machine({rank, each.name}), &each);
    }
  }
  return ports;
}

void find_ports_that_are_down(survey& found) {
  for (const auto& [at, port] : expected_ports(found)) {
    if (port->state == doctor::port_state::up) continue;
    found.faults.push_back({"down", at.rank, at.rank, at.title() + " " + describe_outage(*port),
                            mend_outage(*port, found.report(at.rank).commands)});
  }
}

/// Two ports that have a subnet to themselves are the ends of one cable.
void find_silent_cables(survey& found) {
  std::map<std::string, std::set<end>> subnets;
  for (const auto& [at, port] : expected_ports(found)) {
    for (const std::string& subnet : port->subnets) subnets[subnet].insert(at);
  }
  std::set<end> accounted_for;
  for (const wire& lane : found.wires) {
    accounted_for.insert(found.on_machine(lane.near));
    accounted_for.insert(found.on_machine(lane.far));
  }
  const auto is_silent = [&](const end& at) {
    return found.interface_at(at)->state == doctor::port_state::up && !accounted_for.contains(at);
  };
  const auto open_firewall = [&](const end& at) {
    return format("on rank %d, ", at.rank) + found.report(at.rank).commands.open_firewall(at.port);
  };
  for (const auto& [subnet, ends] : subnets) {
    const end& one = *ends.begin();
    const end& other = *ends.rbegin();
    if (ends.size() != 2 || one.rank == other.rank || !std::ranges::all_of(ends, is_silent))
      continue;
    accounted_for.insert(ends.begin(), ends.end());
    found.faults.push_back({"down", one.rank, other.rank,
                            one.title() + " and " + other.title() + " share " + subnet +
                                ", but nothing crosses between them",
                            "see where the cable leads. If a firewall is in the way: " +
                                open_firewall(one) + "; " + open_firewall(other)});
  }
}

void find_unequal_mtus(survey& found) {
  std::set<end> reported;  // On a switch, one port can differ from many.
  for (wire& lane : found.wires) {
    end small = lane.near;
    end large = lane.far;
    if (found.interface_at(small) == nullptr || found.interface_at(large) == nullptr) continue;
    const auto mtu = [&](const end& at) { return found.interface_at(at)->mtu; };
    if (mtu(small) > mtu(large)) std::swap(small, large);
    if (mtu(small) == mtu(large) || mtu(small) == 0) continue;
    lane.flagged = true;
    if (!reported.insert(found.on_machine(small)).second) continue;
    found.faults.push_back({"mtu", lane.near.rank, lane.far.rank,
                            format("%s has MTU %ld, but %s has %ld", small.title().c_str(),
                                   mtu(small), large.title().c_str(), mtu(large)),
                            format("on rank %d, ", small.rank) +
                                found.report(small.rank).commands.set_mtu(small.port, mtu(large))});
  }
}

/// One list may serve machines that each have a part of it, so an entry need only match somewhere.
void find_unmatched_lanes(survey& found) {
  std::set<std::string> accounted_for{"verbs"};  // Beside "tcp" it means: if there is a device.
  for (const rank_report& each : found.ranks) {
    accounted_for.insert(each.choice.matched.begin(), each.choice.matched.end());
  }
  for (int rank = 0; rank < found.size(); ++rank) {
    const rank_report& report = found.report(rank);
    std::string entries;
    for (const std::string& entry : report.choice.unmatched) {
      if (!report.choice.matches_nothing() && !accounted_for.insert(entry).second) continue;
      entries += (entries.empty() ? "'" : ", '") + entry + "'";
    }
    if (entries.empty()) continue;
    found.faults.push_back(
        {"lanes", rank, rank,
         format("USBRDMA_LANES of rank %d has %s, which matches nothing", rank, entries.c_str()),
         report.choice_fix});
  }
}

}  // namespace

void check_ports(survey& found) {
  find_ports_that_are_down(found);
  find_silent_cables(found);
  find_unequal_mtus(found);
  find_unmatched_lanes(found);
}

}  // namespace cli::topo
