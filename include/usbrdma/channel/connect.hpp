#pragma once

// `connect`: opens a channel to a listener.

#include <span>
#include <string>
#include <string_view>

#include <usbrdma/channel/channel.hpp>
#include <usbrdma/core/when.hpp>
#include <usbrdma/io/context.hpp>
#include <usbrdma/io/timeout.hpp>

namespace usbrdma::inline USBRDMA_ABI {

/// Opens a channel to the listener at `address`, which is `HOST:PORT`, and finds every lane between
/// the two machines. The listener's loop must be running.
///
/// Several addresses of one peer may be given, also as a comma list. The first that answers makes
/// the contact, and each becomes a lane. If nothing listens, it throws `errc::connection_refused`.
USBRDMA_DECL task<channel> connect(context& ctx, std::span<const std::string> addresses,
                                   const channel_options& options);

inline task<channel> connect(context& ctx, std::string_view address,
                             const channel_options& options) {
  const std::string list(address);
  return connect(ctx, std::span(&list, 1), options);
}

inline task<channel> connect(context& ctx, std::span<const std::string> addresses) {
  return connect(ctx, addresses, channel_options());
}

inline task<channel> connect(context& ctx, std::string_view address) {
  return connect(ctx, address, channel_options());
}

}  // namespace usbrdma::inline USBRDMA_ABI

#ifndef USBRDMA_SEPARATE_COMPILATION
#include <usbrdma/channel/impl/connect.ipp>
#endif
