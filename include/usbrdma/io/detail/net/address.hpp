#pragma once

// Socket addresses: parsing, printing and resolving them.

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include <usbrdma/core/error.hpp>
#include <usbrdma/io/detail/loop/offload.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// An IPv4 or IPv6 address with a port. IPv4 is held in its mapped form, so the two compare.
class socket_address {
 public:
  using octets = std::array<std::uint8_t, 16>;

  /// What the socket calls take.
  struct native {
    sockaddr* get() noexcept { return reinterpret_cast<sockaddr*>(&storage); }
    sockaddr_storage storage{};
    socklen_t size = sizeof(sockaddr_storage);
  };

  socket_address() = default;
  socket_address(const octets& host, std::uint16_t port, std::uint32_t scope = 0)
      : host_(host), port_(port), scope_(scope) {}

  explicit socket_address(const sockaddr& address) {
    if (address.sa_family == AF_INET) {
      const auto& v4 = reinterpret_cast<const sockaddr_in&>(address);
      host_ = mapped_prefix;
      std::memcpy(&host_[12], &v4.sin_addr, 4);
      port_ = ntohs(v4.sin_port);
    } else {
      const auto& v6 = reinterpret_cast<const sockaddr_in6&>(address);
      std::memcpy(host_.data(), &v6.sin6_addr, 16);
      port_ = ntohs(v6.sin6_port);
      scope_ = v6.sin6_scope_id;
    }
  }

  bool operator==(const socket_address&) const = default;

  const octets& host() const noexcept { return host_; }
  std::uint16_t port() const noexcept { return port_; }
  socket_address with_port(std::uint16_t port) const { return {host_, port, scope_}; }

  bool is_v4() const noexcept { return std::memcmp(host_.data(), mapped_prefix.data(), 12) == 0; }
  int family() const noexcept { return is_v4() ? AF_INET : AF_INET6; }
  bool is_wildcard() const noexcept { return host_ == octets{} || host_ == mapped_prefix; }

  bool is_loopback() const noexcept {
    return is_v4() ? host_[12] == 127 : std::memcmp(host_.data(), &in6addr_loopback, 16) == 0;
  }

  bool is_link_local() const noexcept {
    return is_v4() ? host_[12] == 169 && host_[13] == 254
                   : host_[0] == 0xfe && (host_[1] & 0xc0) == 0x80;
  }

  native to_native() const noexcept {
    native result;
    if (is_v4()) {
      sockaddr_in v4{
          .sin_family = AF_INET, .sin_port = htons(port_), .sin_addr = {}, .sin_zero = {}};
      std::memcpy(&v4.sin_addr, &host_[12], 4);
      std::memcpy(&result.storage, &v4, result.size = sizeof v4);
    } else {
      sockaddr_in6 v6{AF_INET6, htons(port_), 0, {}, scope_};
      std::memcpy(&v6.sin6_addr, host_.data(), 16);
      std::memcpy(&result.storage, &v6, result.size = sizeof v6);
    }
    return result;
  }

  std::string host_text() const {
    native address = to_native();
    std::array<char, NI_MAXHOST> text{};
    const int result = ::getnameinfo(address.get(), address.size, text.data(), text.size(), nullptr,
                                     0, NI_NUMERICHOST);
    ensure(result == 0, "an address has a numeric form");
    return text.data();
  }

  /// The address in the form that `parse_address` reads.
  std::string text() const {
    return is_v4() ? concat(host_text(), ":", port_) : concat("[", host_text(), "]:", port_);
  }

 private:
  static constexpr octets mapped_prefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

  octets host_{};
  std::uint16_t port_ = 0;
  std::uint32_t scope_ = 0;
};

inline std::string own_host_name() {
  std::array<char, 128> name{};
  check(::gethostname(name.data(), name.size() - 1), "gethostname");
  return name.data();
}

/// "HOSTNAME/PID", by which errors name this process.
inline std::string own_process_name() { return concat(own_host_name(), "/", ::getpid()); }

struct host_and_port {
  std::string host;
  std::uint16_t port = 0;
};

/// Reads `HOST:PORT` or `[IPV6]:PORT`.
inline host_and_port parse_address(std::string_view text) {
  const auto malformed = [text](std::string_view why) {
    return error(errc::invalid_argument, concat("address ", quote(text), " ", why));
  };
  const std::string_view whole = trim(text);
  const std::size_t colon = whole.rfind(':');
  if (colon == std::string_view::npos || whole.ends_with(']')) {
    throw malformed("has no port: write HOST:PORT");
  }
  std::string_view host = whole.substr(0, colon);
  if (host.find("://") != std::string_view::npos) throw malformed("is a URL: write HOST:PORT");
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find(':') != std::string_view::npos) {
    throw malformed("needs brackets round its IPv6 address, as in [::1]:7471");
  }
  if (host.empty()) throw malformed("has no host: 0.0.0.0 and [::] listen on every interface");
  const auto odd = [](char letter) {
    return static_cast<unsigned char>(letter) <= ' ' || letter == '[' || letter == ']';
  };
  if (std::any_of(host.begin(), host.end(), odd)) throw malformed("has a malformed host");
  const std::optional<std::uint16_t> port = parse_number<std::uint16_t>(whole.substr(colon + 1));
  if (!port) throw malformed("has a port that is not a number from 0 to 65535");
  return {std::string(host), *port};
}

/// Calls getaddrinfo, which blocks unless `numeric_only`. With `numeric_only`, a host name gives an
/// empty result.
inline std::vector<socket_address> look_up(const host_and_port& name, bool numeric_only = false) {
  addrinfo hints{};
  hints.ai_flags = numeric_only ? AI_NUMERICHOST : 0;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  const int result = ::getaddrinfo(name.host.c_str(), nullptr, &hints, &first);
  if (result != 0 && numeric_only) return {};
  if (result != 0) {
    throw error(errc::host_not_found,
                concat("cannot resolve ", quote(name.host), ": ", ::gai_strerror(result)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, ::freeaddrinfo);
  std::vector<socket_address> found;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    const socket_address address = socket_address(*entry->ai_addr).with_port(name.port);
    if (std::find(found.begin(), found.end(), address) == found.end()) found.push_back(address);
  }
  return found;
}

/// The addresses of `HOST:PORT`, of which there is at least one. It does not block the loop.
inline task<std::vector<socket_address>> resolve(std::string text) {
  const host_and_port name = parse_address(text);
  std::vector<socket_address> found = look_up(name, true);
  if (!found.empty()) co_return found;
  auto ask = [name] { return look_up(name); };
  found = co_await offload(std::move(ask), "resolving a host name");
  co_return found;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
