// The kernel's socket behind a carried connection.
//
// It is a TCP socket that never connects. It holds the descriptor's number, flags and options. A
// read or write that bypasses this library fails on it, so no byte can go astray.
#pragma once

#include <fcntl.h>
#include <netinet/tcp.h>

#include <chrono>
#include <optional>

#include "endpoint.hpp"

namespace preload::placeholder {

/// By this value of TCP_LINGER2, which means nothing to a socket that never connects, a program
/// that inherits the descriptor can tell what it is.
inline constexpr int label = 113;

inline void set_label(int descriptor, bool on) {
  set_option(descriptor, IPPROTO_TCP, TCP_LINGER2, on ? label : 0);
}

inline bool has_label(int descriptor) noexcept {
  return option_of(descriptor, IPPROTO_TCP, TCP_LINGER2) == label;
}

/// A TCP socket that has neither connected nor listened.
inline bool is_unused_tcp(int descriptor) noexcept {
  const std::optional<tcp_info> info = option_of<tcp_info>(descriptor, IPPROTO_TCP, TCP_INFO);
  return info && info->tcpi_state == TCP_CLOSE;
}

inline int family_of(int descriptor) noexcept {
  return option_of(descriptor, SOL_SOCKET, SO_DOMAIN).value_or(AF_UNSPEC);
}

inline int flags_of(int descriptor) { return check(ORIGINAL(fcntl)(descriptor, F_GETFL), "fcntl"); }

inline void set_flags(int descriptor, int flags) {
  check(ORIGINAL(fcntl)(descriptor, F_SETFL, flags), "fcntl");
}

inline bool blocks(int descriptor) { return (flags_of(descriptor) & O_NONBLOCK) == 0; }

inline bool resets_on_close(int descriptor) noexcept {
  const std::optional<linger> choice = option_of<linger>(descriptor, SOL_SOCKET, SO_LINGER);
  return choice && choice->l_onoff != 0 && choice->l_linger == 0;
}

/// SO_RCVTIMEO or SO_SNDTIMEO. Zero is no limit.
inline std::chrono::microseconds timeout_of(int descriptor, int name) noexcept {
  const timeval limit = option_of<timeval>(descriptor, SOL_SOCKET, name).value_or(timeval{});
  return std::chrono::seconds(limit.tv_sec) + std::chrono::microseconds(limit.tv_usec);
}

/// Gives the socket a port of its own, unless it has one, and returns its address.
inline endpoint reserve_port(int descriptor) {
  endpoint local = endpoint::of(descriptor, ORIGINAL(getsockname)).value();
  if (local.port != 0) return local;
  const endpoint::socket_address any_port = local.for_family(family_of(descriptor));
  check(::bind(descriptor, any_port.get(), any_port.size), "cannot reserve a port");
  return endpoint::of(descriptor, ORIGINAL(getsockname)).value();
}

/// As an accepted socket does from its listener.
inline void inherit_options(int listener, int accepted) {
  const auto copy = [&]<class T>(int level, int name, T /*type*/) {
    set_option(accepted, level, name, option_of<T>(listener, level, name).value());
  };
  copy(SOL_SOCKET, SO_RCVTIMEO, timeval{});
  copy(SOL_SOCKET, SO_SNDTIMEO, timeval{});
  copy(SOL_SOCKET, SO_LINGER, linger{});
  copy(SOL_SOCKET, SO_KEEPALIVE, int{});
  copy(SOL_SOCKET, SO_REUSEADDR, int{});
  copy(IPPROTO_TCP, TCP_NODELAY, int{});
}

}  // namespace preload::placeholder
