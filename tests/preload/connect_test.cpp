// Opening connections: addresses, refusals, and peers that are not under `exec`.

#include <netdb.h>
#include <sys/epoll.h>

#include <filesystem>
#include <thread>
#include <vector>

#include "sockets.hpp"

namespace test::opening {

std::string address_of(int socket, int (*query)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  REQUIRE(query(socket, address, &size) == 0);
  std::array<char, 64> host{};
  std::array<char, 8> port{};
  REQUIRE(::getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                        NI_NUMERICHOST | NI_NUMERICSERV) == 0);
  return std::string(host.data()) + " " + port.data();
}

/// A listener that the preloaded library knows nothing of.
owned plain_listener_on(std::uint16_t port) {
  owned socket = bound_to(port);
  REQUIRE(::syscall(SYS_listen, int(socket), 8) == 0);
  return socket;
}

TEST_CASE("both ends see the real addresses") {
  const std::uint16_t port = either_port();
  const connection ends(port);
  CHECK(address_of(ends.client, ::getpeername) == "127.0.0.1 " + std::to_string(port));
  CHECK(address_of(ends.server, ::getsockname) == "127.0.0.1 " + std::to_string(port));
  CHECK(address_of(ends.client, ::getsockname) == address_of(ends.server, ::getpeername));
  CHECK(address_of(ends.client, ::getsockname).starts_with("127.0.0.1 "));
  CHECK(address_of(connected(ends.listener, port)[0], ::getsockname) !=
        address_of(ends.client, ::getsockname));
}

TEST_CASE("IPv6 is carried too") {
  const std::uint16_t port = either_port();
  const sockaddr_in6 address{AF_INET6, htons(port), 0, in6addr_loopback, 0};
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  const owned listener(::socket(AF_INET6, SOCK_STREAM, 0));
  set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  REQUIRE(outcome(::bind(listener, generic, sizeof address)) == 0);
  REQUIRE(::listen(listener, 1) == 0);
  const owned client(::socket(AF_INET6, SOCK_STREAM, 0));
  REQUIRE(::connect(client, generic, sizeof address) == 0);
  const owned server(::accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  CHECK(is_carried(server) == (port == carried_port));
  CHECK((::fcntl(server, F_GETFL) & O_NONBLOCK) != 0);
  CHECK(::fcntl(server, F_GETFD) == FD_CLOEXEC);
  CHECK(address_of(server, ::getsockname) == "::1 " + std::to_string(port));
  CHECK(address_of(server, ::getpeername) == address_of(client, ::getsockname));
}

TEST_CASE("a connect that does not block succeeds or is refused later") {
  const std::uint16_t port = either_port();
  const owned refused(::socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0));
  CHECK(connect_to(refused, port) == -EINPROGRESS);
  CHECK((events_of(refused, POLLOUT) & POLLERR) != 0);
  CHECK(pending_error(refused) == ECONNREFUSED);

  const owned listener = listening_on(port);
  const owned client(::socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0));
  CHECK(connect_to(client, port) == -EINPROGRESS);
  CHECK(events_of(client, POLLOUT) == POLLOUT);
  CHECK(pending_error(client) == 0);
  CHECK(connect_to(client, port) == 0);
  CHECK(connect_to(client, port) == -EISCONN);
}

TEST_CASE("a port can be closed and opened again, and its connections live on") {
  const std::uint16_t port = either_port();
  connection first(port);
  const owned unaccepted(::socket(AF_INET, SOCK_STREAM, 0));
  REQUIRE(connect_to(unaccepted, port) == 0);
  first.listener = {};
  char byte = 0;
  CHECK(outcome(::read(unaccepted, &byte, 1)) == -ECONNRESET);
  const owned client(::socket(AF_INET, SOCK_STREAM, 0));
  CHECK(connect_to(client, port) == -ECONNREFUSED);

  const connection second(port);
  CHECK(connect_to(client, port) == 0);
  say(first.client, "old");
  CHECK(hear(first.server, 3) == "old");
}

TEST_CASE("connections to one listener share a channel") {
  const connection first(carried_port);
  const auto count_descriptors = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  const long before = count_descriptors();
  std::vector<std::array<owned, 2>> more;
  for (int count = 0; count < 100; ++count) more.push_back(connected(first.listener, carried_port));
  CHECK(count_descriptors() - before < 250);
}

TEST_CASE("no byte of ours reaches a plain listener, or whatever has its second port") {
  const owned listener = plain_listener_on(carried_port + 1);
  const owned bystander = plain_listener_on(carried_port + 1 + 10000);
  const std::jthread other_service([&] {
    const owned asker(::accept(bystander, nullptr, nullptr));
    say(asker, "220 a mail server is ready");
    char byte = 0;
    CHECK(::read(asker, &byte, 1) <= 0);
  });
  const owned epoll(::epoll_create1(0));
  const owned client(::socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0));
  CHECK(connect_to(client, carried_port + 1) == -EINPROGRESS);
  epoll_event event{.events = EPOLLOUT, .data = {.u64 = 5}};
  REQUIRE(::epoll_ctl(epoll, EPOLL_CTL_ADD, client, &event) == 0);
  event = {};
  REQUIRE(::epoll_wait(epoll, &event, 1, patience_ms) == 1);
  CHECK((event.events == EPOLLOUT && event.data.u64 == 5));
  say(client, "only this");
  REQUIRE(::shutdown(client, SHUT_WR) == 0);
  CHECK(hear(owned(int(::syscall(SYS_accept4, int(listener), nullptr, nullptr, 0))), 100) ==
        "only this");
}

TEST_CASE("a plain caller is served") {
  const owned listener = listening_on(carried_port);
  const owned client(::socket(AF_INET, SOCK_STREAM, 0));
  const sockaddr_in address = loopback(carried_port);
  REQUIRE(::syscall(SYS_connect, int(client), &address, sizeof address) == 0);
  owned server(::accept(listener, nullptr, nullptr));
  CHECK(::fcntl(server, F_GETFD) == 0);
  say(server, "only this");
  server = {};
  CHECK(hear(client, 100) == "only this");
}

TEST_CASE("UDP on a listed port is left alone") {
  const owned receiver(::socket(AF_INET, SOCK_DGRAM, 0));
  const sockaddr_in address = loopback(carried_port);
  REQUIRE(::bind(receiver, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
  const owned sender(::socket(AF_INET, SOCK_DGRAM, 0));
  REQUIRE(connect_to(sender, carried_port) == 0);
  say(sender, "datagram");
  CHECK(hear(receiver, 100) == "datagram");
}

}  // namespace test::opening
