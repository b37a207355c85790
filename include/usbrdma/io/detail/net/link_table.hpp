#pragma once

// Asks the kernel what sort of device each network interface is, and to report changes. Unlike
// sysfs, netlink answers for the calling thread's network namespace.

#include <linux/netlink.h>
#include <linux/rtnetlink.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include <usbrdma/core/error.hpp>
#include <usbrdma/io/detail/descriptor.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

struct link_facts {
  std::uint32_t index = 0;
  std::string name;
  /// As in `ip link add type KIND`. Empty for hardware.
  std::string kind;
  /// The bridge, bond or the like of which it is a port, and that one's kind.
  std::uint32_t master = 0;
  std::string master_kind;
};

/// The `T` that `data` starts with, or zeros if it is too short.
template <class T>
T netlink_value(std::string_view data) noexcept {
  T value{};
  if (data.size() >= sizeof value) std::memcpy(&value, data.data(), sizeof value);
  return value;
}

/// The payload of the attribute of `type` among `attributes`, or nothing.
inline std::string_view netlink_attribute(std::string_view attributes, unsigned type) noexcept {
  for (;;) {
    const auto head = netlink_value<rtattr>(attributes);
    if (head.rta_len < sizeof head || head.rta_len > attributes.size()) return {};
    if ((head.rta_type & NLA_TYPE_MASK) == type)
      return attributes.substr(sizeof head, head.rta_len - sizeof head);
    attributes.remove_prefix(std::min<std::size_t>(RTA_ALIGN(head.rta_len), attributes.size()));
  }
}

[[gnu::cold]] inline link_facts read_link(std::string_view message) {
  const auto text = [](std::string_view data) {
    return std::string(data.substr(0, data.find('\0')));
  };
  const std::string_view attributes = message.substr(std::min(sizeof(ifinfomsg), message.size()));
  const std::string_view info = netlink_attribute(attributes, IFLA_LINKINFO);
  return {static_cast<std::uint32_t>(netlink_value<ifinfomsg>(message).ifi_index),
          text(netlink_attribute(attributes, IFLA_IFNAME)),
          text(netlink_attribute(info, IFLA_INFO_KIND)),
          netlink_value<std::uint32_t>(netlink_attribute(attributes, IFLA_MASTER)),
          text(netlink_attribute(info, IFLA_INFO_SLAVE_KIND))};
}

/// One that comes or goes meanwhile may be missing. It may block.
[[gnu::cold]] inline std::vector<link_facts> list_links() {
  constexpr const char* step = "cannot list the network devices";
  const descriptor socket(
      check(::socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE), step));
  struct {
    nlmsghdr head;
    ifinfomsg body;
  } request{};
  request.head = {sizeof request, RTM_GETLINK, NLM_F_REQUEST | NLM_F_DUMP, 1, 0};
  if (::send(socket.get(), &request, sizeof request, 0) < 0) throw system_failure(errno, step);
  std::vector<link_facts> links;
  for (std::string buffer(std::size_t{64} << 10, '\0');;) {
    const ssize_t size = ::recv(socket.get(), buffer.data(), buffer.size(), 0);
    if (size < 0 && errno == EINTR) continue;
    if (size < 0) throw system_failure(errno, step);
    for (std::string_view rest(buffer.data(), static_cast<std::size_t>(size)); !rest.empty();) {
      const auto head = netlink_value<nlmsghdr>(rest);
      if (head.nlmsg_len < sizeof head || head.nlmsg_len > rest.size())
        throw system_failure(EMSGSIZE, step);
      const std::string_view body = rest.substr(sizeof head, head.nlmsg_len - sizeof head);
      if (head.nlmsg_type == NLMSG_DONE) return links;
      if (head.nlmsg_type == NLMSG_ERROR) throw system_failure(-netlink_value<int>(body), step);
      if (head.nlmsg_type == RTM_NEWLINK) links.push_back(read_link(body));
      rest.remove_prefix(std::min<std::size_t>(NLMSG_ALIGN(head.nlmsg_len), rest.size()));
    }
  }
}

/// A socket that becomes readable when an interface or its addresses change. It is empty where the
/// system refuses one.
inline descriptor subscribe_to_links() noexcept {
  descriptor socket(::socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE));
  const sockaddr_nl groups{AF_NETLINK, 0, 0, RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR};
  if (socket &&
      ::bind(socket.get(), reinterpret_cast<const sockaddr*>(&groups), sizeof groups) == 0)
    return socket;
  return {};
}

/// Drains such a socket, and returns whether it had a message.
inline bool take_link_changes(int subscription) noexcept {
  int count = 0;
  char ignored = 0;
  while (count < 4096 && (::recv(subscription, &ignored, 1, 0) >= 0 || errno == ENOBUFS)) ++count;
  return count > 0;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
