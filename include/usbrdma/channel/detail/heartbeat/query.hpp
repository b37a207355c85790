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
#include <usbrdma/core/detail/siphash.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The side that connected the channel sends the query, gets the answer, and confirms that. A query
/// might be a recording, so only the two replies show that their senders live.
struct liveness_message {
  enum class kind : std::uint8_t { query, answer, confirmation };

  static constexpr std::array<char, 8> magic{'u', 's', 'b', 'a', 'l', 'i', 'v', 'e'};
  static constexpr std::uint32_t body_size = sizeof magic + 2 + (3 * sizeof(std::uint64_t));
  /// With the header of a record.
  static constexpr std::size_t size = record_socket::head_size + body_size;

  /// Nothing, if `body` is that of some other record.
  static std::optional<liveness_message> decode(std::string_view body, kind expected) {
    if (body.size() != body_size) return std::nullopt;
    record_reader fields{std::string(body)};
    if (fields.get<std::array<char, 8>>("magic") != magic || fields.get<kind>("kind") != expected)
      return std::nullopt;
    return liveness_message{.what = expected,
                            .is_away = fields.get<std::uint8_t>("away flag") != 0,
                            .channel = fields.get<std::uint64_t>("channel"),
                            .serial = fields.get<std::uint64_t>("serial number"),
                            .proof = fields.get<std::uint64_t>("proof")};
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
    record.put(static_cast<std::uint8_t>(is_away)).put(channel).put(serial).put(proof);
    return ::send(socket, record.data().data(), size, MSG_NOSIGNAL | MSG_DONTWAIT) == ssize_t{size};
  }

  kind what = kind::query;
  bool is_away = false;  // Only this counts as a heartbeat: a loop that runs has to use a lane.
  std::uint64_t channel = 0;
  /// A sender that awaits a reply never repeats it, so no earlier reply fits. Otherwise it is zero.
  std::uint64_t serial = 0;
  std::uint64_t proof = 0;
};

/// Signs and checks the liveness messages of one channel. Any thread may use it.
class liveness_key {
 public:
  /// Whoever listens at the peer's port is shown the token, so with a `key` that is not enough.
  liveness_key(const session_token& token, const authenticator* key)
      : channel_(token.channel), secret_(token.secret) {
    if (key == nullptr) return;
    // No transcript of a handshake begins like this.
    record_writer label;
    label.put(liveness_message::magic).put(token);
    const authenticator::proof derived = key->sign(std::as_bytes(std::span(label.data())));
    std::memcpy(secret_.data(), derived.data(), sizeof secret_);
  }

  std::uint64_t channel() const noexcept { return channel_; }

  /// `previous` is the message that this one replies to.
  liveness_message sign(liveness_message::kind what, bool is_away, std::uint64_t serial,
                        const liveness_message& previous = {}) const noexcept {
    const std::array<std::uint64_t, 6> words{channel_,          static_cast<std::uint64_t>(what),
                                             is_away ? 1U : 0U, serial,
                                             previous.serial,   previous.proof};
    return {what, is_away, channel_, serial, siphash(secret_, words)};
  }

  bool verify(const liveness_message& given, const liveness_message& previous = {}) const noexcept {
    return given.proof == sign(given.what, given.is_away, given.serial, previous).proof;
  }

 private:
  std::uint64_t channel_;
  siphash_key secret_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
