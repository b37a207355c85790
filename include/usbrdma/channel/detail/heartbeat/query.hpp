#pragma once

// A liveness query: one short TCP connection on which each side says whether its loop is away.
//
// Queries stand in for heartbeats when no heartbeat connection delivers. TCP resumes long after an
// outage has ended, and only two running loops can make a new heartbeat connection. A query needs
// no handshake, so the heartbeat thread can send or answer it.

#include <array>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>

#include <usbrdma/channel/detail/setup/handshake.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The query, from the side that connected the channel, and also the answer to it.
struct liveness_message {
  enum class kind : std::uint8_t { query, answer };

  static constexpr std::array<char, 8> magic{'u', 's', 'b', 'a', 'l', 'i', 'v', 'e'};
  static constexpr std::uint32_t body_size = sizeof magic + 2 + sizeof(session_token);
  /// With the header of a record.
  static constexpr std::size_t size = (2 * sizeof(std::uint32_t)) + body_size;

  /// Nothing, if `body` is that of some other record.
  static std::optional<liveness_message> decode(std::string_view body, kind expected) {
    if (body.size() != body_size) return std::nullopt;
    record_reader fields{std::string(body)};
    if (fields.get<std::array<char, 8>>("magic") != magic || fields.get<kind>("kind") != expected)
      return std::nullopt;
    const bool is_away = fields.get<std::uint8_t>("away flag") != 0;
    return liveness_message{expected, is_away, fields.get<session_token>("ticket")};
  }

  /// Looks at what has arrived on `socket`, and leaves it there.
  static std::optional<liveness_message> peek(int socket, kind expected) {
    std::array<char, size> record{};
    if (::recv(socket, record.data(), size, MSG_PEEK | MSG_DONTWAIT) != ssize_t{size})
      return std::nullopt;
    return decode(std::string_view(record.data(), size).substr(size - body_size), expected);
  }

  /// False if the socket did not take it. A new connection has room for the whole record.
  bool try_send(int socket) const {
    record_writer record;
    record.put(body_size).put(std::uint32_t{0}).put(magic).put(what);
    record.put(static_cast<std::uint8_t>(is_away)).put(token);
    return ::send(socket, record.data().data(), size, MSG_NOSIGNAL | MSG_DONTWAIT) == ssize_t{size};
  }

  kind what = kind::query;
  bool is_away = false;  // Only this counts as a heartbeat: a loop that runs has to use a lane.
  session_token token;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
