#pragma once

// This machine's interfaces and RDMA devices, as NCCL_SOCKET_IFNAME and NCCL_IB_HCA narrow them.

#include <arpa/inet.h>
#include <net/if.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include <usbrdma/io/addresses.hpp>
#include <usbrdma/verbs/device.hpp>
#include <usbrdma/verbs/options.hpp>

#include "link_speeds.hpp"
#include "report.hpp"

namespace nccl {

inline std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

inline std::vector<std::string> comma_list(const std::string& text) {
  std::vector<std::string> items;
  std::istringstream stream(text);
  for (std::string item; std::getline(stream >> std::ws, item, ',');) {
    item.erase(item.find_last_not_of(' ') + 1);
    if (!item.empty()) items.push_back(item);
  }
  return items;
}

/// NCCL's way to choose devices: a comma list of prefixes. A leading `^` excludes them, and then
/// `=` makes them whole names. What follows a colon is a port, which lanes do not tell apart.
class name_filter {
 public:
  explicit name_filter(std::string text) {
    excludes_ = text.starts_with('^');
    if (excludes_) text.erase(0, 1);
    exact_ = text.starts_with('=');
    if (exact_) text.erase(0, 1);
    for (const std::string& item : comma_list(text)) {
      names_.push_back(item.substr(0, item.find(':')));
    }
  }

  bool is_set() const noexcept { return !names_.empty(); }

  bool allows(const std::string& name) const {
    const auto matches = [&](const std::string& each) {
      return exact_ ? name == each : name.starts_with(each);
    };
    return !is_set() || std::ranges::any_of(names_, matches) != excludes_;
  }

 private:
  std::vector<std::string> names_;
  bool excludes_ = false;
  bool exact_ = false;
};

/// Four bytes or sixteen.
using ip_address = std::vector<std::uint8_t>;

inline std::string with_port(const ip_address& address, std::uint16_t port) {
  const bool v4 = address.size() == 4;
  std::array<char, INET6_ADDRSTRLEN> text{};
  if (::inet_ntop(v4 ? AF_INET : AF_INET6, address.data(), text.data(), text.size()) == nullptr) {
    throw std::system_error(errno, std::system_category(), "inet_ntop");
  }
  const std::string host = text.data();
  return (v4 ? host : "[" + host + "]") + ":" + std::to_string(port);
}

using ur::local_address;

inline bool is_on_link(const local_address& own, const ip_address& other) {
  if (other.size() != own.host.size()) return false;
  for (unsigned bit = 0; bit < own.prefix; ++bit) {
    if (((own.host[bit / 8] ^ other[bit / 8]) & (0x80U >> (bit % 8))) != 0) return false;
  }
  return true;
}

/// The addresses that another machine could dial: IPv4 first, and a LAN's before a direct cable's.
inline std::vector<local_address> local_addresses() {
  std::vector<local_address> found = ur::local_addresses();
  std::erase_if(found, [](const local_address& each) {
    return each.host.size() == 16 && each.host[0] == 0xfe &&
           (each.host[1] & 0xc0) == 0x80;  // Link-local.
  });
  std::ranges::sort(found, {}, [](const local_address& each) {
    return std::pair(each.host.size(), each.prefix);
  });
  return found;
}

/// What the environment lets the plugin use. It is read once.
class network {
 public:
  network() {
    ur::verbs::set_fallback_variables({"NCCL_IB_GID_INDEX", "NCCL_IB_TC", "NCCL_IB_SL"});
    const auto allowed = [this](const std::string& name) { return interfaces_.allows(name); };
    if (std::ranges::none_of(interface_names(), allowed)) {
      throw fault(status::invalid_usage, "NCCL_SOCKET_IFNAME is '" +
                                             variable("NCCL_SOCKET_IFNAME") +
                                             "', which leaves no interface of this machine");
    }
  }

