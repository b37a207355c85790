#pragma once

// Opens, connects and accepts TCP sockets, and sets their options.

#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <usbrdma/io/detail/loop/pollable.hpp>
#include <usbrdma/io/detail/loop/sleep.hpp>
#include <usbrdma/io/detail/net/address.hpp>
#include <usbrdma/io/detail/net/socket_io.hpp>

// The system calls on TCP sockets, as `socket`, the handshake and the TCP lane share them.
namespace usbrdma::inline USBRDMA_ABI::detail {

inline descriptor open_socket(int family) {
  return descriptor::closed_on_fork([family] {
    return check(::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "socket");
  });
}

inline void set_option(int socket, int level, int name, int value) {
  check(::setsockopt(socket, level, name, &value, sizeof value), "setsockopt");
}

/// Keeps a socket to one interface, whatever the routing table prefers.
inline void bind_to_interface(int socket, const std::string& name) {
  const auto size = static_cast<socklen_t>(name.size());
  if (::setsockopt(socket, SOL_SOCKET, SO_BINDTODEVICE, name.data(), size) == 0) return;
  const int number = errno;
  throw system_failure(number, concat("cannot bind to interface ", quote(name)));
}

/// Takes a socket off BBR, if the system allows. On a short link its pacing timer costs a third of
/// the speed, and every ten seconds it nearly stops for 200 ms to measure the round trip.
///
/// Call it before connecting, or on a listening socket, whose connections inherit the choice. What
/// BBR has learned from a handshake outlasts a later change, and slows each transfer after a pause.
inline void avoid_pacing(int socket) noexcept {
  std::array<char, 16> present{};
  socklen_t size = present.size() - 1;
  if (::getsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, present.data(), &size) != 0) return;
  if (!std::string_view(present.data()).starts_with("bbr")) return;
  for (const std::string_view name : {"cubic", "reno"}) {
    const auto length = static_cast<socklen_t>(name.size());
    if (::setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, name.data(), length) == 0) return;
  }
}

/// Chooses whether closing the socket resets it, and so discards whatever has not been sent.
inline void set_abortive(int socket, bool abortive) noexcept {
  const linger choice{.l_onoff = abortive ? 1 : 0, .l_linger = 0};
  ensure(::setsockopt(socket, SOL_SOCKET, SO_LINGER, &choice, sizeof choice) == 0,
         "a socket takes SO_LINGER");
}

inline void reset_socket(descriptor socket) noexcept {
  if (socket) set_abortive(socket.get(), true);
}

/// TCP_ESTABLISHED or the like. Unlike a read or a write, it leaves the socket's error in place.
inline int tcp_state_of(int socket) noexcept {
  tcp_info info{};
  socklen_t size = sizeof info;
  if (::getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return TCP_CLOSE;
  return info.tcpi_state;
}

inline socket_address local_address_of(int socket) {
  socket_address::native address;
  check(::getsockname(socket, address.get(), &address.size), "getsockname");
  return socket_address(*address.get());
}

inline socket_address remote_address_of(int socket) {
  socket_address::native address;
  check(::getpeername(socket, address.get(), &address.size), "getpeername");
  return socket_address(*address.get());
}

/// The address from which this machine would reach `target`, if it can. Nothing is sent.
inline std::optional<socket_address> source_toward(const socket_address& target) {
  const descriptor probe(::socket(target.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  socket_address::native native = target.to_native();
  if (!probe || ::connect(probe.get(), native.get(), native.size) != 0) return std::nullopt;
  return local_address_of(probe.get());
}

inline bool kernel_has_ipv6() noexcept {
  return static_cast<bool>(descriptor(::socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0)));
}

/// Returns 0, or the errno.
inline int try_bind(int socket, const socket_address& address) noexcept {
  socket_address::native native = address.to_native();
  return ::bind(socket, native.get(), native.size) == 0 ? 0 : errno;
}

inline descriptor listen_at(const socket_address& address) {
  descriptor socket = open_socket(address.family());
  set_option(socket.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (!address.is_v4()) set_option(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  int number = try_bind(socket.get(), address);
  if (number == 0 && ::listen(socket.get(), SOMAXCONN) != 0) number = errno;
  if (number != 0) {
    const char* hint = number == EADDRNOTAVAIL ? ", which is no address of this machine" : "";
    throw system_failure(number, concat("cannot listen at ", address.text(), hint));
  }
  return socket;
}

/// Connects a socket that the caller opened, and may have bound.
inline task<shared_socket> connect_socket(event_loop& loop, descriptor opened, socket_address to) {
  const std::string step = concat("cannot connect to ", to.text());
  const auto socket = std::make_shared<pollable>(loop, std::move(opened));
  set_option(socket->get("connect"), IPPROTO_TCP, TCP_NODELAY, 1);
  socket_address::native native = to.to_native();
  while (::connect(socket->get("connect"), native.get(), native.size) != 0 && errno != EISCONN) {
    if (errno != EINPROGRESS && errno != EALREADY && errno != EINTR)
      throw system_failure(errno, step);
    co_await socket->ready(direction::out, step.c_str());
  }
  // A socket connects to itself (a TCP simultaneous open) if its ephemeral port is the one dialled.
  if (local_address_of(socket->get("connect")) == to) {
    reset_socket(socket->release());
    throw system_failure(ECONNREFUSED, step);
  }
  co_return socket;
}

/// Whether to yield before a call: when a stop is requested, and every 64th time. Otherwise a task
/// whose socket is always ready would starve the loop and never see a stop request.
inline bool must_yield(const environment& env) noexcept {
  static constinit thread_local unsigned calls = 0;
  return env.stop->cancelled() || ++calls % 64 == 0;
}

inline task<shared_socket> accept_socket(shared_socket listening) {
  const environment* env = co_await this_environment{};
  if (must_yield(*env)) co_await sleep({});
  for (;;) {
    descriptor socket = try_accept(listening->get("accept"));
    if (socket) {
      set_option(socket.get(), IPPROTO_TCP, TCP_NODELAY, 1);
      co_return std::make_shared<pollable>(listening->loop(), std::move(socket));
    }
    const bool ours = errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS ||
                      errno == EINVAL || errno == EPERM;
    if (ours) throw system_failure(errno, "accept");
    // Any other error belongs to one connection that is gone already.
    co_await listening->ready(direction::in, "accept");
  }
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
