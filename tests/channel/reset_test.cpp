#include <thread>

#include "channel/faults.hpp"
#include "support/process.hpp"

ASYNC_TEST("a channel survives a reset of all its connections, again and again") {
  for (const test::meeting& place : std::vector{test::one_tcp_lane(), test::three_tcp_lanes()}) {
    test::channel_pair ends =
        co_await test::connect_pair(ctx, test::with_peer_timeout(place, 100s));
    for (int round = 0; round < 3; ++round) {
      co_await test::check_round_trip(ends);
      REQUIRE(test::reset_all_connections() > 0);
      co_await ctx.sleep(200ms);
      CHECK_FALSE((ends.client.peer_has_left() || ends.server.peer_has_left()));
    }
    co_await test::check_round_trip(ends);
  }
}

ASYNC_TEST("a reset that the heartbeat thread meets first is not taken for an exit") {
  const test::meeting place = test::with_peer_timeout(test::one_tcp_lane(), 8s);
  test::channel_pair ends = co_await test::connect_pair(ctx, place);
  co_await test::check_round_trip(ends);
  REQUIRE(test::reset_all_connections() > 0);
  std::this_thread::sleep_for(2s);  // Four heartbeats.
  co_await test::check_round_trip(ends);
}

ASYNC_TEST("after a reset of all connections, a dropped channel is noticed before the timeout") {
  const test::meeting place = test::with_peer_timeout(test::one_tcp_lane(), 100s);
  ur::listener listening = ur::listen(ctx, place.address, place.server);
  const std::vector<std::string> addresses = listening.addresses();

  // The listener answers that it has no such channel.
  auto first = co_await ur::when_all(ur::connect(ctx, addresses, place.client), listening.accept());
  REQUIRE(test::reset_all_connections() > 0);
  std::get<1>(first).reset();
  co_await test::fails(ur::with_timeout(std::get<0>(first).recv_value<int>(), 20s),
                       ur::errc::peer_lost);

  // The heartbeat connection has been opened again, and its orderly end shows the exit.
  auto second =
      co_await ur::when_all(ur::connect(ctx, addresses, place.client), listening.accept());
  test::channel_pair ends{std::move(std::get<0>(second)), std::move(std::get<1>(second))};
  co_await test::check_round_trip(ends);
  REQUIRE(test::reset_all_connections() > 0);
  co_await test::check_round_trip(ends);
  const auto has_heartbeats = [](ur::channel& end) {
    return ur::detail::internal::state(end)->heartbeats().has_active();
  };
  co_await test::eventually(
      ctx, [&] { return has_heartbeats(ends.client) && has_heartbeats(ends.server); });
  ends.client.reset();
  co_await test::fails(ur::with_timeout(ends.server.recv_value<int>(), 20s), ur::errc::peer_lost);
}

ASYNC_TEST("a peer that leaves while this side computes is known to have left") {
  const test::meeting place = test::with_peer_timeout(test::one_tcp_lane(), 8s);
  test::channel_pair ends = co_await test::connect_pair(ctx, place);
  co_await test::check_round_trip(ends);
  ends.client.reset();
  std::this_thread::sleep_for(2s);  // Four heartbeats.
  co_await test::fails(ends.server.recv_value<int>(), ur::errc::peer_lost, "its process ended");
  CHECK(ends.server.peer_has_left());
}

ASYNC_TEST("a flushed message is received although a large one before it was never sent") {
  test::channel_pair ends = co_await test::connect_pair(ctx, test::one_tcp_lane());
  std::vector<int> large(100'000);
  const auto flush_and_reset = [&]() -> ur::task<> {
    co_await ends.client.send_value(7);
    co_await ends.client.flush();
    ends.client.reset();
  };
  co_await ur::when_all(test::fails(ends.client.send(large), ur::errc::cancelled),
                        flush_and_reset());
  co_await test::fails(ends.server.recv_value<int>(ur::tag{1}), ur::errc::peer_lost);
  const int value = co_await ends.server.recv_value<int>();
  CHECK(value == 7);
  co_await test::fails(ends.server.recv(large), ur::errc::peer_lost);
}
