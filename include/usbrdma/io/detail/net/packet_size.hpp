#pragma once

// Reads and limits the size of a TCP connection's packets.

#include <optional>

#include <usbrdma/io/detail/net/tcp.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The size of packet that every IPv4 host must take.
inline constexpr unsigned least_mtu = 576;

/// The bytes of the IP and TCP headers, without options.
inline unsigned header_size(const socket_address& end) noexcept { return end.is_v4() ? 40 : 60; }

/// Call it before connecting. The far end is told, so the limit holds in both directions.
inline void limit_packets(int socket, const socket_address& to, unsigned mtu) {
  set_option(socket, IPPROTO_TCP, TCP_MAXSEG, static_cast<int>(mtu - header_size(to)));
}

struct packet_sizes {
  unsigned payload;
  unsigned whole;
  bool any_unacknowledged;
};

/// Those of a full packet. Nothing for a socket that crosses no network.
inline std::optional<packet_sizes> packet_sizes_of(int socket) {
  constexpr unsigned timestamp_size = 12;
  tcp_info state{};
  socklen_t size = sizeof state;
  if (::getsockopt(socket, IPPROTO_TCP, TCP_INFO, &state, &size) != 0) return std::nullopt;
  const socket_address own = local_address_of(socket);
  if (own.is_loopback()) return std::nullopt;
  const unsigned options = (state.tcpi_options & TCPI_OPT_TIMESTAMPS) != 0 ? timestamp_size : 0;
  return packet_sizes{state.tcpi_snd_mss, state.tcpi_snd_mss + options + header_size(own),
                      state.tcpi_unacked > 0};
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
