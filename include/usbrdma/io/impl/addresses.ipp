#pragma once

// The body of `local_addresses`.

#include <usbrdma/io/detail/net/interfaces.hpp>

namespace usbrdma::inline USBRDMA_ABI {

std::vector<local_address> local_addresses() {
  std::vector<local_address> found;
  for (const detail::network_interface& each : detail::list_interfaces()) {
    for (const detail::subnet& own : each.subnets) {
      const unsigned mapping = own.address().is_v4() ? 12 : 0;
      found.push_back(
          {each.name, {own.host.begin() + mapping, own.host.end()}, own.prefix - (8 * mapping)});
    }
  }
  return found;
}

}  // namespace usbrdma::inline USBRDMA_ABI
