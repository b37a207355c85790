// Adds up the speeds of a machine's links, from sysfs. A cable counts once, however it is used.
#pragma once

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

namespace nccl {

class link_speeds {
 public:
  explicit link_speeds(std::filesystem::path sysfs = "/sys") : sysfs_(std::move(sysfs)) {}

  /// A veth or a tun reports 10 Gb/s whatever it leads to, so only hardware, and what is stacked on
  /// it, counts.
  void add_interface(const std::string& name) { add_interface_at(sysfs_ / "class/net" / name); }

  void add_rdma_port(const std::string& name, unsigned port) {
    const path device = sysfs_ / "class/infiniband" / name;
    const double gigabits = number_in(device / "ports" / std::to_string(port) / "rate");
    if (exists(device / "device")) add(device / "device", gigabits * 1000);
  }

  /// For RDMA rails, which do not show which cable they are on.
  void add_thunderbolt_cables() {
    for (const path& device : entries_of(sysfs_ / "bus/thunderbolt/devices")) {
      if (exists(device / "maxhopid")) add_cable(device);  // Only another host has that.
    }
  }

  /// In Mb/s. Zero if none is known.
  int total() const {
    double sum = 0;
    for (const auto& [device, megabits] : speeds_) sum += megabits;
    return static_cast<int>(sum);
  }

 private:
  using path = std::filesystem::path;

  /// Zero if there is none: a link that is down has no speed.
  static double number_in(const path& file) {
    double number = 0;
    return std::ifstream(file) >> number && number > 0 ? number : 0;
  }

  static std::vector<path> entries_of(const path& folder) {
    if (!exists(folder)) return {};
    return {std::filesystem::directory_iterator(folder), std::filesystem::directory_iterator()};
  }

  void add_interface_at(const path& interface) {
    if (exists(interface / "device/../rx_speed")) return add_cable(interface / "device/..");
    if (exists(interface / "device"))
      return add(interface / "device", number_in(interface / "speed"));
    for (const path& each : entries_of(interface)) {
      if (each.filename().native().starts_with("lower_")) add_interface_at(each);
    }
  }

  void add_cable(const path& far_host) {
    add(far_host, number_in(far_host / "rx_speed") * number_in(far_host / "rx_lanes") * 1000);
  }

  void add(const path& device, double megabits) {
    double& known = speeds_[weakly_canonical(device)];
    known = std::max(known, megabits);
  }

  path sysfs_;
  std::map<path, double> speeds_;
};

}  // namespace nccl
