#pragma once

#include <dirent.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <linux/rtnetlink.h>

#include <array>
#include <cstdio>
#include <vector>

#include <usbrdma/core/flat_map.hpp>
#include <usbrdma/lanes/lane_filter.hpp>

namespace usbrdma::detail {

/// Lists this machine's endpoints for all the channels of a loop, and notices when to look again.
/// While nothing changes it allocates nothing.
class surveyor : immovable {
 public:
  /// How often a channel should ask for the generation.
  static constexpr duration period = std::chrono::milliseconds(500);

  explicit surveyor(event_loop& loop) : loop_(&loop), devices_(rdma_fingerprint()) {
    descriptor socket(::socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE));
    const sockaddr_nl groups{AF_NETLINK, 0, 0,
                             RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR};
    if (socket &&
        ::bind(socket.get(), reinterpret_cast<const sockaddr*>(&groups), sizeof groups) == 0) {
      news_ = std::move(socket);
    }
  }

  /// A number that changes when `endpoints` may have.
  std::uint64_t generation() noexcept {
    if (loop_->now() < next_look_) return generation_;
    next_look_ = loop_->now() + (period / 2);
    const std::uint64_t devices = rdma_fingerprint();
    const bool interfaces_changed = take_news();
    // A device's GIDs follow its interface's addresses with some delay, so keep looking a while.
    if (std::exchange(devices_, devices) != devices || interfaces_changed)
      unsettled_until_ = loop_->now() + std::chrono::seconds(3);
    if (loop_->now() < unsettled_until_) ++generation_;
    return generation_;
  }

  std::vector<endpoint> endpoints(const lane_filter& filter, bool with_tcp) {
    std::vector<endpoint> found;
    for (const lane_kind kind : lane_kinds) {
      if (kind == lane_kind::tcp ? !with_tcp : !filter.allows_some(kind)) continue;
      transport* source = transport_for(*loop_, kind);
      if (source == nullptr) continue;
      for (endpoint& end : source->survey()) {
        if (filter.explores(end)) found.push_back(std::move(end));
      }
    }
    return found;
  }

 private:
  /// Without netlink every look is news.
  bool take_news() noexcept {
    bool any = !news_;
    char ignored = 0;
    for (int count = 0; news_ && count < 4096; ++count) {
      if (::recv(news_.get(), &ignored, 1, 0) < 0 && errno != ENOBUFS) break;
      any = true;
    }
    return any;
  }

  /// A hash of the RDMA devices and of their ports' states.
  static std::uint64_t rdma_fingerprint() noexcept {
    const descriptor folder(::open("/sys/class/infiniband", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    alignas(dirent64) std::array<char, 4096> entries;  // NOLINT(*-member-init)
    const ssize_t size = folder ? ::getdents64(folder.get(), entries.data(), entries.size()) : 0;
    std::uint64_t hash = 0;
    for (ssize_t at = 0; at < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(entries.data() + at);
      at += entry->d_reclen;
      hash = hash_of(hash + entry->d_ino);
      for (const int port : {1, 2})
        hash = hash_of(hash + port_state(folder.get(), entry->d_name, port));
    }
    return hash;
  }

  static unsigned char port_state(int folder, const char* device, int port) noexcept {
    std::array<char, 320> path{};
    if (std::snprintf(path.data(), path.size(), "%s/ports/%d/state", device, port) < 0) return 0;
    const descriptor file(::openat(folder, path.data(), O_RDONLY | O_CLOEXEC));
    unsigned char state = 0;
    return file && ::read(file.get(), &state, 1) == 1 ? state : 0;
  }

  event_loop* loop_;
  descriptor news_;
  std::uint64_t devices_;
  std::uint64_t generation_ = 0;
  time_point next_look_;
  time_point unsettled_until_;
};

}  // namespace usbrdma::detail
