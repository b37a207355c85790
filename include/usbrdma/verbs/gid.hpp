#pragma once

// `verbs::gid`: the address of an RDMA port.

#include <array>
#include <cstdint>

#include <usbrdma/version.hpp>

// Programs may rely on getting these through this header.
#include <usbrdma/core/log.hpp>

namespace usbrdma::inline USBRDMA_ABI::verbs {

/// A port's address, in network byte order. On RoCE it is an IPv6 or an IPv4-mapped address.
using gid = std::array<std::uint8_t, 16>;

}  // namespace usbrdma::inline USBRDMA_ABI::verbs
