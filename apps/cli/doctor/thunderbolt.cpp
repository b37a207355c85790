// USB4 and Thunderbolt cables, and the thunderbolt_ibverbs driver.

#include <set>

#include "../units.hpp"
#include "examination.hpp"
#include "rails.hpp"

namespace cli::doctor {
namespace {

const path thunderbolt_bus = "sys/bus/thunderbolt/devices";

std::string driver_option(const std::string& setting) {
  // Reloading the module at one end can wedge the link until both machines restart.
  return "put 'options thunderbolt_ibverbs " + setting +
         "' in /etc/modprobe.d/usb4.conf, and reboot the machines at both ends";
}

std::string driver_parameter(const examination& machine, const char* name) {
  return machine.read(usb4_driver / "parameters" / name);
}

bool is_off(const std::string& value) { return value == "0" || value == "N"; }

void check_controller(examination& machine, const std::string& domain) {
  const std::string security = machine.read(thunderbolt_bus / domain / "security");
  std::istringstream words(machine.read("proc/cmdline"));
  bool iommu_off = false;
  for (std::string word; words >> word;) iommu_off = iommu_off || word.ends_with("iommu=off");
  const bool guarded = machine.read(thunderbolt_bus / domain / "iommu_dma_protection") == "1";
  if (security == "none" && !guarded) {
    return machine.warning("security", domain,
                           "with no security level and no IOMMU, any device that is plugged in can "
                           "read all memory",
                           "set the Thunderbolt security level to 'user' in the firmware");
  }
  const char* iommu = iommu_off ? ", IOMMU off" : "";
  if (guarded) iommu = ", behind the IOMMU (the driver's published figures had iommu=off)";
  machine.ok("controller", domain, "security level " + security + iommu);
}

void check_link_speed(examination& machine, const path& peer, const std::string& subject) {
  std::string slowest;
  long least = 0;
  bool is_one_way = false;
  for (const std::string direction : {"rx", "tx"}) {
    const long speed = machine.number(peer / (direction + "_speed")).value_or(0);
    const long lanes = machine.number(peer / (direction + "_lanes")).value_or(0);
    if (speed <= 0 || speed > 1000 || lanes <= 0 || lanes > 16) continue;
    is_one_way = least != 0 && speed * lanes != least;
    if (least != 0 && speed * lanes >= least) continue;
    least = speed * lanes;
    slowest = format("%ld x %ld Gb/s", lanes, speed);
  }
  if (least == 0)
    return machine.ok("link-speed", subject, "connected, at a speed that is not shown");
  if (least >= 40) return machine.ok("link-speed", subject, slowest);
  machine.warning("link-speed", subject,
                  "the link trained at " + slowest + (is_one_way ? " in one direction" : "") +
                      ", not 2 x 20 Gb/s",
                  "plug it in again; if that does not help, use a certified 40 Gb/s cable");
}

void check_services(examination& machine, const std::string& name, const std::string& subject) {
  std::set<std::string> offered;
  std::set<std::string> bound;
  for (const std::string& service : machine.list(thunderbolt_bus, name + ".")) {
    std::string key = machine.read(thunderbolt_bus / service / "key");
    // Each rail is a service: tbverbs, then tbverb1 to tbverb3. Any one of them carries RDMA.
    if (key.starts_with("tbverb")) key = "tbverbs";
    offered.insert(key);
    if (!machine.link(thunderbolt_bus / service / "driver").empty()) bound.insert(key);
  }
  const bool has_driver = machine.exists(usb4_driver);
  if (machine.read(thunderbolt_bus / name / "vendor_name") == "Apple Inc.") {
    if (has_driver) {
      machine.warning("apple", subject,
                      "RDMA to a Mac has no reliable connections, and is not used",
                      "use Thunderbolt networking on this cable");
    }
  } else if (has_driver && !offered.contains("tbverbs")) {
    machine.warning("peer-driver", subject, "the other machine does not offer RDMA",
                    "load thunderbolt_ibverbs there too");
  } else if (!has_driver && offered.contains("tbverbs")) {
    machine.warning("driver", subject, "the other machine offers RDMA, but this one has no driver",
                    "sudo modprobe thunderbolt_ibverbs; under Secure Boot, enrol its key first");
  } else if (has_driver && !bound.contains("tbverbs")) {
    const bool limited =
        machine.field(usb4_debugfs / "summary", "native_same_peer_multicable:") == "limited";
    if (limited && !machine.list(rdma_devices, "usb4_rdma").empty()) {
      machine.error("second-cable", subject, "this kernel lets the driver use only one cable",
                    "run a kernel with the patches of thunderbolt-ibverbs");
    } else {
      machine.error("service", subject,
                    "the driver did not take this cable: its rings are used up, or the kernel "
                    "refused a second cable",
                    driver_option("lanes=1"));
    }
  }
  if (bound.contains("network") || bound.contains("tbverbs")) return;
  machine.error("network", subject, "the cable carries neither networking nor RDMA",
                offered.contains("network") ? "sudo modprobe thunderbolt-net"
                                            : "run sudo modprobe thunderbolt-net at the other end");
}

void check_driver_settings(examination& machine) {
  const std::string subject = "thunderbolt_ibverbs";
  const std::size_t before = machine.findings().size();
  std::string needed;
  for (const char* name : {"bind_services", "allocate_rings", "start_rings", "negotiate_native",
                           "enable_tunnels", "register_verbs"}) {
    if (is_off(driver_parameter(machine, name))) needed += format(" %s=1", name);
  }
  if (!needed.empty()) {
    machine.error("driver-options", subject, "it is loaded, but switched off: it needs" + needed,
                  driver_option(needed.substr(1)));
  }

  const std::string netdev = driver_parameter(machine, "roce_netdev");
  if (netdev.empty() || netdev == "(null)") {
    machine.error("roce-netdev", subject, "roce_netdev is not set, so its devices have no GID",
                  driver_option("roce_netdev=LAN_INTERFACE"));
  } else if (!machine.exists(interfaces / netdev)) {
    machine.error("roce-netdev", subject, "roce_netdev is " + netdev + ", which does not exist",
                  driver_option("roce_netdev=LAN_INTERFACE"));
  } else if (machine.link(interfaces / netdev / "device/driver") == "thunderbolt-net") {
    machine.warning("roce-netdev", subject,
                    "roce_netdev is " + netdev + ", so pulling that cable stops RDMA on all",
                    driver_option("roce_netdev=LAN_INTERFACE"));
  }

  const std::string release = machine.read("proc/sys/kernel/osrelease");
  const std::pair version(leading_number(release).value_or(0),
                          leading_number(release.substr(release.find('.') + 1)).value_or(0));
  if (version.first != 0 && version < std::pair(6L, 14L)) {
    machine.warning("kernel", subject,
                    "it is meant for Linux 6.14 or later, and this is " + release,
                    "install a newer kernel");
  }
  if (machine.findings().size() != before) return;
  machine.ok("driver-options", subject,
             "lanes=" + driver_parameter(machine, "lanes") + " native_fragment_striping=" +
                 driver_parameter(machine, "native_fragment_striping") +
                 " native_e2e=" + driver_parameter(machine, "native_e2e") +
                 " (these must be the same at both ends)");
}

void check_driver_counters(examination& machine) {
  struct counter {
    const char* name;
    const char* meaning;
    const char* fix;
  };
  constexpr const char* cable =
      "if it grows while neither machine is short of CPU, try another cable";
  constexpr const char* program = "if it grows, find the verbs program that runs at that time";
  for (const counter& each : {
           counter{"data_wr_retransmit", "messages were sent again", cable},
           counter{"data_rx_reorder_timeout", "messages never arrived whole", cable},
           counter{"data_rx_rnr", "messages found no receive posted", program},
           counter{"data_cq_overflow", "completion queues overflowed", program},
           counter{"data_rx_bad_peer", "frames came from the wrong peer",
                   "look for crossed cables with usbrdma topo"},
       }) {
    const std::string value = machine.field(usb4_debugfs / "summary", format("%s:", each.name));
    if (leading_number(value).value_or(0) == 0) continue;
    machine.warning("driver-counters", each.name,
                    value + " " + each.meaning + " since the driver was loaded", each.fix);
  }
}

}  // namespace

void check_thunderbolt(examination& machine) {
  const std::vector<std::string> domains = machine.list(thunderbolt_bus, "domain");
  std::set<std::string> own_ids;
  for (const std::string& domain : domains) {
    check_controller(machine, domain);
    own_ids.insert(machine.read(thunderbolt_bus / (domain.substr(6) + "-0") / "unique_id"));
  }
  own_ids.erase("");

  bool has_peer = false;
  for (const std::string& name : machine.list(thunderbolt_bus)) {
    // Docks, retimers and services are on the same bus. Only another host has this file.
    const path peer = thunderbolt_bus / name;
    if (!machine.exists(peer / "maxhopid")) continue;
    has_peer = true;
    const std::string subject = "cable " + name + " to " + machine.read(peer / "device_name");
    if (own_ids.contains(machine.read(peer / "unique_id"))) {
      machine.error("loop", subject, "both ends are in this machine",
                    "move one to another machine");
      continue;
    }
    check_link_speed(machine, peer, subject);
    check_services(machine, name, subject);
  }
  if (domains.empty()) {
    machine.ok("controller", "USB4", "no controller");
  } else if (!has_peer) {
    machine.warning(
        "no-peer", "USB4", "no other machine is on any port",
        "join two USB4 ports with a 40 Gb/s cable: not every USB-C port or cable is one");
  }
  if (!machine.exists(usb4_driver)) return;
  check_driver_settings(machine);
  check_driver_counters(machine);
  check_rails(machine);
}

}  // namespace cli::doctor
