#include "ports.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <bit>
#include <cstdlib>
#include <map>
#include <memory>
#include <set>
#include <system_error>

#include "../units.hpp"

namespace cli::doctor {
namespace {

using subnet_table = std::map<std::string, std::vector<std::string>>;

std::uint32_t ipv4_of(const sockaddr* address) {
  return ntohl(reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr);
}

/// Every interface, with its subnets. `local_addresses` would leave out those that are down.
subnet_table live_subnets() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot list the network interfaces");
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  subnet_table found;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const std::string label = entry->ifa_name;  // An alias ends in ":NAME".
    std::vector<std::string>& subnets = found[label.substr(0, label.find(':'))];
    if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != AF_INET) continue;
    const std::uint32_t mask = ipv4_of(entry->ifa_netmask);
    const std::uint32_t net = ipv4_of(entry->ifa_addr) & mask;
    subnets.push_back(format("%u.%u.%u.%u/%d", net >> 24, net >> 16 & 255, net >> 8 & 255,
                             net & 255, std::popcount(mask)));
  }
  return found;
}

std::set<std::string> default_route_interfaces(const examination& machine) {
  std::set<std::string> names;
  std::istringstream lines(machine.read("proc/net/route"));
  for (std::string line; std::getline(lines, line);) {
    std::string name;
    std::string destination;
    std::istringstream(line) >> name >> destination;
    if (destination == "00000000") names.insert(name);
  }
  return names;
}

port_state state_of(const examination& machine, const path& folder) {
  if (!machine.read(folder / "operstate").ends_with("down")) return port_state::up;
  const unsigned long flags = std::strtoul(machine.read(folder / "flags").c_str(), nullptr, 16);
  return (flags & IFF_UP) != 0 ? port_state::no_carrier : port_state::switched_off;
}

bool is_cabled(const examination& machine, const port& interface) {
  const path folder = interfaces / interface.name;
  for (const char* mark : {"bridge", "wireless", "tun_flags"}) {
    if (machine.exists(folder / mark)) return false;
  }
  if (machine.link(folder / "device/driver") == "thunderbolt-net") return true;
  if (!interface.subnets.empty()) return interface.name != "lo";
  // NetworkManager and systemd-networkd take the addresses away when the cable goes.
  return interface.state != port_state::switched_off && machine.exists(folder / "device") &&
         machine.number(folder / "carrier_up_count").value_or(0) > 0;
}

}  // namespace

std::vector<port> list_ports(const examination& machine) {
  subnet_table subnets;
  if (machine.live()) {
    subnets = live_subnets();
  } else {
    for (const std::string& name : machine.list(interfaces)) subnets.try_emplace(name);
  }
  const std::set<std::string> routed = default_route_interfaces(machine);
  std::vector<port> found;
  for (const auto& [name, own_subnets] : subnets) {
    port& each = found.emplace_back();
    each.name = name;
    each.state = state_of(machine, interfaces / name);
    each.mtu = machine.number(interfaces / name / "mtu").value_or(0);
    each.has_default_route = routed.contains(name);
    each.subnets = own_subnets;
    each.is_cabled = is_cabled(machine, each);
  }
  return found;
}

std::string describe_outage(const port& down) {
  return down.state == port_state::no_carrier ? "is down: it has no carrier"
                                              : "is down: it is switched off";
}

std::string mend_outage(const port& down, const advice& commands) {
  if (down.state == port_state::switched_off) return commands.bring_up(down.name);
  return "plug its cable in again, and bring up the port at the other end";
}

bool lane_choice::allows(const port& interface) const {
  return (matched.empty() && unmatched.empty()) || std::ranges::count(matched, "tcp") != 0 ||
         std::ranges::count(matched, "tcp:" + interface.name) != 0;
}

lane_choice read_lane_choice(const examination& machine, const std::vector<port>& ports) {
  const char* variable = std::getenv("USBRDMA_LANES");
  const std::string text = trimmed(variable != nullptr ? variable : "");
  if (text.empty()) return {};

  // "tcp:ip" is a lane whose address belongs to no interface.
  std::set<std::string> present{"shm", "tcp", "tcp:ip"};
  for (const port& each : ports) present.insert("tcp:" + each.name);
  for (const std::string& name : machine.list(rdma_devices)) {
    present.insert("verbs");
    present.insert("verbs:" + name);
  }
  lane_choice choice;
  std::istringstream entries(text + ",");
  for (std::string entry; std::getline(entries, entry, ',');) {
    entry = trimmed(entry);
    (present.contains(entry) ? choice.matched : choice.unmatched).push_back(entry);
  }
  return choice;
}

std::string mend_lane_choice(const examination& machine, const std::vector<port>& ports) {
  std::string text = "unset it, or choose from tcp";
  for (const port& each : ports) {
    if (each.is_cabled) text += ", tcp:" + each.name;
  }
  for (const std::string& name : machine.list(rdma_devices)) text += ", verbs:" + name;
  return text;
}

}  // namespace cli::doctor
