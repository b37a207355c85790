#pragma once

// Finding this machine's RDMA ports and describing them.

#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <usbrdma/core/detail/sort.hpp>
#include <usbrdma/io/detail/close_on_fork.hpp>
#include <usbrdma/memory/numa.hpp>
#include <usbrdma/verbs/detail/gid_table.hpp>
#include <usbrdma/verbs/detail/handle.hpp>
#include <usbrdma/verbs/detail/settings.hpp>
#include <usbrdma/verbs/detail/usb4.hpp>
#include <usbrdma/verbs/port.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// `device_info`, and the rest of what the library needs to know of a port.
struct port_facts {
  verbs::device_info info;
  std::vector<gid_entry> gids;
  verbs_settings settings;
  /// False if the device could not be opened or asked. Only its name and problem are then known.
  bool was_queried = true;
  bool infiniband = false;
  /// Whether packets need a global route header even on InfiniBand, as for an SR-IOV function.
  bool needs_global_route = false;
  std::uint16_t lid = 0;
  std::size_t max_message = 0;
  /// How many READs it can have under way, as the initiator and as the target.
  std::uint8_t max_reads = 0;
  /// The ports of one cable have the same text here: a USB4 cable has a device for each rail.
  std::string cable;
  usb4_cable usb4;
  /// The network interfaces that send over the same cable.
  std::vector<std::string> interfaces;
};

/// The IPoIB interfaces of one port. `controller` is the sysfs folder of the card's PCI device.
inline std::vector<std::string> ipoib_interfaces(const std::string& controller, std::uint8_t port) {
  std::vector<std::string> names = entries_starting(controller + "/net", "");
  std::erase_if(names, [&](const std::string& name) {
    return read_attribute(concat(controller, "/net/", name, "/dev_port")) != concat(port - 1);
  });
  insertion_sort(names, std::less<>());
  return names;
}

inline std::string problem_of(const port_facts& facts, const ibv_device& listed,
                              const ibv_device_attr& device) {
  const verbs::device_info& info = facts.info;
  if (info.usb4 && device.max_qp == 1) {
    return "the driver is in Apple mode, which has no reliable connections";
  }
  if (listed.transport_type == IBV_TRANSPORT_IWARP) {
    return "it is an iWARP device, which connects only through rdma_cm. If the card also has "
           "RoCE, switch it to that.";
  }
  if (!info.active) return "the port is down. Check the cable and its other end.";
  if (!facts.gids.empty()) return {};
  if (info.usb4) return "the GID table is empty. Load thunderbolt_ibverbs with roce_netdev set.";
  if (const std::optional<unsigned> index = facts.settings.gid_index) {
    return concat("USBRDMA_GID_INDEX is ", *index, ", and that row of the GID table is empty.");
  }
  return "the GID table is empty. Bring its network interface up, with an address.";
}

inline ibv_device_attr query_device(ibv_context* opened) {
  ibv_device_attr device{};
  const int failure = ibv_query_device(opened, &device);
  if (failure != 0) throw verbs_failure(opened, "ibv_query_device", failure);
  return device;
}

