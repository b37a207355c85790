#pragma once

// Sends on a TCP socket, whole or in bursts of a bounded size.

#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <cstddef>
#include <span>

#include <usbrdma/version.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

inline ssize_t send_vectors(int socket, std::span<iovec> vectors, int flags = 0) noexcept {
  msghdr message{};
  message.msg_iov = vectors.data();
  message.msg_iovlen = vectors.size();
  return ::sendmsg(socket, &message, MSG_NOSIGNAL | flags);
}

/// As `send_vectors`, but the kernel passes at most `burst` bytes at a time to the interface, where
/// it would pass 64 KiB. `MSG_EOR` keeps it from joining them again. This uses up `vectors`.
inline ssize_t send_in_bursts(int socket, std::span<iovec> vectors, std::size_t burst) noexcept {
  ssize_t total = 0;
  while (!vectors.empty()) {
    std::size_t count = 0;
    std::size_t size = 0;
    while (count < vectors.size() && size < burst) size += vectors[count++].iov_len;
    iovec& last = vectors[count - 1];
    const std::size_t excess = size - std::min(size, burst);
    last.iov_len -= excess;
    const ssize_t sent = send_vectors(socket, vectors.first(count), MSG_EOR);
    if (sent < 0) return total > 0 ? total : sent;
    total += sent;
    if (static_cast<std::size_t>(sent) < size - excess) break;
    last = {static_cast<std::byte*>(last.iov_base) + last.iov_len, excess};
    vectors = vectors.subspan(excess > 0 ? count - 1 : count);
  }
  return total;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
