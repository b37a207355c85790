#pragma once

// What is particular to the `usb4_rdma` driver: knowing it, and knowing where a cable leads.

#include <dirent.h>
#include <infiniband/verbs.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <usbrdma/core/text.hpp>
#include <usbrdma/memory/numa.hpp>

namespace usbrdma::detail {

/// The payload of one frame on the cable.
inline constexpr std::size_t usb4_frame = 4048;

inline bool is_usb4(const ibv_device_attr& attributes) {
  return attributes.vendor_id == 0x1d6b && attributes.vendor_part_id == 0x5442;
}

/// The Thunderbolt domain of a rail, and so its cable. The driver numbers a device
/// 5 x domain + rail, and libibverbs does not find one that has been renamed.
inline std::optional<unsigned> usb4_domain(std::string_view device) {
  constexpr std::string_view prefix = "usb4_rdma";
  constexpr unsigned names_per_domain = 5;
  if (!device.starts_with(prefix)) return std::nullopt;
  const std::optional<unsigned> number = parse_number<unsigned>(device.substr(prefix.size()));
  if (!number) return std::nullopt;
  return *number / names_per_domain;
}

/// The names in `folder` that start with `prefix`.
inline std::vector<std::string> entries_starting(const std::string& folder,
                                                 std::string_view prefix) {
  std::vector<std::string> names;
  DIR* listing = ::opendir(folder.c_str());
  if (listing == nullptr) return names;
  while (const dirent* entry = ::readdir(listing)) {
    const std::string_view name = entry->d_name;
    if (name.starts_with(prefix) && !name.starts_with('.')) names.emplace_back(name);
  }
  ::closedir(listing);
  return names;
}

/// What sysfs says of a cable. A field is empty where it does not tell.
struct usb4_cable {
  /// The `unique_id` of the routers at the two ends.
  std::string near;
  std::string far;
  /// The thunderbolt-net interface that shares the cable.
  std::string interface;
};

/// Looks at `router`, and those behind it, for the host that offers the driver's service.
inline void find_far_host(const std::string& router, const std::string& prefix, int hops_left,
                          usb4_cable& cable) {
  for (const std::string& name : entries_starting(router, prefix)) {
    const std::string child = concat(router, "/", name);
    const std::string service = read_attribute(child + "/key").value_or("");
    if (service.starts_with("tbverb")) {
      cable.far = read_attribute(router + "/unique_id").value_or("");
    } else if (service == "network") {
      for (const std::string& found : entries_starting(child + "/net", "")) cable.interface = found;
    } else if (service.empty() && hops_left > 0) {
      find_far_host(child, prefix, hops_left - 1, cable);
    }
  }
}

/// `controller` is the sysfs folder of the PCI device behind a verbs device.
inline usb4_cable find_usb4_cable(const std::string& controller, unsigned domain) {
  constexpr int deepest_chain = 7;
  const std::string router = concat(controller, "/domain", domain, "/", domain, "-0");
  usb4_cable cable;
  cable.near = read_attribute(router + "/unique_id").value_or("");
  find_far_host(router, concat(domain, "-"), deepest_chain, cable);
  return cable;
}

}  // namespace usbrdma::detail
