// Interfaces that share an IPv4 subnet, and the settings that let each carry a lane.

#include <algorithm>
#include <map>
#include <set>

#include <usbrdma/usbrdma.hpp>

#include "examination.hpp"
#include "ports.hpp"

namespace cli::doctor {
namespace {

using interface_names = std::set<std::string>;

/// Whether `name` has `value` on any of `sharing`. The kernel takes the greater of two.
bool any_has_setting(const examination& machine, const interface_names& sharing, const char* name,
                     long value) {
  const path folder = "proc/sys/net/ipv4/conf";
  const long general = machine.number(folder / "all" / name).value_or(0);
  return std::ranges::any_of(sharing, [&](const std::string& interface) {
    return std::max(general, machine.number(folder / interface / name).value_or(0)) == value;
  });
}

void check_subnet(examination& machine, const std::string& subnet, const interface_names& sharing,
                  const interface_names& with_ipv6) {
  std::string subject;
  for (const std::string& name : sharing) subject += (subject.empty() ? "" : ", ") + name;
  const bool mixes_arp = any_has_setting(machine, sharing, "arp_ignore", 0);
  const bool is_strict = any_has_setting(machine, sharing, "rp_filter", 1);
  const std::string lead = "they share " + subnet;
  if (!mixes_arp && !is_strict)
    return machine.ok("subnet", subject, lead + ", and each can be used");
  if (std::ranges::includes(with_ipv6, sharing)) {
    return machine.ok("subnet", subject,
                      lead +
                          ", so lanes use IPv6 link-local addresses. A peer without those needs "
                          "arp_ignore=1 and rp_filter=2 here");
  }
  if (mixes_arp) {
    machine.warning("arp", subject,
                    lead + " and each answers ARP for all, so on one switch only one is used",
                    "sudo sysctl net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2, "
                    "on each machine. Direct cables do not need it");
  }
  if (is_strict) {
    machine.warning("rp-filter", subject,
                    lead + ", and strict reverse-path filtering leaves only one of use",
                    "sudo sysctl net.ipv4.conf.all.rp_filter=2, on each machine");
  }
}

}  // namespace

void check_shared_subnets(examination& machine) {
  if (!machine.live()) return;
  std::map<std::string, interface_names> subnets;
  interface_names with_ipv6;
  for (const usbrdma::local_address& each : usbrdma::local_addresses()) {
    if (each.host.size() == 16 && each.host[0] == 0xfe && (each.host[1] & 0xc0) == 0x80) {
      with_ipv6.insert(each.interface);
    }
  }
  for (const port& each : list_ports(machine)) {
    if (each.state == port_state::switched_off) continue;
    for (const std::string& subnet : each.subnets) {
      if (!subnet.ends_with("/32")) subnets[subnet].insert(each.name);
    }
  }
  for (const auto& [subnet, sharing] : subnets) {
    if (sharing.size() > 1) check_subnet(machine, subnet, sharing, with_ipv6);
  }
}

}  // namespace cli::doctor
