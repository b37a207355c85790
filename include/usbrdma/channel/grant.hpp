#pragma once

// `grant`: a peer's right to read or write some of this process's memory.

#include <cstdint>
#include <memory>

#include <usbrdma/core/detail/compilation.hpp>
#include <usbrdma/core/task.hpp>
#include <usbrdma/memory/region.hpp>

namespace usbrdma::inline USBRDMA_ABI {
namespace detail {

class grant_state;

USBRDMA_DECL std::uint64_t id_of(const grant_state& exposed) noexcept;
USBRDMA_DECL task<> revoke(std::shared_ptr<grant_state> exposed);

}  // namespace detail

/// A peer's right to read or write some memory, over one channel.
///
/// Destroying it, or its region, also revokes it. But that cannot ask the peer, so it has to fence
/// the RDMA lanes, which blocks and makes them rejoin. Prefer `revoke`.
template <class T>
class [[nodiscard("destroying a grant revokes it")]] grant {
 public:
  grant() = default;
  grant(grant&&) noexcept = default;
  grant& operator=(grant&&) noexcept = default;
  ~grant() = default;

  /// The name under which the peer reaches the memory. Send it with `send_value`.
  usbrdma::remote<T> remote() const noexcept { return remote_; }

  /// When this completes the peer can no longer touch the memory, and gets `errc::access_denied`.
  /// It cannot fail or be cancelled, and waits at most 50 ms for the peer.
  task<> revoke() { return detail::revoke(state_); }

 private:
  friend detail::internal;

  grant(std::shared_ptr<detail::grant_state> state, std::span<T> memory)
      : state_(std::move(state)),
        remote_(reinterpret_cast<std::uintptr_t>(memory.data()), detail::id_of(*state_),
                memory.size()) {}

  std::shared_ptr<detail::grant_state> state_;
  usbrdma::remote<T> remote_;
};

}  // namespace usbrdma::inline USBRDMA_ABI

#ifndef USBRDMA_SEPARATE_COMPILATION
#include <usbrdma/channel/impl/grant.ipp>
#endif
