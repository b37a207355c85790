#pragma once

// Finds out by which interface an accepted connection came in.

#include <array>
#include <cstring>
#include <string>

#include <usbrdma/io/detail/net/interfaces.hpp>
#include <usbrdma/io/detail/net/tcp.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The interface that `socket` is kept to, or nothing.
inline std::string bound_interface(int socket) {
  std::array<char, IF_NAMESIZE> name{};
  socklen_t size = name.size();
  check(::getsockopt(socket, SOL_SOCKET, SO_BINDTODEVICE, name.data(), &size), "getsockopt");
  return name.data();
}

/// The interface on which the handshake of an accepted IPv4 connection arrived, or nothing if the
/// kernel does not say. Linux takes an IPv4 packet on any interface, whichever has its address.
[[gnu::cold]] inline std::string arrival_interface(int socket) {
  if (!local_address_of(socket).is_v4()) return "";
  set_option(socket, IPPROTO_IP, IP_PKTINFO, 1);
  std::array<char, CMSG_SPACE(sizeof(in_pktinfo))> message{};
  socklen_t size = message.size();
  const int result = ::getsockopt(socket, IPPROTO_IP, IP_PKTOPTIONS, message.data(), &size);
  if (result != 0 || size < CMSG_LEN(sizeof(in_pktinfo))) return "";
  in_pktinfo packet{};
  std::memcpy(&packet, &message[CMSG_LEN(0)], sizeof packet);
  return interface_name(static_cast<unsigned>(packet.ipi_ifindex));
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
