#include <usbrdma/io/socket.hpp>

#include "channel/allocations.hpp"
#include "support/channels.hpp"
#include "support/process.hpp"

namespace {

/// Plays a caller by hand: sends `opening`, and yields what the listener answers.
ur::task<ur::detail::record_reader> say(ur::context& ctx, std::string address,
                                        ur::detail::record_writer opening) {
  ur::socket socket = co_await ur::socket::connect(ctx, address);
  const ur::detail::record_socket talk(ur::detail::internal::state(socket));
  co_await talk.send(opening);
  co_return co_await talk.receive();
}

ur::task<> still_serves(ur::context& ctx, ur::listener& listening) {
  const std::string address = listening.addresses().front();
  auto ends = co_await ur::when_all(ur::connect(ctx, address), listening.accept());
  const auto both =
      co_await ur::when_all(std::get<0>(ends).send_value(5), std::get<1>(ends).recv_value<int>());
  CHECK(std::get<1>(both) == 5);
}

}  // namespace

ASYNC_TEST("a channel opens over IPv6, by a host name, and through a list with a dead address") {
  const test::meeting place = test::one_tcp_lane();
  for (const std::string host : {"[::1]", "localhost"}) {
    ur::listener listening = ur::listen(ctx, host + ":0", place.server);
    const std::string port = listening.addresses()[0].substr(listening.addresses()[0].rfind(':'));
    const std::string list = "127.0.0.9" + port + ", " + host + port;
    auto ends = co_await ur::when_all(ur::connect(ctx, list, place.client), listening.accept());
    CHECK(std::get<0>(ends).peer_id() == "server");
    CHECK(std::get<1>(ends).peer_id() == "client");
    CHECK(test::lanes_up(std::get<0>(ends)) == 1);
    CHECK(test::lanes_up(std::get<1>(ends)) == 1);
  }
}

ASYNC_TEST("a refused connection, and a port that is not ours, are named") {
  ur::acceptor stranger(ctx, "127.0.0.1:0");
  const std::string address = stranger.address();
  const auto talk_http = [&]() -> ur::task<> {
    ur::socket socket = co_await stranger.accept();
    co_await socket.send(std::string_view("HTTP/1.1 400 Bad Request\r\n"));
    co_await ctx.sleep(1h);
  };
  co_await ur::when_any(test::fails(ur::connect(ctx, address), ur::errc::protocol_error, address),
                        talk_http());
  ur::channel_options impatient;
  impatient.connect_timeout = 30ms;
  co_await test::fails(ur::connect(ctx, address, impatient), ur::errc::timed_out, address);
  stranger.close();
  co_await test::fails(ur::connect(ctx, address), ur::errc::connection_refused, address);
  co_await test::fails(ur::connect(ctx, "box"), ur::errc::invalid_argument, "no port");
}

ASYNC_TEST("a malformed option or variable is named, and an option beats its variable") {
  const auto listen_with = [&](const ur::channel_options& options) {
    return [&ctx, options] { return ur::listen(ctx, "127.0.0.1:0", options); };
  };
  for (const char* lanes : {"udp", "tcp,", "tcp:", "shm:x", "TCP"}) {
    const test::scoped_variable variable("USBRDMA_LANES", lanes);
    test::throws(listen_with({}), ur::errc::invalid_argument, "USBRDMA_LANES");
    CHECK_NOTHROW(listen_with(test::one_tcp_lane().server)());
  }
  for (const char* timeout : {"10s", "-1", "99", "99999999999999999999"}) {
    const test::scoped_variable variable("USBRDMA_PEER_TIMEOUT_MS", timeout);
    test::throws(listen_with({}), ur::errc::invalid_argument, "USBRDMA_PEER_TIMEOUT_MS");
  }
  ur::channel_options options;
  options.lanes = "rdma";
  co_await test::fails(ur::connect(ctx, "127.0.0.1:1", options), ur::errc::invalid_argument,
                       "channel_options::lanes");
}

ASYNC_TEST("if no lane may carry data, connecting fails and says why") {
  test::meeting place("127.0.0.1:0", "tcp:absent0");
  co_await test::fails(test::connect_pair(ctx, place), ur::errc::no_lane, "tcp:absent0");
  place.client.lanes = "tcp";
  co_await test::fails(test::connect_pair(ctx, place), ur::errc::no_lane, "rules it out");
}

ASYNC_TEST("a bad handshake is refused by name, and good peers carry on") {
  using ur::detail::record_writer;
  ur::listener listening = ur::listen(ctx, "127.0.0.1:0");
  const std::string address = listening.addresses().front();
  const std::array<char, 8> magic{'u', 's', 'b', 'r', 'd', 'm', 'a', '\n'};
  const record_writer newer = record_writer().put(magic).put(std::uint16_t{9});
  const record_writer cut = record_writer().put(magic).put(ur::detail::wire_version);
  const record_writer foreign = record_writer().put(std::uint64_t{1});
  co_await test::fails(say(ctx, address, newer), ur::errc::version_mismatch, "version 9");
  co_await test::fails(say(ctx, address, cut), ur::errc::protocol_error, "'features' is cut short");
  co_await test::fails(say(ctx, address, foreign), ur::errc::protocol_error, "magic");
  co_await still_serves(ctx, listening);
}

