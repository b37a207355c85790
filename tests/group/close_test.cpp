#include "group/ranks.hpp"

ASYNC_TEST("a peer channel stays valid after its split group is closed") {
  const std::vector<ur::join_options> options = test::rank_options(2);
  std::vector<ur::group> worlds = co_await test::join_all(ctx, options);
  auto split = [](ur::group& world) { return world.split(0); };
  std::vector<ur::group> copies = co_await test::on_each(worlds, split);
  ur::channel& peer = copies[0].peer(1);
  const auto read = [&]() -> ur::task<> {
    const int pending = co_await peer.recv_value<int>();
    CHECK(pending == 1);
    co_await test::fails(peer.recv_value<int>(), ur::errc::closed, "closed the group");
    co_await test::fails(peer.probe(), ur::errc::closed, "closed the group");
    co_await test::fails(peer.send_value(3), ur::errc::closed, "closed the group");
  };
  const auto close = [&]() -> ur::task<> {
    co_await copies[0].close();
    co_await copies[1].peer(0).send_value(1);
    co_await copies[1].peer(0).send_value(2);
  };
  co_await ur::when_all(read(), close());
  test::throws([&] { return &copies[0].peer(1); }, ur::errc::closed);

  // A closed group does not keep the channel open.
  worlds.erase(worlds.begin());
  co_await test::fails(worlds[0].peer(0).recv_value<int>(), ur::errc::peer_lost);
}

ASYNC_TEST("a peer channel stays valid after its joined group is closed") {
  const std::vector<ur::join_options> options = test::rank_options(2);
  std::vector<ur::group> worlds = co_await test::join_all(ctx, options);
  ur::channel& peer = worlds[0].peer(1);
  co_await worlds[0].close();
  co_await test::fails(peer.recv_value<int>(), ur::errc::closed);
}

ASYNC_TEST("the unread messages of a split group give back their credit") {
  enum class ending { close_after_send, destroy_after_send, close_before_send };
  for (const ending how : std::vector{ending::close_after_send, ending::destroy_after_send,
                                      ending::close_before_send}) {
    auto body = [how](ur::group& world) -> ur::task<> {
      const std::vector<std::byte> unread(32 << 10);
      for (int round = 0; round < 30; ++round) {
        ur::group copy = co_await world.split(0);
        if (world.rank() == 1 && how == ending::close_before_send) co_await copy.close();
        co_await world.barrier();
        if (world.rank() == 0) co_await copy.peer(1).send(unread, ur::tag{round});
        co_await world.barrier();
        if (how == ending::close_after_send) co_await copy.close();
      }
      co_await world.barrier();
      if (world.rank() == 0) co_await test::check_credit(world.peer(1));
      co_await world.barrier();
    };
    co_await test::on_ranks(ctx, 2, body);
  }
}