  /// For `channel_options::lanes`: USBRDMA_LANES, with a bare `tcp` or `verbs` narrowed.
  std::string lanes() const {
    if (!interfaces_.is_set() && !devices_.is_set() && allows_rdma_) return "";
    std::vector<std::string> wanted = comma_list(variable("USBRDMA_LANES"));
    if (wanted.empty()) wanted = {"tcp", "verbs", "shm"};
    std::string list;
    for (const std::string& item : wanted) {
      for (const std::string& lane : narrow(item)) list += (list.empty() ? "" : ",") + lane;
    }
    if (!list.empty()) return list;
    throw fault(status::invalid_usage,
                "NCCL_IB_HCA or NCCL_IB_DISABLE leaves no RDMA device, and USBRDMA_LANES allows "
                "nothing else");
  }

  /// The addresses that a peer may dial first. By default they exclude the bridges of containers
  /// and virtual machines, which have the same address everywhere.
  std::vector<local_address> addresses() const {
    const name_filter usual("^docker,virbr,br-");
    const name_filter& filter = interfaces_.is_set() ? interfaces_ : usual;
    std::vector<local_address> found = local_addresses();
    std::erase_if(found, [&](const local_address& each) { return !filter.allows(each.interface); });
    return found;
  }

  /// The sum of the links' speeds in Mb/s. The host chooses its algorithms from it and `latency`.
  int speed() const {
    constexpr int when_unknown = 10'000;
    link_speeds links;
    for (const local_address& each : addresses()) links.add_interface(each.interface);
    for (const ur::verbs::device_info& port : rdma_ports()) {
      if (port.usb4) {
        links.add_thunderbolt_cables();
      } else {
        links.add_rdma_port(port.name, port.port);
      }
    }
    return links.total() > 0 ? links.total() : when_unknown;
  }

  /// One way, in microseconds. No peer is known yet, so it is only typical of the kind of link.
  float latency() const { return rdma_ports().empty() ? 25 : 8; }

 private:
  static std::vector<std::string> interface_names() {
    using entry = struct if_nameindex;
    const std::unique_ptr<entry, void (*)(entry*)> all(::if_nameindex(), ::if_freenameindex);
    if (!all) throw std::system_error(errno, std::system_category(), "if_nameindex");
    std::vector<std::string> names;
    for (const entry* each = all.get(); each->if_index != 0; ++each) {
      names.emplace_back(each->if_name);
    }
    return names;
  }

  std::vector<ur::verbs::device_info> rdma_ports() const {
    const std::string narrowed = lanes();
    const std::string allowed = narrowed.empty() ? variable("USBRDMA_LANES") : narrowed;
    if (!allowed.empty() && allowed.find("verbs") == std::string::npos) return {};
    std::vector<ur::verbs::device_info> ports = ur::verbs::device::list();
    std::erase_if(ports, [this](const auto& port) {
      return !port.problem.empty() || !devices_.allows(port.name);
    });
    return ports;
  }

  std::set<std::string> narrow(const std::string& item) const {
    std::set<std::string> lanes;
    if (item.starts_with("verbs") && !allows_rdma_) return lanes;
    if (item == "tcp" && interfaces_.is_set()) {
      lanes.insert("tcp:lo");  // The way to this machine's other ranks.
      for (const std::string& name : interface_names()) {
        if (interfaces_.allows(name)) lanes.insert("tcp:" + name);
      }
    } else if (item == "verbs" && devices_.is_set()) {
      for (const ur::verbs::device_info& port : ur::verbs::device::list()) {
        if (devices_.allows(port.name)) lanes.insert("verbs:" + port.name);
      }
    } else if (name_filter("=tcp,verbs,shm").allows(item.substr(0, item.find(':')))) {
      lanes.insert(item);
    } else {
      throw fault(status::invalid_usage, "USBRDMA_LANES has '" + item + "', which is no lane");
    }
    return lanes;
  }

  name_filter interfaces_{variable("NCCL_SOCKET_IFNAME")};
  name_filter devices_{variable("NCCL_IB_HCA")};
  bool allows_rdma_ = variable("NCCL_IB_DISABLE").find_first_not_of("0 ") == std::string::npos;
};

}  // namespace nccl
