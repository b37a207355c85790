// Loopback sockets for a test that runs under `usbrdma exec --ports 7100-7199`.
#pragma once

#include <arpa/inet.h>
#include <doctest/doctest.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace test {

using namespace std::chrono_literals;

inline constexpr std::uint16_t plain_port = 7000;
inline constexpr std::uint16_t carried_port = 7100;
inline constexpr int patience_ms = 60'000;

/// Runs the test case once on each, so that the kernel vouches for what it expects.
inline std::uint16_t either_port() {
  std::uint16_t port = 0;
  SUBCASE("on TCP") { port = plain_port; }
  SUBCASE("carried") { port = carried_port; }
  return port;
}

/// The result of a call, or its error number negated.
inline long outcome(long result) { return result < 0 ? -errno : result; }

class owned {
 public:
  owned() = default;
  explicit owned(int number) : number_(number) { REQUIRE(outcome(number) >= 0); }
  owned(owned&& other) noexcept : number_(std::exchange(other.number_, -1)) {}

  owned& operator=(owned&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }

  ~owned() {
    if (number_ >= 0) CHECK(::close(number_) == 0);
  }

  operator int() const noexcept { return number_; }
  int release() noexcept { return std::exchange(number_, -1); }

 private:
  int number_ = -1;
};

template <class T>
void set_option(int socket, int level, int name, const T& value) {
  REQUIRE(::setsockopt(socket, level, name, &value, sizeof value) == 0);
}

inline int pending_error(int socket) {
  int error = -1;
  socklen_t size = sizeof error;
  REQUIRE(::getsockopt(socket, SOL_SOCKET, SO_ERROR, &error, &size) == 0);
  return error;
}

inline sockaddr_in loopback(std::uint16_t port) {
  return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
}

inline owned bound_to(std::uint16_t port) {
  owned socket(::socket(AF_INET, SOCK_STREAM, 0));
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  const sockaddr_in address = loopback(port);
  REQUIRE(outcome(::bind(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address)) ==
          0);
  return socket;
}

inline owned listening_on(std::uint16_t port) {
  owned socket = bound_to(port);
  REQUIRE(outcome(::listen(socket, 64)) == 0);
  return socket;
}

inline long connect_to(int socket, std::uint16_t port) {
  const sockaddr_in address = loopback(port);
  return outcome(::connect(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address));
}

/// Asks the kernel, round the preloaded library, whether it knows of a connection.
inline bool is_carried(int socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  return ::syscall(SYS_getpeername, socket, &address, &size) != 0;
}

/// The client's end, and then the server's.
inline std::array<owned, 2> connected(int listener, std::uint16_t port) {
  owned client(::socket(AF_INET, SOCK_STREAM, 0));
  REQUIRE(connect_to(client, port) == 0);
  owned server(::accept(listener, nullptr, nullptr));
  for (const int end : {int(client), int(server)}) {
    set_option(end, IPPROTO_TCP, TCP_NODELAY, 1);
    REQUIRE(is_carried(end) == (port != plain_port));
  }
  return {std::move(client), std::move(server)};
}

struct connection {
  explicit connection(std::uint16_t port) : listener(listening_on(port)) {
    std::array<owned, 2> ends = connected(listener, port);
    client = std::move(ends[0]);
    server = std::move(ends[1]);
  }

  owned listener;
  owned client;
  owned server;
};

inline void say(int socket, std::string_view text) {
  REQUIRE(outcome(::send(socket, text.data(), text.size(), 0)) == std::ssize(text));
}

/// Fewer than `size` bytes if the stream ends.
inline std::string hear(int socket, std::size_t size) {
  std::string text(size, '\0');
  const long count = outcome(::recv(socket, text.data(), size, MSG_WAITALL));
  REQUIRE(count >= 0);
  text.resize(static_cast<std::size_t>(count));
  return text;
}

inline int events_of(int socket, short wanted, int milliseconds = patience_ms) {
  pollfd asked{socket, wanted, 0};
  REQUIRE(outcome(::poll(&asked, 1, milliseconds)) >= 0);
  return asked.revents;
}

/// No two pieces of it are alike.
inline std::string pattern(std::size_t size) {
  std::string text;
  for (std::size_t count = 0; text.size() < size; ++count) text += std::to_string(count) + ' ';
  text.resize(size);
  return text;
}

/// Sends until the socket has taken nothing for a while, and returns how much it took.
inline std::size_t fill(int socket) {
  const std::string block(1 << 16, 'x');
  std::size_t total = 0;
  while (events_of(socket, POLLOUT, 100) != 0) {
    const long count = outcome(::send(socket, block.data(), block.size(), MSG_DONTWAIT));
    REQUIRE(count > 0);
    total += static_cast<std::size_t>(count);
    REQUIRE_MESSAGE(total < 64 << 20, "there is no back-pressure");
  }
  return total;
}

}  // namespace test
