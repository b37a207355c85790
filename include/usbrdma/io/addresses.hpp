#pragma once

// `local_addresses`: where other machines may reach this one.

#include <cstdint>
#include <string>
#include <vector>

#include <usbrdma/core/detail/compilation.hpp>

namespace usbrdma::inline USBRDMA_ABI {

/// An IP address of one of this machine's network interfaces.
struct local_address {
  std::string interface;
  std::vector<std::uint8_t> host;  ///< 4 bytes for IPv4 and 16 for IPv6, in network order.
  unsigned prefix = 0;             ///< How many of its first bits are its subnet's.
};

/// Those of every interface that is up, except the loopback. It can block for some milliseconds.
USBRDMA_DECL std::vector<local_address> local_addresses();

}  // namespace usbrdma::inline USBRDMA_ABI

#ifndef USBRDMA_SEPARATE_COMPILATION
#include <usbrdma/io/impl/addresses.ipp>
#endif
