#pragma once

// Exchanges length-prefixed handshake records over TCP.

#include <sys/random.h>

#include <array>
#include <string>

#include <usbrdma/core/detail/record.hpp>
#include <usbrdma/io/detail/net/tcp.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A value from the kernel's random source, fit for a secret or a nonce.
template <record_field T>
T random_value() {
  static_assert(sizeof(T) <= 256, "The kernel fills only small requests in one call.");
  T value{};
  while (::getrandom(&value, sizeof value, 0) < 0) {
    if (errno != EINTR) throw system_failure(errno, "getrandom");
  }
  return value;
}

/// A TCP connection on which two sides exchange records. It never reads ahead, so the socket can
/// become a lane afterwards. It has no time limit of its own: the caller sets one.
class record_socket {
 public:
  static constexpr std::uint32_t max_record = 64 * 1024;
  static constexpr std::size_t head_size = 2 * sizeof(std::uint32_t);

  explicit record_socket(shared_socket socket) : socket_(std::move(socket)) {}

  const shared_socket& socket() const noexcept { return socket_; }

  task<> send(const record_writer& record) const {
    return transmit(socket_, frame(0, record.data()));
  }

  /// Makes the other side's `receive` throw `why`.
  task<> refuse(const error& why) const {
    return transmit(socket_, frame(errc_for_peer(why, errc::no_lane), text_for_peer(why)));
  }

  task<record_reader> receive() const {
    std::array<std::uint32_t, 2> head{};
    co_await receive_all(socket_, std::as_writable_bytes(std::span(head)));
    if (head[0] > max_record) throw record_reader::bad("record size", "is too large");
    std::string body(head[0], '\0');
    co_await receive_all(socket_, std::as_writable_bytes(std::span(body)));
    if (const auto refusal = static_cast<std::int32_t>(head[1]); refusal != 0)
      throw error_from_peer(refusal, concat("the peer refused: ", body));
    co_return record_reader(std::move(body));
  }

 private:
  static std::string frame(std::int32_t refusal, std::string_view body) {
    ensure(body.size() <= max_record, "a handshake record is within its limit");
    record_writer head;
    head.put(static_cast<std::uint32_t>(body.size())).put(refusal);
    return concat(head.data(), body);
  }

  static task<> transmit(shared_socket socket, std::string data) {
    co_await send_all(std::move(socket), std::as_bytes(std::span(data)));
  }

  shared_socket socket_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