inline port_facts describe_port(ibv_context* opened, const ibv_device_attr& device,
                                std::uint8_t number, const verbs_settings& settings) {
  ibv_port_attr port{};
  const int failure = ibv_query_port(opened, number, &port);
  if (failure != 0) throw verbs_failure(opened, concat("ibv_query_port ", number), failure);
  const std::string controller = concat(opened->device->ibdev_path, "/device");

  port_facts facts;
  facts.gids = read_gid_table(opened, number,
                              static_cast<std::size_t>(port.gid_tbl_len) * device.phys_port_cnt);
  // The settings do not apply to USB4. Its driver ignores addresses, and a GID index that is meant
  // for a card in the same machine may be empty on a rail.
  if (!is_usb4(device)) facts.settings = settings;
  if (const std::optional<std::uint8_t> index = facts.settings.gid_index) {
    std::erase_if(facts.gids, [&](const gid_entry& row) { return row.index != *index; });
  }
  facts.infiniband = port.link_layer != IBV_LINK_LAYER_ETHERNET;
  facts.needs_global_route = (port.flags & IBV_QPF_GRH_REQUIRED) != 0;
  facts.lid = port.lid;
  facts.max_message = port.max_msg_sz;
  facts.max_reads =
      static_cast<std::uint8_t>(std::min({device.max_qp_rd_atom, device.max_qp_init_rd_atom, 16}));

  verbs::device_info& info = facts.info;
  info.name = opened->device->name;
  info.port = number;
  info.active = port.state == IBV_PORT_ACTIVE;
  info.usb4 = is_usb4(device);
  info.atomics = device.atomic_cap != IBV_ATOMIC_NONE;
  const auto node = parse_number<int>(read_attribute(controller + "/numa_node").value_or(""));
  if (node && *node >= 0) info.node = numa_node{*node};
  info.mtu = 128U << port.active_mtu;
  if (!facts.gids.empty()) {
    info.gid = gid_text(facts.gids.front().value);
    info.gid_index = facts.gids.front().index;
    info.netdev = facts.gids.front().interface;
  }
  info.problem = problem_of(facts, *opened->device, device);

  facts.cable = concat(info.name, "/", number);
  if (const std::optional<usb4_position> at = usb4_position_of(info.name); at && info.usb4) {
    facts.cable = usb4_cable_name(at->domain);
    facts.usb4 = find_usb4_cable(controller, at->domain);
    facts.usb4.plug_order = usb4_plug_order(device);
  }
  // The netdev of a USB4 rail only supplies its GID, and may be on any other cable.
  const std::string& interface = info.usb4 ? facts.usb4.interface : info.netdev;
  if (!interface.empty()) facts.interfaces = {interface};
  if (facts.infiniband) facts.interfaces = ipoib_interfaces(controller, number);
  return facts;
}

/// As for libibverbs, SYSFS_PATH replaces /sys.
inline std::string sysfs_root() { return std::string(variable("SYSFS_PATH").value_or("/sys")); }

/// The devices that libibverbs finds. A kernel without RDMA support has none.
class device_list {
 public:
  device_list() : list_(ibv_get_device_list(&count_)) {}

  std::span<ibv_device* const> devices() const noexcept {
    return {list_.get(), list_ ? static_cast<std::size_t>(count_) : 0};
  }

 private:
  int count_ = 0;
  verbs_handle<ibv_device*> list_;
};

/// An open device. A forked child does not keep it open, which would hold up its removal.
class device_context {
 public:
  explicit device_context(ibv_device* listed)
      : context_(own_result(ibv_open_device(listed), listed->name, "ibv_open_device")),
        commands_(context_->cmd_fd),
        events_(context_->async_fd) {}

  ibv_context* get() const noexcept { return context_.get(); }

 private:
  verbs_handle<ibv_context> context_;
  close_on_fork commands_;
  close_on_fork events_;
};

inline device_context open_device(std::string_view name) {
  const device_list all;
  std::string names;
  for (ibv_device* device : all.devices()) {
    if (name == device->name) return device_context(device);
    names += concat(names.empty() ? "" : ", ", device->name);
  }
  throw error(errc::device_error, concat("there is no RDMA device ", quote(name),
                                         ": this machine has ", names.empty() ? "none" : names));
}

/// Every port of every device, sorted by name. It leaves no device open, since that would hold up
/// the device's removal.
inline std::vector<port_facts> survey_ports(const verbs_settings& settings) {
  std::vector<port_facts> ports;
  const device_list all;
  for (ibv_device* listed : all.devices()) {
    try {
      const device_context opened(listed);
      const ibv_device_attr device = query_device(opened.get());
      for (unsigned number = 1; number <= device.phys_port_cnt; ++number) {
        ports.push_back(
            describe_port(opened.get(), device, static_cast<std::uint8_t>(number), settings));
      }
    } catch (const error& failure) {
      port_facts& unknown = ports.emplace_back();
      unknown.cable = unknown.info.name = listed->name;
      const std::string prefix = concat(listed->name, ": ");
      const std::string_view text = failure.what();
      unknown.info.problem = text.substr(text.starts_with(prefix) ? prefix.size() : 0);
      unknown.was_queried = false;
    }
  }
  insertion_sort(ports, [](const port_facts& left, const port_facts& right) {
    const int order = ::strverscmp(left.info.name.c_str(), right.info.name.c_str());
    return order != 0 ? order < 0 : left.info.port < right.info.port;
  });
  return ports;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
