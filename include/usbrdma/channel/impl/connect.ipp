#pragma once

// The body of `connect`.

#include <usbrdma/channel/detail/setup/open_channel.hpp>

namespace usbrdma::inline USBRDMA_ABI {

task<channel> connect(context& ctx, std::span<const std::string> addresses,
                      const channel_options& options) {
  return detail::open_channel(detail::loop_of(ctx), {addresses.begin(), addresses.end()}, options);
}

}  // namespace usbrdma::inline USBRDMA_ABI
