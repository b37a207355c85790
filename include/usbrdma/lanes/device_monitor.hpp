#pragma once

// Notices when network interfaces or RDMA devices come, go or change their state.

#include <dirent.h>
#include <fcntl.h>

#include <array>
#include <cstdio>
#include <optional>
#include <string>

#include <usbrdma/core/detail/flat_map.hpp>
#include <usbrdma/io/detail/loop/event_loop.hpp>
#include <usbrdma/io/detail/net/link_table.hpp>
#include <usbrdma/verbs/detail/port_facts.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// One monitor serves all the channels of a loop. While nothing changes it allocates nothing.
class device_monitor final : blocking_call {
 public:
  /// How often a channel should ask for the generation.
  static constexpr duration period = std::chrono::milliseconds(500);

  explicit device_monitor(event_loop& loop) : loop_(&loop) {}

  /// A counter that increases whenever a new survey might give a different result.
  std::uint64_t generation() {
    if (loop_->now() < next_scan_) return generation_;
    next_scan_ = loop_->now() + (period / 2);
    // Without netlink, anything may have changed.
    if (!netlink_ || take_link_changes(netlink_.get())) note_change();
    // Scan in the blocking pool, because reading a port's state sends firmware commands on mlx5,
    // and takes the RTNL lock on E810.
    if (!scanning_ && (devices_ != 0 || ::access(folder_.c_str(), F_OK) == 0)) {
      loop_->offload(*this);
      scanning_ = true;
    }
    if (loop_->now() < unsettled_until_) ++generation_;
    return generation_;
  }

 private:
  // A device's GIDs follow its interface's addresses with some delay, so the generation keeps
  // increasing for a while after a change.
  void note_change() noexcept {
    ++generation_;
    unsettled_until_ = loop_->now() + std::chrono::seconds(3);
  }

  /// Hashes the RDMA devices and their ports' states. Without devices the hash is zero.
  void perform() noexcept override {
    const descriptor folder(::open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    alignas(dirent64) std::array<char, 4096> entries;  // NOLINT(*-member-init)
    latest_ = 0;
    while (folder) {
      const ssize_t size = ::getdents64(folder.get(), entries.data(), entries.size());
      if (size <= 0) return;
      for (ssize_t at = 0; at < size;) {
        const auto* entry = reinterpret_cast<const dirent64*>(entries.data() + at);
        at += entry->d_reclen;
        if (entry->d_name[0] == '.') continue;
        latest_ = hash_of(latest_ + entry->d_ino);
        for (const int port : {1, 2}) {
          latest_ = hash_of(latest_ + port_state(folder.get(), entry->d_name, port));
        }
      }
    }
  }

  // The first scan counts as a change if it finds devices, since a survey may have preceded it.
  void run() noexcept override {
    scanning_ = false;
    if (std::exchange(devices_, latest_) != latest_) note_change();
  }

  static unsigned char port_state(int folder, const char* device, int port) noexcept {
    std::array<char, 320> path{};
    if (std::snprintf(path.data(), path.size(), "%s/ports/%d/state", device, port) < 0) return 0;
    const descriptor file(::openat(folder, path.data(), O_RDONLY | O_CLOEXEC));
    unsigned char state = 0;
    return file && ::read(file.get(), &state, 1) == 1 ? state : 0;
  }

  event_loop* loop_;
  const std::string folder_ = sysfs_root() + "/class/infiniband";
  descriptor netlink_ = subscribe_to_links();
  bool scanning_ = false;
  std::uint64_t latest_ = 0;  // Belongs to the blocking pool while `scanning_`.
  std::uint64_t devices_ = 0;
  std::uint64_t generation_ = 0;
  time_point next_scan_;
  time_point unsettled_until_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
