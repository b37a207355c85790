#pragma once

// Finds the interfaces that have an IPv6 address, for a thread that must not block.

#include <array>
#include <cstdio>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <usbrdma/io/detail/net/address.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Their names. It reads /proc, because `getifaddrs` waits while any interface is reconfigured.
[[gnu::cold]] inline std::vector<std::string> ipv6_owners(const socket_address::octets& host) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string wanted;
  for (const std::size_t octet : host) wanted += {digits[octet / 16], digits[octet % 16]};

  constexpr const char* path = "/proc/thread-self/net/if_inet6";
  const std::unique_ptr<FILE, int (*)(FILE*)> table(std::fopen(path, "re"), std::fclose);
  if (!table) throw system_failure(errno, path);
  std::vector<std::string> names;
  for (std::array<char, 128> text{}; std::fgets(text.data(), text.size(), table.get());) {
    std::string_view line = text.data();
    if (!line.starts_with(wanted) || !line.ends_with('\n')) continue;
    line.remove_suffix(1);
    names.emplace_back(line.substr(line.rfind(' ') + 1));
  }
  return names;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
