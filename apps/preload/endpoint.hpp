// An IP address with a port, and the options of sockets that have one.
#pragma once

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <system_error>

#include "libc.hpp"

namespace preload {

/// Throws if a system call has failed.
inline int check(int result, const char* step) {
  if (result < 0) throw std::system_error(errno, std::system_category(), step);
  return result;
}

/// Nothing, if the descriptor has no such option.
template <class T = int>
std::optional<T> option_of(int descriptor, int level, int name) noexcept {
  T value{};
  socklen_t size = sizeof value;
  if (ORIGINAL(getsockopt)(descriptor, level, name, &value, &size) != 0) return std::nullopt;
  return value;
}

template <class T>
void set_option(int descriptor, int level, int name, const T& value) {
  check(::setsockopt(descriptor, level, name, &value, sizeof value), "setsockopt");
}

/// An IPv4 address is held in its IPv6 form, so an endpoint suits sockets of either family.
struct endpoint {
  /// Nothing, unless `address` is a whole IPv4 or IPv6 one.
  static std::optional<endpoint> from(const sockaddr* address, socklen_t size) noexcept {
    if (address == nullptr || size < sizeof(sockaddr_in)) return std::nullopt;
    endpoint result;
    if (address->sa_family == AF_INET) {
      sockaddr_in v4{};
      std::memcpy(&v4, address, sizeof v4);
      result.host[10] = result.host[11] = 0xff;
      std::memcpy(&result.host[12], &v4.sin_addr, sizeof v4.sin_addr);
      result.port = ntohs(v4.sin_port);
    } else if (address->sa_family == AF_INET6 && size >= sizeof(sockaddr_in6)) {
      sockaddr_in6 v6{};
      std::memcpy(&v6, address, sizeof v6);
      std::memcpy(result.host.data(), &v6.sin6_addr, sizeof v6.sin6_addr);
      result.scope = v6.sin6_scope_id;
      result.port = ntohs(v6.sin6_port);
    } else {
      return std::nullopt;
    }
    return result;
  }

  /// What `query`, the original `getsockname` or `getpeername`, says of `descriptor`.
  static std::optional<endpoint> of(int descriptor,
                                    int (*query)(int, sockaddr*, socklen_t*)) noexcept {
    sockaddr_storage address{};
    socklen_t size = sizeof address;
    if (query(descriptor, reinterpret_cast<sockaddr*>(&address), &size) != 0) return std::nullopt;
    return from(reinterpret_cast<sockaddr*>(&address), size);
  }

  auto operator<=>(const endpoint&) const = default;

  int family() const noexcept {
    const auto is_zero = [](std::uint8_t byte) { return byte == 0; };
    const bool is_mapped =
        std::all_of(host.begin(), host.begin() + 10, is_zero) && (host[10] & host[11]) == 0xff;
    return is_mapped ? AF_INET : AF_INET6;
  }

  bool is_wildcard() const noexcept {
    return std::all_of(host.begin() + (family() == AF_INET ? 12 : 0), host.end(),
                       [](std::uint8_t byte) { return byte == 0; });
  }

  bool is_loopback() const noexcept {
    if (family() == AF_INET) return host[12] == 127;
    return std::memcmp(host.data(), &in6addr_loopback, host.size()) == 0;
  }

  endpoint with_port(std::uint16_t other) const noexcept { return {host, scope, other}; }

  /// The argument of `bind` or `connect`.
  struct socket_address {
    const sockaddr* get() const noexcept { return reinterpret_cast<const sockaddr*>(&storage); }

    sockaddr_storage storage{};
    socklen_t size = 0;
  };

  socket_address for_family(int wanted) const noexcept {
    socket_address result;
    if (wanted == AF_INET) {
      sockaddr_in v4{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr{}, .sin_zero{}};
      std::memcpy(&v4.sin_addr, &host[12], sizeof v4.sin_addr);
      std::memcpy(&result.storage, &v4, result.size = sizeof v4);
    } else {
      sockaddr_in6 v6{AF_INET6, htons(port), 0, {}, scope};
      std::memcpy(&v6.sin6_addr, host.data(), host.size());
      std::memcpy(&result.storage, &v6, result.size = sizeof v6);
    }
    return result;
  }

  /// Fills a program's buffer as `getsockname` does.
  void copy_to(int wanted, sockaddr* buffer, socklen_t& size) const noexcept {
    const socket_address address = for_family(wanted);
    std::memcpy(buffer, &address.storage, std::min(size, address.size));
    size = address.size;
  }

  /// HOST:PORT.
  std::string text() const {
    const socket_address address = for_family(family());
    std::array<char, NI_MAXHOST> name{};
    const int status = ::getnameinfo(address.get(), address.size, name.data(), name.size(), nullptr,
                                     0, NI_NUMERICHOST);
    if (status != 0) throw std::runtime_error(::gai_strerror(status));
    const std::string plain = name.data();
    return (family() == AF_INET ? plain : "[" + plain + "]") + ":" + std::to_string(port);
  }

  std::array<std::uint8_t, 16> host{};
  std::uint32_t scope = 0;
  std::uint32_t port = 0;  // So wide that the struct has no padding.
};

}  // namespace preload
