#pragma once

// `listen` and `listener`: accept channels from peers.

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <usbrdma/channel/connect.hpp>

namespace usbrdma::inline USBRDMA_ABI {
namespace detail {

class channel_acceptor;

}  // namespace detail

/// Takes channels from peers that connect. Their handshakes run whenever the loop does, so one that
/// stalls delays no other. Up to 1024 channels wait for `accept`.
///
/// The channels that it has accepted live on without it, and their lanes can still rejoin.
class listener {
 public:
  listener(listener&&) noexcept = default;

  listener& operator=(listener&& other) noexcept {
    listener old(std::move(other));
    std::swap(state_, old.state_);
    std::swap(accepting_, old.accepting_);
    return *this;
  }

  ~listener() { close(); }

  /// Yields the next channel. If it is cancelled, none is lost.
  USBRDMA_DECL task<channel> accept();

  /// Where it listens, with the ports that were chosen for port 0.
  USBRDMA_DECL std::vector<std::string> addresses() const;

  /// Frees the port. A pending `accept` ends as cancelled.
  USBRDMA_DECL void close() noexcept;

 private:
  friend detail::internal;

  listener(std::shared_ptr<detail::channel_acceptor> state,
           std::shared_ptr<detail::channel_acceptor> accepting)
      : state_(std::move(state)), accepting_(std::move(accepting)) {}

  detail::channel_acceptor& state() const noexcept {
    detail::ensure(state_ != nullptr, "a listener is not used after it was moved from");
    return *state_;
  }

  std::shared_ptr<detail::channel_acceptor> state_;
  std::shared_ptr<detail::channel_acceptor> accepting_;
};

/// Listens at `HOST:PORT`, or at each of several, which may also be given as a comma list.
///
/// At `0.0.0.0` or `[::]` it offers peers every interface for lanes, and otherwise only the
/// addresses given. It also opens one spare port, on the same addresses. That port, and the
/// one that a port 0 stands for, lie within USBRDMA_PORTS if that is set.
///
/// Inside a task it waits at most 15 ms for a name to resolve. After that the loop goes on, and
/// the listener opens when the answer comes. `accept` then throws what this call would have, and
/// `addresses` blocks until the answer.
USBRDMA_DECL listener listen(context& ctx, std::span<const std::string> addresses,
                             const channel_options& options);

inline listener listen(context& ctx, std::string_view address, const channel_options& options) {
  const std::string list(address);
  return listen(ctx, std::span(&list, 1), options);
}

inline listener listen(context& ctx, std::span<const std::string> addresses) {
  return listen(ctx, addresses, channel_options());
}

inline listener listen(context& ctx, std::string_view address) {
  return listen(ctx, address, channel_options());
}

namespace detail {

/// As `listen`, and it picks none of the `reserved` ports.
USBRDMA_DECL listener listen_avoiding(context& ctx, std::span<const std::string> addresses,
                                      const channel_options& options,
                                      std::vector<std::uint16_t> reserved);

}  // namespace detail

}  // namespace usbrdma::inline USBRDMA_ABI

#ifndef USBRDMA_SEPARATE_COMPILATION
#include <usbrdma/channel/impl/listener.ipp>
#endif
