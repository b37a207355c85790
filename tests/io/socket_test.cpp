#include <array>
#include <numeric>
#include <vector>

#include <usbrdma/core/when.hpp>
#include <usbrdma/io/detail/net/race.hpp>
#include <usbrdma/io/socket.hpp>

#include "support/test.hpp"

namespace {

ur::task<std::tuple<ur::socket, ur::socket>> socket_pair(ur::context& ctx, std::string host) {
  ur::acceptor door(ctx, host + ":0");
  const std::string address = host + door.address().substr(door.address().rfind(':'));
  co_return co_await ur::when_all(ur::socket::connect(ctx, address), door.accept());
}

}  // namespace

ASYNC_TEST("sockets carry data over IPv4, IPv6 and a host name") {
  for (const char* host : {"127.0.0.1", "[::1]", "localhost"}) {
    auto ends = co_await socket_pair(ctx, host);
    std::vector<int> out(2'000'000);
    std::iota(out.begin(), out.end(), 0);
    std::vector<int> in(out.size());
    co_await ur::when_all(std::get<0>(ends).send(out), std::get<1>(ends).recv(in));
    CHECK((in == out));
    CHECK(std::get<0>(ends).local_address() == std::get<1>(ends).remote_address());
  }
}

ASYNC_TEST("a half-closed socket still receives") {
  auto ends = co_await socket_pair(ctx, "127.0.0.1");
  std::array<char, 4> buffer{'p', 'o', 'n', 'g'};
  std::get<0>(ends).shutdown_send();
  const std::size_t count = co_await std::get<1>(ends).recv_some(buffer);
  CHECK(count == 0);
  co_await std::get<1>(ends).send(buffer);
  std::array<char, 4> reply{};
  co_await std::get<0>(ends).recv(reply);
  CHECK((reply == buffer));
}

ASYNC_TEST("a reset is an error, and never a signal") {
  auto ends = co_await socket_pair(ctx, "127.0.0.1");
  std::get<0>(ends).reset();
  std::array<char, 4> buffer{};
  co_await test::fails(std::get<1>(ends).recv_some(buffer), ur::errc::connection_reset);
  co_await test::fails(std::get<1>(ends).send(buffer), ur::errc::connection_reset);
  co_await test::fails(std::get<0>(ends).send(buffer), ur::errc::closed);
}

ASYNC_TEST("closing cancels what is pending, reaches the peer and frees the port") {
  auto ends = co_await socket_pair(ctx, "127.0.0.1");
  ur::acceptor door(ctx, "127.0.0.1:0");
  const std::string address = door.address();
  std::array<char, 4> buffer{};
  const auto close = [&]() -> ur::task<> {
    co_await ctx.sleep(2ms);
    std::get<0>(ends).close();
    door.close();
    CHECK(ur::acceptor(ctx, address).address() == address);
  };
  co_await ur::when_all(test::fails(std::get<0>(ends).recv(buffer), ur::errc::cancelled),
                        test::fails(door.accept(), ur::errc::cancelled), close());
  co_await test::fails(std::get<1>(ends).recv(buffer), ur::errc::closed);
  co_await test::fails(ur::socket::connect(ctx, address), ur::errc::connection_refused, address);
}

ASYNC_TEST("each kind of malformed address has its own message") {
  const std::vector<std::pair<const char*, const char*>> cases{
      {"box", "no port"},      {"[::1]", "no port"},       {":80", "no host"},
      {"::1:80", "brackets"},  {"box:http", "0 to 65535"}, {"box:65536", "0 to 65535"},
      {"tcp://box:80", "URL"}, {"a b:80", "malformed"},    {"", "no port"}};
  for (const auto& entry : cases) {
    co_await test::fails(ur::socket::connect(ctx, entry.first), ur::errc::invalid_argument,
                         entry.second);
  }
  const ur::acceptor door(ctx, " 127.0.0.1:0\n");
  test::throws([&] { return ur::acceptor(ctx, door.address()); }, ur::errc::address_in_use,
               door.address());
}

ASYNC_TEST("of several addresses that all fail, one that refuses gives the error") {
  using ur::detail::socket_address;
  const auto fail = [](socket_address to) -> ur::task<int> {
    if (to.port() == 2) throw ur::detail::system_failure(ECONNREFUSED, "connect");
    if (to.port() != 0) throw ur::detail::system_failure(ENETUNREACH, "connect");
    co_return 0;
  };
  std::vector<socket_address> addresses;
  for (const std::uint16_t port : {1, 2, 3}) addresses.push_back(socket_address().with_port(port));
  ur::task<int> race = ur::detail::race_addresses(addresses, 1s, fail);
  co_await test::fails(std::move(race), ur::errc::connection_refused);
}
