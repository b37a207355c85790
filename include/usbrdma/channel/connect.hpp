#pragma once

// `connect`: opens a channel to a listener.

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <usbrdma/channel/channel.hpp>
#include <usbrdma/channel/detail/setup/open_channel.hpp>
#include <usbrdma/io/context.hpp>

namespace usbrdma::inline USBRDMA_ABI {

/// Opens a channel to the listener at `address`, which is `HOST:PORT`, and finds every lane between
/// the two machines. The listener's loop must be running.
///
/// Several addresses of one peer may be given, also as a comma list. The first that answers makes
/// the contact, and each becomes a lane. If nothing listens, it throws `errc::connection_refused`.
inline task<channel> connect(context& ctx, std::span<const std::string> addresses,
                             const channel_options& options) {
  return detail::open_channel(detail::loop_of(ctx), {addresses.begin(), addresses.end()}, options);
}

inline task<channel> connect(context& ctx, std::string_view address,
                             const channel_options& options) {
  return detail::open_channel(detail::loop_of(ctx), {std::string(address)}, options);
}

inline task<channel> connect(context& ctx, std::span<const std::string> addresses) {
  return connect(ctx, addresses, channel_options());
}

inline task<channel> connect(context& ctx, std::string_view address) {
  return connect(ctx, address, channel_options());
}

}  // namespace usbrdma::inline USBRDMA_ABI
