// The kernel's settings and the network interfaces.

#include <algorithm>

#include <usbrdma/usbrdma.hpp>

#include "../units.hpp"
#include "advice.hpp"
#include "examination.hpp"
#include "ports.hpp"

namespace cli::doctor {
namespace {

void check_io_uring(examination& machine) {
  const long disabled = machine.number("proc/sys/kernel/io_uring_disabled").value_or(0);
  std::string refusal = disabled == 2 ? "kernel.io_uring_disabled is 2" : "";
  if (machine.live()) {
    usbrdma::context_options options;
    options.backend = usbrdma::io_backend::io_uring;
    try {
      const usbrdma::context probe(options);
    } catch (const usbrdma::error& failure) {
      if (failure.code() == usbrdma::errc::invalid_argument) throw;
      refusal = failure.what();
    }
  }
  if (refusal.empty()) {
    return machine.ok("io_uring", "io_uring", machine.live() ? "available" : "not switched off");
  }
  machine.warning("io_uring", "io_uring", "refused (" + refusal + "), so the slower epoll is used",
                  disabled != 0 ? "sudo sysctl kernel.io_uring_disabled=0"
                                : "allow io_uring_setup, io_uring_enter and io_uring_register in "
                                  "the seccomp profile of this container or service");
}

void check_memlock(examination& machine) {
  constexpr long comfortable = 1L << 30;
  constexpr unsigned cap_ipc_lock = 14;
  const std::string limit = machine.field("proc/self/limits", "Max locked memory");
  if (limit.empty()) return;
  const std::optional<long> bytes = leading_number(limit);
  if (!bytes) return machine.ok("memlock", "memlock", "unlimited");

  // The capability counts only in the first user namespace, which maps every id.
  const std::string capabilities = machine.field("proc/self/status", "CapEff:");
  const bool exempt = (std::strtoull(capabilities.c_str(), nullptr, 16) >> cap_ipc_lock & 1) != 0 &&
                      machine.read("proc/self/uid_map").ends_with("4294967295");
  const std::string size = format_size(static_cast<std::uint64_t>(*bytes));
  if (exempt) return machine.ok("memlock", "memlock", size + ", which does not bind this user");
  if (*bytes >= comfortable || machine.list(rdma_devices).empty()) {
    return machine.ok("memlock", "memlock", size);
  }
  machine.warning(
      "memlock", "memlock", "RDMA can register only " + size,
      "add '* - memlock unlimited' to /etc/security/limits.conf, and log in again; a "
      "systemd service needs LimitMEMLOCK=infinity, and a container --ulimit memlock=-1");
}

void check_thunderbolt_interface(examination& machine, const port& cable, const advice& commands) {
  constexpr long best_mtu = 65520;
  const std::string& name = cable.name;
  if (cable.state != port_state::up) {
    return machine.error("interface", name, "it " + describe_outage(cable),
                         mend_outage(cable, commands));
  }
  if (machine.live() && cable.subnets.empty() && !machine.exists(interfaces / name / "master")) {
    machine.warning("address", name, "has no IPv4 address",
                    "give the cable a subnet of its own: " +
                        commands.add_address(name, "10.77.N.1/30") + ", and .2 at the other end");
  }
  if (cable.mtu >= best_mtu) return machine.ok("mtu", name, format("up, MTU %ld", cable.mtu));
  machine.warning("mtu", name, format("MTU %ld costs speed on Thunderbolt", cable.mtu),
                  commands.set_mtu(name, best_mtu) + ", at both ends");
}

void check_ethernet(examination& machine, const port& cable, const advice& commands) {
  const std::string& name = cable.name;
  if (cable.is_cabled && cable.state != port_state::up) {
    return machine.warning("interface", name, "it " + describe_outage(cable),
                           mend_outage(cable, commands));
  }
  if (machine.read(interfaces / name / "operstate") != "up") return;
  const long speed = machine.number(interfaces / name / "speed").value_or(-1);
  if (speed > 0 && speed < 1000) {
    return machine.warning("speed", name, format("the link came up at only %ld Mb/s", speed),
                           "try another cable or switch port");
  }
  const std::string rate = speed > 0 ? format(", %ld Mb/s", speed) : "";
  machine.ok("interface", name, format("up%s, MTU %ld", rate.c_str(), cable.mtu));
}

}  // namespace

void check_system(examination& machine) {
  check_io_uring(machine);
  check_memlock(machine);
}

void check_interfaces(examination& machine) {
  const advice commands = advice::for_machine(machine);
  for (const port& each : list_ports(machine)) {
    if (machine.link(interfaces / each.name / "device/driver") == "thunderbolt-net") {
      check_thunderbolt_interface(machine, each, commands);
    } else {
      check_ethernet(machine, each, commands);
    }
  }
}

}  // namespace cli::doctor
