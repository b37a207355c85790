#pragma once

// `verbs::device_info`: the description of an RDMA port.

#include <cstdint>
#include <optional>
#include <string>

#include <usbrdma/memory/numa.hpp>
#include <usbrdma/verbs/gid.hpp>

namespace usbrdma::inline USBRDMA_ABI::verbs {

/// One port of an RDMA device, as it was when it was looked at.
struct device_info {
  std::string name;
  std::uint8_t port = 1;
  /// Whether the link is up.
  bool active = false;
  /// Whether it is a rail of the `usb4_rdma` driver.
  bool usb4 = false;
  /// The NUMA node that the device is attached to, if one is known.
  std::optional<numa_node> node;
  /// The port's MTU in bytes: 256 to 4096.
  std::uint32_t mtu = 0;
  /// The GID that a queue pair uses, as text, with its row in the table. Empty and -1 if none.
  std::string gid;
  int gid_index = -1;
  /// The network interface that this GID belongs to. Empty on InfiniBand.
  std::string netdev;
  /// Why the port cannot carry a queue pair now, and the remedy. Empty if it can.
  std::string problem;
  /// Whether the device has `fetch_add` and `compare_swap`. USB4 does not.
  bool atomics = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::verbs