ASYNC_TEST("a lane cannot join a channel without its secret") {
  ur::listener listening = ur::listen(ctx, "127.0.0.1:0");
  const std::string address = listening.addresses().front();
  auto ends = co_await ur::when_all(ur::connect(ctx, address), listening.accept());
  ur::detail::session_token forged = ur::detail::internal::state(std::get<0>(ends))->token();
  forged.secret[1] ^= 1;
  ur::socket socket = co_await ur::socket::connect(ctx, address);
  ur::detail::handshake handshaker(ur::detail::internal::state(socket), nullptr);
  const std::string request =
      ur::detail::record_writer().put(ur::detail::purpose::lane).put(forged).data();
  co_await test::fails(handshaker.send_request(request), ur::errc::peer_lost, "no such channel");
}

ASYNC_TEST("callers that idle or stop half way keep nobody out, and their number is bounded") {
  ur::listener listening = ur::listen(ctx, "127.0.0.1:0");
  const std::string address = listening.addresses().front();
  const std::ptrdiff_t before = test::open_descriptors();
  std::vector<ur::socket> idlers;
  for (int i = 0; i < 200; ++i) {
    ur::socket idler = co_await ur::socket::connect(ctx, address);
    if (i % 2 == 0) co_await idler.send(std::string_view("\x20\x00", 2));
    idlers.push_back(std::move(idler));
  }
  co_await ur::with_timeout(still_serves(ctx, listening), 4s);
  CHECK(test::open_descriptors() - before <= 200 + 128 + 10);
}

ASYNC_TEST("closing a listener cancels its accept and frees its port, and its channels live on") {
  const test::meeting place = test::one_tcp_lane();
  ur::listener listening = ur::listen(ctx, place.address, place.server);
  const std::string address = listening.addresses().front();
  auto ends = co_await ur::when_all(ur::connect(ctx, address, place.client), listening.accept());
  const auto close = [&]() -> ur::task<> {
    co_await ctx.sleep(1ms);
    listening.close();
  };
  co_await ur::when_all(test::fails(listening.accept(), ur::errc::cancelled), close());
  co_await test::fails(listening.accept(), ur::errc::closed);

  ur::listener successor = ur::listen(ctx, address);
  test::break_lane(std::get<0>(ends), "tcp:lo");
  const auto both =
      co_await ur::when_all(std::get<0>(ends).send_value(3), std::get<1>(ends).recv_value<int>());
  CHECK(std::get<1>(both) == 3);
  co_await still_serves(ctx, successor);
}

ASYNC_TEST("a lane rejoins although something silent has taken the listener's port") {
  const test::meeting place = test::one_tcp_lane();
  ur::listener listening = ur::listen(ctx, place.address, place.server);
  const std::string address = listening.addresses().front();
  auto ends = co_await ur::when_all(ur::connect(ctx, address, place.client), listening.accept());
  listening.close();
  const ur::acceptor silent(ctx, address);
  test::break_lane(std::get<0>(ends), "tcp:lo");
  const auto both =
      co_await ur::when_all(std::get<0>(ends).send_value(3), std::get<1>(ends).recv_value<int>());
  CHECK(std::get<1>(both) == 3);
}

ASYNC_TEST("a connect may be cancelled at any step, and leaves nothing behind") {
  const test::meeting place = test::three_tcp_lanes();
  co_await test::connect_pair(ctx, place);
  co_await ctx.sleep(10ms);
  const std::ptrdiff_t before = test::open_descriptors();
  const auto passes = [&](int count) -> ur::task<> {
    for (int i = 0; i < count; ++i) co_await ctx.sleep(0ms);
  };
  bool connected = false;
  for (int count = 0; count < 10'000 && !connected; ++count) {
    const auto first = co_await ur::when_any(test::connect_pair(ctx, place), passes(count));
    connected = std::get<0>(first).has_value();
  }
  CHECK(connected);
  co_await test::eventually(ctx, [&] { return test::open_descriptors() <= before; });
}

ASYNC_TEST("hundreds of cycles of opening and closing leave descriptors and memory flat") {
  const test::meeting place = test::one_tcp_lane();
  const auto cycles = [&](int count) -> ur::task<> {
    for (int cycle = 0; cycle < count; ++cycle) {
      test::channel_pair ends = co_await test::connect_pair(ctx, place);
      co_await ur::when_all(ends.client.send_value(cycle), ends.server.recv_value<int>());
      if (cycle % 2 == 0) co_await ur::when_all(ends.client.close(), ends.server.close());
    }
  };
  co_await cycles(50);
  const std::ptrdiff_t descriptors = test::open_descriptors();
  const std::ptrdiff_t blocks = test::live_allocations();
  co_await cycles(250);
  co_await test::eventually(ctx, [&] { return test::open_descriptors() <= descriptors; });
  CHECK(test::live_allocations() <= blocks + 100);
}
