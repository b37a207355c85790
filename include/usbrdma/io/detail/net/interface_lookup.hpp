#pragma once

// Finds interfaces by address, for a thread that must not block. It reads /proc, because
// `getifaddrs` waits while any interface is reconfigured.

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <usbrdma/io/detail/net/address.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

[[gnu::cold]] inline std::vector<std::string> read_proc_table(const char* path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> table(std::fopen(path, "re"), std::fclose);
  if (!table) throw system_failure(errno, path);
  std::vector<std::string> lines;
  for (std::array<char, 256> text{}; std::fgets(text.data(), text.size(), table.get());) {
    const std::string_view line = text.data();
    lines.emplace_back(line.substr(0, line.find('\n')));
  }
  return lines;
}

/// The names of the interfaces that have an IPv6 address.
[[gnu::cold]] inline std::vector<std::string> ipv6_owners(const socket_address::octets& host) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string wanted;
  for (const std::size_t octet : host) wanted += {digits[octet / 16], digits[octet % 16]};

  std::vector<std::string> names;
  for (const std::string& line : read_proc_table("/proc/thread-self/net/if_inet6")) {
    if (line.starts_with(wanted)) names.push_back(line.substr(line.rfind(' ') + 1));
  }
  return names;
}

/// The names of the interfaces on whose link an IPv4 address may be.
[[gnu::cold]] inline std::vector<std::string> ipv4_links_to(const socket_address& far) {
  // The table prints each address as a number whose bytes are in network order.
  std::uint32_t host = 0;
  std::memcpy(&host, &far.host()[far.host().size() - sizeof host], sizeof host);
  std::vector<std::string> names;
  for (const std::string& line : read_proc_table("/proc/thread-self/net/route")) {
    const auto fields = split(line, '\t');
    if (fields.size() < 8) continue;
    const auto number = [&](std::size_t column) {
      return std::strtoul(std::string(fields[column]).c_str(), nullptr, 16);
    };
    const auto destination = number(1);
    const auto gateway = number(2);
    const auto mask = number(7);
    if (gateway == 0 && mask != 0 && (host & mask) == destination) names.emplace_back(fields[0]);
  }
  return names;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
