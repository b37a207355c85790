#pragma once

// `socket` and `acceptor`: plain TCP for coroutines.

#include <memory>
#include <string>
#include <string_view>

#include <usbrdma/core/detail/compilation.hpp>
#include <usbrdma/core/result.hpp>
#include <usbrdma/io/context.hpp>

namespace usbrdma::inline USBRDMA_ABI {
namespace detail {

class pollable;

}  // namespace detail

/// A plain TCP connection, with Nagle's algorithm off. One task may send while another receives.
class socket {
 public:
  /// Connects to `HOST:PORT`, trying each address of the host in turn. One that stays silent
  /// delays the next by 250 ms.
  USBRDMA_DECL static task<socket> connect(context& ctx, std::string_view address);

  socket(socket&&) noexcept = default;

  socket& operator=(socket&& other) noexcept {
    socket old(std::move(other));
    std::swap(state_, old.state_);
    return *this;
  }

  ~socket() { close(); }

  /// Receives at least one byte and returns the count, or zero once the peer has stopped sending.
  /// If it is cancelled, nothing was consumed.
  template <detail::writable_buffer R>
    requires(sizeof(detail::element_of<R>) == 1)
  task<std::size_t> recv_some(R&& buffer) {
    return recv_some_bytes(std::as_writable_bytes(detail::span_of(buffer)));
  }

  /// Fills `buffer`, or throws `errc::closed`. If it is cancelled, part may have been consumed.
  template <detail::writable_buffer R>
  task<> recv(R&& buffer) {
    return recv_bytes(std::as_writable_bytes(detail::span_of(buffer)));
  }

  /// Sends all of `data`, and completes when the kernel has it. If it is cancelled, part may have
  /// been sent. A peer that has gone gives `errc::connection_reset`, never a signal.
  template <detail::readable_buffer R>
  task<> send(R&& data) {
    return send_bytes(std::as_bytes(detail::span_of(data)));
  }

  /// Half-closes: the peer sees the end of the stream, and can still send.
  USBRDMA_DECL void shutdown_send();

  /// Closes in good order, as the destructor does. Pending operations end as cancelled.
  USBRDMA_DECL void close() noexcept;

  /// Closes at once: what was not sent is dropped, and the peer gets `errc::connection_reset`.
  USBRDMA_DECL void reset() noexcept;

  USBRDMA_DECL std::string local_address() const;
  USBRDMA_DECL std::string remote_address() const;
  USBRDMA_DECL int native_handle() const;

 private:
  friend detail::internal;

  USBRDMA_DECL explicit socket(std::shared_ptr<detail::pollable> connected) noexcept;

  const std::shared_ptr<detail::pollable>& state() const noexcept {
    detail::ensure(state_ != nullptr, "a socket is not used after it was moved from");
    return state_;
  }

  USBRDMA_DECL static task<socket> dial(detail::event_loop& loop, std::string address);
  USBRDMA_DECL task<std::size_t> recv_some_bytes(detail::bytes buffer);
  USBRDMA_DECL task<> recv_bytes(detail::bytes buffer);
  USBRDMA_DECL task<> send_bytes(detail::const_bytes data);

  std::shared_ptr<detail::pollable> state_;  // Operations in flight share it.
};

/// A listening TCP socket.
class acceptor {
 public:
  /// Listens at `HOST:PORT`. With port 0 the system chooses one. A name is treated as by `listen`.
  USBRDMA_DECL acceptor(context& ctx, std::string_view address);

  acceptor(acceptor&&) noexcept = default;

  acceptor& operator=(acceptor&& other) noexcept {
    acceptor old(std::move(other));
    std::swap(state_, old.state_);
    return *this;
  }

  ~acceptor() { close(); }

  task<socket> accept() { return next(checked_state()); }

  USBRDMA_DECL std::string address() const;

  /// Frees the port. A pending `accept` ends as cancelled.
  USBRDMA_DECL void close() noexcept;

 private:
  struct state;

  const std::shared_ptr<state>& checked_state() const noexcept {
    detail::ensure(state_ != nullptr, "a socket is not used after it was moved from");
    return state_;
  }

  USBRDMA_DECL static task<socket> next(std::shared_ptr<state> own);

  std::shared_ptr<state> state_;
};

}  // namespace usbrdma::inline USBRDMA_ABI

#ifndef USBRDMA_SEPARATE_COMPILATION
#include <usbrdma/io/impl/socket.ipp>
#endif