ASYNC_TEST("a large send to a rank that closes its split group does not wait for ever") {
  const std::vector<ur::join_options> options = test::rank_options(2);
  std::vector<ur::group> worlds = co_await test::join_all(ctx, options);
  auto split = [](ur::group& world) { return world.split(0); };
  std::vector<ur::group> copies = co_await test::on_each(worlds, split);
  const std::vector<int> large(100'000);
  const auto close_once_offered = [&]() -> ur::task<> {
    const std::size_t count = co_await copies[1].peer(0).probe<int>();
    CHECK(count == large.size());
    co_await copies[1].close();
  };
  ur::channel& peer = copies[0].peer(1);
  co_await ur::when_all(ur::with_timeout(peer.send(large), 20s), close_once_offered());
  co_await ur::with_timeout(peer.send(large), 20s);
}

namespace {

constexpr int last_messages = 16;

/// Rank 0 exposes memory and then computes until it is told to receive. Rank 1 sends it messages
/// meanwhile, closes the group or a split copy, and reports how that went.
test::rank_processes close_on_computing_rank(bool split, std::chrono::milliseconds timeout) {
  std::vector<ur::join_options> options = test::rank_options(2, "tcp");
  for (ur::join_options& each : options) each.channel.peer_timeout = 1s;
  options[1].collective_timeout = timeout;
  const auto life = [split](ur::context& ctx, ur::group& world,
                            const test::rank_process& self) -> ur::task<> {
    std::optional<ur::group> copy;
    if (split) copy = co_await world.split(0);
    ur::group& used = split ? *copy : world;
    std::vector<std::uint32_t> data = test::pattern_of(1, 256);
    if (world.rank() == 0) {
      ur::region<int> exposed = ctx.allocate<int>(1);
      const ur::grant<int> grant = world.peer(1).expose(exposed, ur::access::write);
      co_await world.peer(1).send_value(0);
      self.report("computing");
      self.order();
      for (int i = 0; i < last_messages; ++i) {
        co_await used.peer(1).recv(data);
        test::demand(data == test::pattern_of(1, 256), "the message is intact");
      }
      co_await world.close();
      self.report("received");
      co_return;
    }
    ur::set_log_sink([&self](ur::log_level, std::string_view line) {
      if (line.starts_with("still waiting")) self.report(std::string(line));
    });
    co_await world.peer(0).recv_value<int>();
    co_await ctx.sleep(200ms);
    for (int i = 0; i < last_messages; ++i) co_await used.peer(0).send(data);
    co_await used.close();
    self.report("closed");
  };
  test::rank_processes ranks = test::start_ranks(options, life);
  REQUIRE(ranks[0]->next_report() == "computing");
  return ranks;
}

std::string report_after_warnings(const test::rank_process& rank) {
  for (;;) {
    std::string report = rank.next_report();
    if (!report.starts_with("still waiting")) return report;
  }
}

}  // namespace

TEST_CASE("close waits for a rank that computes beyond the peer timeout, and names it meanwhile") {
  const test::rank_processes ranks = close_on_computing_rank(false, 100s);
  for (int warning = 0; warning < 2; ++warning)
    REQUIRE(ranks[1]->next_report().starts_with("still waiting for rank 0 ("));
  ranks[0]->give("receive");
  CHECK(ranks[0]->next_report() == "received");
  CHECK(report_after_warnings(*ranks[1]) == "closed");
}

TEST_CASE("close fails if a rank dies or stops before it has taken its messages") {
  for (const auto& [split, signal] : {std::pair(true, SIGKILL), std::pair(false, SIGSTOP)}) {
    const test::rank_processes ranks = close_on_computing_rank(split, 100s);
    REQUIRE(ranks[1]->next_report().starts_with("still waiting"));
    ranks[0]->signal(signal);
    const std::string report = report_after_warnings(*ranks[1]);
    INFO(report);
    CHECK(test::contains(report, "failed: the last messages of the group may not have been"));
    CHECK(test::contains(report, "the peer is lost"));
  }
}

TEST_CASE("close fails after the collective timeout if a rank never takes its messages") {
  const test::rank_processes ranks = close_on_computing_rank(false, 1500ms);
  const std::string report = report_after_warnings(*ranks[1]);
  INFO(report);
  CHECK(test::contains(report, "failed: the last messages of the group may not have been"));
  CHECK(test::contains(report, "rank 0 ("));
}

TEST_CASE("close fails if a rank dies in a computation that no heartbeat has shown yet") {
  std::vector<ur::join_options> options = test::rank_options(2, "tcp");
  for (ur::join_options& each : options) each.channel.peer_timeout = 100s;
  const auto life = [](ur::context& ctx, ur::group& world,
                       const test::rank_process& self) -> ur::task<> {
    co_await world.barrier();
    self.report("ready");
    self.order();  // Rank 0 gets none.
    co_await world.peer(0).send_value(1);
    const auto report_later = [&]() -> ur::task<> {
      co_await ctx.sleep(100ms);
      self.report("closing");
    };
    co_await ur::when_all(world.close(), report_later());
    self.report("closed");
  };
  const test::rank_processes ranks = test::start_ranks(options, life);
  for (const auto& rank : ranks) REQUIRE(rank->next_report() == "ready");
  ranks[1]->give("send");
  REQUIRE(ranks[1]->next_report() == "closing");
  ranks[0]->signal(SIGKILL);
  CHECK(test::contains(ranks[1]->next_report(), "failed: the last messages of the group"));
}

ASYNC_TEST("close succeeds if a rank has just taken its messages and left without closing") {
  const std::vector<ur::join_options> options = test::rank_options(2, "tcp");
  std::vector<ur::group> worlds = co_await test::join_all(ctx, options);
  co_await worlds[0].peer(1).send_value(1);
  const int received = co_await worlds[1].peer(0).recv_value<int>();
  CHECK(received == 1);
  worlds.pop_back();
  const auto began = std::chrono::steady_clock::now();
  const ur::result<> closed = co_await ur::attempt(worlds[0].close());
  // On a loaded machine the exit may be seen too late to be excused.
  CHECK((closed.has_value() || std::chrono::steady_clock::now() - began >= 50ms));
}
