#pragma once

// Finds out whether a TCP connection goes through a forwarder.

#include <usbrdma/core/detail/record.hpp>
#include <usbrdma/io/detail/net/tcp.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Whether a connection ends at the peer's own socket, or may end at a forwarder in between.
enum class tcp_path : std::uint8_t { direct, indirect };

/// The addresses of a connection as one end sees them. Each end sends its view to the other, and
/// the two differ if a forwarder or address translation lies between them.
class connection_view {
 public:
  explicit connection_view(int socket)
      : local_(local_address_of(socket)), remote_(remote_address_of(socket)) {}

  void write(record_writer& record) const {
    for (const socket_address& end : {local_, remote_}) record.put(end.host()).put(end.port());
  }

  /// The first release sends no view, and itself takes every connection for a direct one.
  tcp_path compare(record_reader& theirs) const {
    if (theirs.at_end()) return tcp_path::direct;
    bool same = true;
    for (const socket_address& end : {remote_, local_}) {
      same &= theirs.get<socket_address::octets>("address") == end.host();
      same &= theirs.get<std::uint16_t>("port") == end.port();
    }
    return same ? tcp_path::direct : tcp_path::indirect;
  }

 private:
  socket_address local_;
  socket_address remote_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
