// Commands that hand out files or connections do not face a network without a key.
#pragma once

#include <arpa/inet.h>

#include <CLI/CLI.hpp>
#include <stdexcept>
#include <string>
#include <string_view>

#include "options.hpp"

namespace cli {

/// Whether every address of `HOST:PORT[,HOST:PORT...]` is plainly a loopback one.
inline bool is_loopback(std::string_view addresses) {
  const std::size_t comma = addresses.find(',');
  if (comma != std::string_view::npos) {
    return is_loopback(addresses.substr(0, comma)) && is_loopback(addresses.substr(comma + 1));
  }
  const std::string host(addresses.substr(0, addresses.rfind(':')));
  in_addr v4{};
  if (::inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == 127;
  return host == "localhost" || host == "[::1]";
}

inline void add_no_key_flag(CLI::App& command, bool& no_key = no_key_given) {
  command.add_flag_callback(
      "--no-key", [&no_key] { no_key = no_key_given = true; },
      "Do without ~/.config/usbrdma/key, so that anyone may connect");
}

/// Call it before listening beyond loopback.
inline void require_key(const ur::channel_options& options, bool no_key) {
  if (options.authenticator || no_key) return;
  throw std::runtime_error(
      "refusing to listen beyond loopback without a key: anyone on the network could connect. Make "
      "one with `usbrdma keygen` and copy it to every machine, or pass --no-key.");
}

}  // namespace cli
