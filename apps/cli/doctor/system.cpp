// The kernel's settings and the network interfaces.

#include <algorithm>

#include <usbrdma/usbrdma.hpp>

#include "../units.hpp"
#include "examination.hpp"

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

bool has_address(const std::string& interface) {
  return std::ranges::any_of(usbrdma::local_addresses(), [&](const usbrdma::local_address& each) {
    return each.interface == interface && each.host.size() == 4;
  });
}

void check_thunderbolt_interface(examination& machine, const std::string& name) {
  constexpr long best_mtu = 65520;
  const path folder = interfaces / name;
  const long mtu = machine.number(folder / "mtu").value_or(0);
  if (machine.read(folder / "operstate") == "down") {
    return machine.error("interface", name, "down",
                         "sudo ip link set " + name + " up, and the same at the other end");
  }
  if (machine.live() && !has_address(name) && !machine.exists(folder / "master")) {
    machine.warning("address", name, "has no IPv4 address",
                    "give the cable a subnet of its own: sudo ip address add 10.77.N.1/30 dev " +
                        name + ", and .2 at the other end");
  }
  if (mtu >= best_mtu) return machine.ok("mtu", name, format("up, MTU %ld", mtu));
  machine.warning("mtu", name, format("MTU %ld costs speed on Thunderbolt", mtu),
                  format("sudo ip link set %s mtu %ld, at both ends", name.c_str(), best_mtu));
}

void check_ethernet(examination& machine, const std::string& name) {
  const path folder = interfaces / name;
  if (machine.read(folder / "operstate") != "up") return;
  const long speed = machine.number(folder / "speed").value_or(-1);
  const long mtu = machine.number(folder / "mtu").value_or(0);
  if (speed > 0 && speed < 1000) {
    return machine.warning("speed", name, format("the link came up at only %ld Mb/s", speed),
                           "try another cable or switch port");
  }
  const std::string rate = speed > 0 ? format(", %ld Mb/s", speed) : "";
  machine.ok("interface", name, format("up%s, MTU %ld", rate.c_str(), mtu));
}

}  // namespace

void check_system(examination& machine) {
  check_io_uring(machine);
  check_memlock(machine);
}

void check_interfaces(examination& machine) {
  for (const std::string& name : machine.list(interfaces)) {
    if (machine.link(interfaces / name / "device/driver") == "thunderbolt-net") {
      check_thunderbolt_interface(machine, name);
    } else {
      check_ethernet(machine, name);
    }
  }
}

}  // namespace cli::doctor
