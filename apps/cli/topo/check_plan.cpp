// Compares the cables with those that a file or --expect asks for.

#include <algorithm>
#include <map>
#include <set>

#include "survey.hpp"

namespace cli::topo {
namespace {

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

bool is_at(const end& actual, const end& wanted) {
  return actual.rank == wanted.rank && socket_of(actual.port) == socket_of(wanted.port);
}

void check_cable(survey& found, const end& one, const end& other) {
  const auto joins = [&](const wire& lane) {
    return is_at(lane.near, one) && is_at(lane.far, other);
  };
  if (std::ranges::any_of(found.wires, joins)) return;

  const std::string wanted = one.title() + " should reach " + other.title();
  for (const end& side : {one, other}) {
    std::vector<wire*> leaving;
    for (wire& lane : found.wires) {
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
    found.faults.push_back(
        {"crossed", one.rank, other.rank,
         wanted + ", but " + side.title() + " reaches " + far_end(leaving[0]).title(),
         "move the cable, or correct the file"});
    return;
  }
  found.faults.push_back({"missing", one.rank, other.rank, wanted + ", but nothing crosses there",
                          "plug in that cable, and run doctor at both ends"});
}

/// Which ranks are joined directly, and which only through a switch.
class cabling {
 public:
  explicit cabling(const survey& found) : neighbours_(found.ranks.size()) {
    std::map<end, std::set<int>> machines_reached;
    for (const wire& lane : found.wires) {
      const end near = found.on_machine(lane.near);
      const end far = found.on_machine(lane.far);
      if (near.rank == far.rank) continue;
      machines_reached[near].insert(far.rank);
      machines_reached[far].insert(near.rank);
    }
    const auto reaches_several = [&](const end& at) {
      return machines_reached[found.on_machine(at)].size() > 1;
    };
    // Between two machines this is all that tells a LAN. One end alone may be sharing its uplink.
    const auto leads_out = [&](const end& at) {
      const doctor::port* interface = found.interface_at(at);
      return interface != nullptr && interface->has_default_route;
    };
    for (const wire& lane : found.wires) {
      const bool is_local = found.machine_of(lane.near.rank) == found.machine_of(lane.far.rank);
      if (!is_local && (reaches_several(lane.near) || reaches_several(lane.far) ||
                        (leads_out(lane.near) && leads_out(lane.far)))) {
        lan_.try_emplace({lane.near.rank, lane.far.rank}, &lane);
        continue;
      }
      has_cables_ = has_cables_ || !is_local;
      neighbours_[lane.near.rank].insert(lane.far.rank);
      neighbours_[lane.far.rank].insert(lane.near.rank);
    }
  }

  bool has_cables() const { return has_cables_; }
  bool are_neighbours(int one, int other) const { return neighbours_[one].contains(other); }

  /// A lane between the two over a switch, or null.
  const wire* lan_between(int low, int high) const {
    const auto lane = lan_.find({low, high});
    return lane == lan_.end() ? nullptr : lane->second;
  }

  /// The ranks as the cables line them up, if those form just one chain, or one ring if `closed`.
  std::optional<std::vector<int>> order(bool closed) const {
    const auto count = [](const std::set<int>& each) { return each.size(); };
    const auto start = std::ranges::min_element(neighbours_, {}, count);
    if (std::ranges::max_element(neighbours_, {}, count)->size() > 2) return {};
    if (closed && start->size() < 2) return {};

    std::vector<int> line{static_cast<int>(start - neighbours_.begin())};
    const auto is_new = [&](int rank) { return std::ranges::count(line, rank) == 0; };
    while (line.size() < neighbours_.size()) {
      const std::set<int>& choices = neighbours_[line.back()];
      const auto next = std::ranges::find_if(choices, is_new);
      if (next == choices.end()) return {};
      line.push_back(*next);
    }
    return line;
  }

 private:
  std::vector<std::set<int>> neighbours_;
  std::map<std::pair<int, int>, const wire*> lan_;
  bool has_cables_ = false;
};

bool shape_needs(shape links, int size, int low, int high) {
  return links == shape::mesh || (links != shape::any && high == low + 1) ||
         (links == shape::ring && low == 0 && high == size - 1);
}

void check_order(survey& found, const plan& wanted, const cabling& cables) {
  if (wanted.links == shape::mesh) return;
  const std::optional<std::vector<int>> order = cables.order(wanted.links == shape::ring);
  if (!order) return;
  std::string ranks;
  std::string hosts;
  for (const int rank : *order) {
    const char* comma = ranks.empty() ? "" : ", ";
    ranks += comma + std::to_string(rank);
    hosts += comma + (wanted.hosts.empty() ? found.report(rank).host : wanted.hosts.at(rank));
  }
  found.faults.push_back({"order", order->front(), order->front(),
                          "the cables join the ranks in the order " + ranks,
                          "list the hosts as " + hosts});
}

}  // namespace

void check_plan(survey& found, const plan& wanted) {
  const cabling cables(found);
  // A cluster that has only a switch is a mesh, and will do for a ring over TCP.
  const bool lan_will_do =
      !cables.has_cables() && (wanted.links == shape::mesh || wanted.allows_lan);
  bool lacks_neighbours = false;
  for (int i = 0; i < found.size(); ++i) {
    for (int j = i + 1; j < found.size(); ++j) {
      const std::size_t named = wanted.size() == 0 ? 0 : wanted.ports[i][j].size();
      for (std::size_t k = 0; k < named; ++k) {
        check_cable(found, {i, wanted.ports[i][j][k]}, {j, wanted.ports[j][i][k]});
      }
      if (!shape_needs(wanted.links, found.size(), i, j) || cables.are_neighbours(i, j)) continue;
      const wire* lan = cables.lan_between(i, j);
      if (lan != nullptr && lan_will_do) continue;
      lacks_neighbours = true;
      if (named != 0) continue;
      std::string message = format("nothing joins rank %d and rank %d", i, j);
      if (lan != nullptr) message += " but the LAN, on " + lan->near.title();
      found.faults.push_back(
          {"missing", i, j, message, "join them with a cable, or list the hosts in another order"});
    }
  }
  if (lacks_neighbours) check_order(found, wanted, cables);
}

}  // namespace cli::topo
