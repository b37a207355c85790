// RDMA devices, along the way that a program reaches one: the kernel, the device node, the provider
// library, the port and its addresses.

#include <unistd.h>

#include <array>
#include <map>
#include <set>

#include <usbrdma/usbrdma.hpp>

#include "../units.hpp"
#include "advice.hpp"
#include "examination.hpp"

namespace cli::doctor {
namespace {

struct rdma_device {
  std::string name;
  path folder;
  std::string provider;  ///< Empty if we cannot tell.

  bool is_usb4() const { return provider == "usb4_rdma"; }
};

rdma_device identify_device(const examination& machine, const std::string& name) {
  const path folder = rdma_devices / name;
  const std::string driver = machine.link(folder / "device/driver");
  if (driver == "thunderbolt") return {name, folder, "usb4_rdma"};
  for (const char* known : {"usb4_rdma", "rxe", "siw", "mlx4", "mlx5", "irdma", "bnxt_re"}) {
    if (name.starts_with(known) || driver.starts_with(known)) return {name, folder, known};
  }
  return {name, folder, ""};
}

bool check_device_node(examination& machine, const rdma_device& device) {
  const path services = "sys/class/infiniband_verbs";
  for (const std::string& service : machine.list(services, "uverbs")) {
    if (machine.read(services / service / "ibdev") != device.name) continue;
    const std::string node = "dev/infiniband/" + service;
    if (!machine.exists(node)) {
      machine.error("device-node", device.name, "the device node /" + node + " is missing",
                    "in a container, pass --device /dev/infiniband; else run sudo udevadm trigger");
      return false;
    }
    if (::access(machine.full(node).c_str(), R_OK | W_OK) == 0) return true;
    machine.error("device-access", device.name, "this user may not open /" + node,
                  "install rdma-core, whose udev rules allow it, or: sudo chmod 666 /" + node);
    return false;
  }
  machine.error("uverbs", device.name, "the kernel does not offer it to programs",
                "sudo modprobe ib_uverbs");
  return false;
}

/// Each installed provider, with the rdma-core ABIs that it was built for.
std::map<std::string, std::set<long>> installed_providers(const examination& machine) {
  std::vector<path> folders{"usr/lib64", "usr/lib", "usr/local/lib"};
  for (const std::string& name : machine.list("usr/lib")) {
    if (name.find("-linux-") != std::string::npos) folders.push_back(path("usr/lib") / name);
  }
  constexpr std::string_view marker = "-rdmav";
  std::map<std::string, std::set<long>> providers;
  for (const path& folder : folders) {
    for (const path& place : {folder, folder / "libibverbs"}) {
      for (const std::string& file : machine.list(place, "lib")) {
        const std::size_t end = file.find(marker);
        if (end == std::string::npos || !machine.exists(place / file)) continue;
        const std::optional<long> abi = leading_number(file.substr(end + marker.size()));
        if (abi) providers[file.substr(3, end - 3)].insert(*abi);
      }
    }
  }
  return providers;
}

/// Looks in the files for why libibverbs would pass over a device, and returns whether they tell.
bool explain_missing_provider(examination& machine, const rdma_device& device) {
  if (device.provider.empty()) return false;
  if (device.is_usb4() && !device.name.starts_with("usb4_rdma")) {
    machine.error("renamed", device.name,
                  "udev renamed this USB4 device, so its provider misses it",
                  "sudo ln -s /dev/null /etc/udev/rules.d/60-rdma-persistent-naming.rules, then "
                  "reboot");
    return true;
  }
  std::map<std::string, std::set<long>> providers = installed_providers(machine);
  const std::set<long> abis = providers[device.provider];
  const std::set<long> usual = providers[device.provider == "rxe" ? "siw" : "rxe"];
  const std::string library = "the provider library lib" + device.provider + "-rdmav*.so";
  const std::string install = device.is_usb4()
                                  ? "build and install the provider of thunderbolt-ibverbs against "
                                    "this machine's rdma-core"
                                  : advice::for_machine(machine).reinstall_providers();
  const std::string entry = "etc/libibverbs.d/" + device.provider + ".driver";
  if (abis.empty()) {
    machine.error("provider", device.name, library + " is missing", install);
  } else if (!usual.empty() && !abis.contains(*usual.rbegin())) {
    machine.error("provider-abi", device.name,
                  format("%s was built for ABI %ld, but rdma-core here has ABI %ld",
                         library.c_str(), *abis.rbegin(), *usual.rbegin()),
                  install);
  } else if (!machine.exists(entry)) {
    machine.error("provider", device.name, library + " is not registered with libibverbs",
                  "echo 'driver " + device.provider + "' | sudo tee /" + entry);
  } else {
    return false;
  }
  return true;
}

bool check_provider(examination& machine, const rdma_device& device,
                    const std::vector<usbrdma::verbs::device_info>& listed) {
  if (std::ranges::count(listed, device.name, &usbrdma::verbs::device_info::name) != 0) return true;
  if (explain_missing_provider(machine, device)) return false;
  if (!machine.live()) return true;
  machine.error("provider", device.name, "the kernel has it, but no provider library takes it",
                advice::for_machine(machine).reinstall_providers() +
                    "; IBV_SHOW_WARNINGS=1 ibv_devices says more");
  return false;
}

/// Returns whether the port is usable, as far as its files tell.
bool check_port(examination& machine, const rdma_device& device, const std::string& number) {
  const path port = device.folder / "ports" / number;
  const std::string subject = number == "1" ? device.name : device.name + " port " + number;
  const std::string state = machine.read(port / "state");
  if (state.find("ACTIVE") == std::string::npos) {
    if (state.ends_with("INIT")) {
      machine.error("port", subject, "the port waits for a subnet manager",
                    "run opensm on one machine of the fabric");
    } else {
      // The second port of a card is often left empty on purpose.
      machine.warning("port", subject, "the port is down", "plug in its cable, and start the peer");
    }
    return false;
  }

  std::string gid;
  std::string interface;
  for (const std::string& index : machine.list(port / "gids")) {
    const std::string value = machine.read(port / "gids" / index);
    const bool unused =
        value.find_first_not_of("0:", value.starts_with("fe80") ? 4 : 0) == value.npos;
    if (unused || !(gid.empty() || value.starts_with("0000:0000:0000:0000:0000:ffff"))) continue;
    gid = "GID " + index + " is " + value;
    interface = machine.read(port / "gid_attrs/ndevs" / index);
  }
  if (gid.empty()) {
    machine.error("gid", subject, "the GID table is empty",
                  device.is_usb4() ? "load thunderbolt_ibverbs with roce_netdev=INTERFACE, naming "
                                     "one that is up and has an address"
                                   : "bring its network interface up, with an IP address");
    return false;
  }
  machine.ok("port", subject, "active, " + gid + (interface.empty() ? "" : " on " + interface));

  // The USB4 driver has frames of its own. Elsewhere, 4096 bytes and the headers must fit.
  const long mtu = machine.number(interfaces / interface / "mtu").value_or(0);
  if (!device.is_usb4() && !interface.empty() && mtu > 0 && mtu < 4200) {
    machine.warning(
        "mtu", subject,
        format("MTU %ld on %s keeps RoCE packets below 4096 bytes", mtu, interface.c_str()),
        advice::for_machine(machine).set_mtu(interface, 4200) + ", at both ends and on any switch");
  }
  return true;
}

/// Reads "0-3,8".
std::set<long> cpu_set_of(const std::string& list) {
  constexpr long most = 8192;
  std::set<long> cpus;
  std::istringstream ranges(list);
  for (std::string range; std::getline(ranges, range, ',');) {
    const long first = std::max(leading_number(range).value_or(most), 0L);
    const long last = leading_number(range.substr(range.find('-') + 1)).value_or(first);
    for (long cpu = first; cpu <= last && cpu < most; ++cpu) cpus.insert(cpu);
  }
  return cpus;
}

void check_numa(examination& machine, const rdma_device& device) {
  const long node = machine.number(device.folder / "device/numa_node").value_or(-1);
  const path nodes = "sys/devices/system/node";
  if (node < 0 || machine.list(nodes, "node").size() < 2) return;
  const std::set<long> near = cpu_set_of(machine.read(nodes / format("node%ld/cpulist", node)));
  const std::set<long> allowed =
      cpu_set_of(machine.field("proc/self/status", "Cpus_allowed_list:"));
  if (near.empty() || allowed.empty() || std::ranges::find_first_of(near, allowed) != near.end()) {
    return machine.ok("numa", device.name, format("on NUMA node %ld", node));
  }
  machine.warning("numa", device.name,
                  format("on NUMA node %ld, where this process may not run", node),
                  format("start the program under numactl --cpunodebind=%ld", node));
}

}  // namespace

void check_rdma(examination& machine) {
  const std::vector<std::string> names = machine.list(rdma_devices);
  if (names.empty()) return machine.ok("rdma", "RDMA", "no devices, so channels use TCP");
  std::vector<usbrdma::verbs::device_info> listed;
  if (machine.live()) listed = usbrdma::verbs::device::list();

  for (const std::string& name : names) {
    const rdma_device device = identify_device(machine, name);
    // libibverbs also leaves out a device whose node is missing, so that comes first.
    if (!check_device_node(machine, device) || !check_provider(machine, device, listed)) continue;
    for (const std::string& port : machine.list(device.folder / "ports")) {
      if (!check_port(machine, device, port)) continue;
      for (const usbrdma::verbs::device_info& info : listed) {
        if (info.name != name || std::to_string(info.port) != port || info.problem.empty())
          continue;
        machine.error("open", name, info.problem,
                      "mend that, or leave the device out with USBRDMA_LANES");
      }
    }
    check_numa(machine, device);
  }
}

}  // namespace cli::doctor
