// How a caller learns that a listener is under `exec`, without sending a byte to one that is not.
//
// The listener opens a second port, where it tells every caller its channel's port and hangs up. A
// caller only reads there.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>

#include "../common/exec_settings.hpp"
#include "../streams/frames.hpp"
#include "endpoint.hpp"

namespace preload {

struct announcement {
  static constexpr std::array<char, 12> expected{'u', 's', 'b', 'r', 'd', 'm',
                                                 'a', ' ', 'e', 'x', 'e', 'c'};

  std::array<char, 12> magic = expected;
  std::uint32_t version = 1;
  std::uint16_t port = 0;  ///< The program's.
  std::uint16_t channel_port = 0;
};

/// Enough for a lost SYN to be sent again.
inline constexpr std::chrono::seconds announcement_timeout{3};

inline endpoint announcement_endpoint(const endpoint& listener) {
  return listener.with_port(
      exec_settings::announcement_port(static_cast<std::uint16_t>(listener.port)));
}

/// Throws if no listener under `exec` answers for `target`.
inline ur::task<announcement> read_announcement(ur::context& ctx, endpoint target) {
  const std::string address = announcement_endpoint(target).text();
  ur::socket asked = co_await ur::socket::connect(ctx, address);
  announcement heard;
  co_await asked.recv(std::as_writable_bytes(std::span(&heard, 1)));
  if (heard.magic != announcement::expected || heard.port != target.port) {
    throw ur::error(ur::errc::protocol_error, "another service answers at " + address);
  }
  co_return heard;
}

}  // namespace preload
