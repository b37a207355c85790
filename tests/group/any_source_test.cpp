#include "group/ranks.hpp"

ASYNC_TEST("receives from any rank take each message once and in order, cancelled or not") {
  constexpr std::uint32_t each = 40;
  const auto size_of = [](std::uint32_t number) { return number % 4 == 1 ? 30'000U : 1 + number; };
  std::array<std::uint32_t, 4> next{};
  std::mt19937_64 random(test::seed());
  const auto body = [&](ur::group& world) -> ur::task<> {
    for (std::uint32_t number = 0; world.rank() != 0 && number < each; ++number) {
      const std::vector<std::uint32_t> data =
          test::pattern_of(world.rank(), size_of(number), number);
      co_await world.peer(0).send(data, ur::tag{number});
    }
    std::vector<std::uint32_t> in(30'000);
    while (world.rank() == 0 && next[1] + next[2] + next[3] < 3 * each) {
      const std::chrono::microseconds patience(random() % 3 == 0 ? random() % 200 : 60'000'000);
      const auto got =
          co_await ur::attempt(ur::with_timeout(world.recv_any(in, ur::any_tag), patience));
      if (got.code() == ur::errc::timed_out) continue;
      const ur::message_info found = got.value();
      const std::uint32_t number = next.at(static_cast<std::size_t>(found.source))++;
      REQUIRE((found.label.value == number && found.size == size_of(number)));
      const std::vector<std::uint32_t> sent = test::pattern_of(found.source, found.size, number);
      CHECK(std::equal(sent.begin(), sent.end(), in.begin()));
    }
    co_await world.barrier();
  };
  co_await test::on_ranks(ctx, 4, body, "tcp");
}

ASYNC_TEST(
    "a receive from any rank keeps its place, serves ranks in turn, and outlasts a withdrawal") {
  const std::vector<ur::join_options> options = test::rank_options(3, "tcp");
  std::vector<ur::group> worlds = co_await test::join_all(ctx, options);
  std::array<int, 1> early{};
  const auto all =
      co_await ur::when_all(worlds[0].recv_any(early), worlds[0].peer(2).recv_value<int>(),
                            worlds[2].peer(0).send_value(1), worlds[2].peer(0).send_value(2));
  CHECK((std::get<0>(all).source == 2 && early[0] == 1 && std::get<1>(all) == 2));

  for (std::size_t i = 0; i < 4; ++i) {
    co_await worlds[1 + (i / 2)].peer(0).send_value(0);
    co_await worlds[1 + (i / 2)].peer(0).flush();
  }
  for (int i = 0; i < 4; ++i) {
    const ur::message_info probed = co_await worlds[0].probe_any<int>();
    const ur::message_info taken = co_await worlds[0].recv_any(early);
    CHECK((probed.source == 1 + (i % 2) && probed.size == 1 && taken.source == probed.source));
  }

  const std::vector<int> large(100'000);
  std::vector<int> room(large.size());
  const std::array in{std::span(room).subspan(100), std::span(room).first(100)};
  const auto withdraw = [&]() -> ur::task<> {
    // The loop makes no pass between the offer and its withdrawal.
    ur::channel& first = worlds[1].peer(0);
    const auto end_at_once = []() -> ur::task<> { co_return; };
    co_await ur::when_any(first.send(large), end_at_once());
    co_await first.send_value(0, ur::tag{1});
    co_await first.flush();
    co_await worlds[2].peer(0).send_value(9);
  };
  const auto ended = co_await ur::when_all(worlds[0].recv_any(in), withdraw());
  CHECK((std::get<0>(ended).source == 2 && in[0][0] == 9));
}

ASYNC_TEST("a receive from any rank reports a lost rank once, and fails when none is left") {
  const std::vector<ur::join_options> options = test::rank_options(3);
  std::vector<ur::group> worlds = co_await test::join_all(ctx, options);
  std::array<int, 1> in{};
  worlds.pop_back();
  co_await test::fails(worlds[0].recv_any(in), ur::errc::peer_lost, "rank 2");
  const auto both = co_await ur::when_all(worlds[0].recv_any(in), worlds[1].peer(0).send_value(5));
  CHECK((std::get<0>(both).source == 1 && in[0] == 5));
  co_await worlds[1].peer(0).send_value(1.0);
  co_await test::fails(worlds[0].recv_any(in), ur::errc::type_mismatch, "rank 1");
  co_await ur::when_all(test::fails(worlds[0].probe_any(), ur::errc::peer_lost), worlds[1].close());

  const std::vector<ur::join_options> alone = test::rank_options(1);
  worlds = co_await test::join_all(ctx, alone);
  co_await test::fails(worlds[0].recv_any(in), ur::errc::no_lane, "no other rank");
}

ASYNC_TEST("another rank's waiting messages do not hide a lost rank") {
  const std::vector<ur::join_options> options = test::rank_options(3);
  std::vector<ur::group> worlds = co_await test::join_all(ctx, options);
  for (int i = 0; i < 10; ++i) co_await worlds[1].peer(0).send_value(i);
  co_await worlds[1].peer(0).flush();
  worlds.pop_back();
  co_await test::fails(worlds[0].peer(2).wait_closed(), ur::errc::peer_lost);
  std::array<int, 1> in{};
  co_await worlds[0].recv_any(in);
  co_await test::fails(worlds[0].recv_any(in), ur::errc::peer_lost, "rank 2");
  co_await worlds[0].recv_any(in);
  CHECK(in[0] == 1);
}

ASYNC_TEST("ranks that send large messages at once do not mix them in a receive that waited") {
  constexpr std::uint32_t size = 200'000;
  const auto body = [&](ur::group& world) -> ur::task<> {
    for (std::uint32_t round = 0; round < 10; ++round) {
      std::vector<std::uint32_t> data = test::pattern_of(world.rank(), size, round);
      if (world.rank() != 0) {
        co_await world.barrier();
        co_await world.peer(0).send(data);
        continue;
      }
      const auto both = co_await ur::when_all(world.recv_any(data), world.barrier());
      CHECK(data == test::pattern_of(std::get<0>(both).source, size, round));
      for (int rest = 0; rest < 2; ++rest) co_await world.recv_any(data);
    }
  };
  co_await test::on_ranks(ctx, 4, body, "tcp");
}
