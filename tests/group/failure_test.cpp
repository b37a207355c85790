#include <ctime>
#include <thread>

#include <usbrdma/group/detail/bootstrap/wireup.hpp>

#include "group/ranks.hpp"

namespace {

/// Checks that a barrier fails alike on all `groups`, and yields the message.
ur::task<std::string> common_barrier_failure(std::vector<ur::group>& groups, ur::errc code) {
  auto call = [](ur::group& world) { return ur::attempt(world.barrier()); };
  const std::vector<ur::result<>> outcomes = co_await test::on_each(groups, call);
  for (const ur::result<>& outcome : outcomes) {
    REQUIRE_FALSE(outcome.has_value());
    CHECK((outcome.code() == code));
    CHECK(std::string(outcome.error().what()) == outcomes[0].error().what());
  }
  co_return outcomes[0].error().what();
}

test::rank_processes start_reducing_ranks(const std::vector<ur::join_options>& options) {
  const auto life = [](ur::context&, ur::group& world,
                       const test::rank_process& self) -> ur::task<> {
    co_await test::reduce_until_told(world, self, 100'003);
    co_await world.close();
    self.report("done");
  };
  test::rank_processes ranks = test::start_ranks(options, life);
  for (const auto& rank : ranks) REQUIRE(rank->next_report() == "running");
  return ranks;
}

/// An authenticator that checks nothing and exits at its Nth signature, to die in that handshake.
class fatal_authenticator final : public ur::authenticator {
 public:
  explicit fatal_authenticator(int lives) : lives_(lives) {}

  proof sign(std::span<const std::byte> /*transcript*/) const override {
    if (--lives_ == 0) ::_exit(9);
    return {};
  }

  bool verify(std::span<const std::byte> /*transcript*/, const proof& /*given*/) const override {
    return true;
  }

 private:
  mutable std::atomic<int> lives_;
};

/// Takes part in the bootstrap for `rounds` rounds of the real wireup, and then dies.
ur::task<> die_after_rounds(ur::context& ctx, ur::join_options options, int rounds) {
  const ur::detail::join_settings self(options);
  ur::detail::wireup steps(ctx, self, ur::detail::own_location());
  ur::detail::bootstrap all(ctx, self, "victim", steps.own().join_id, ur::detail::wireup::rounds);
  auto reaper = [&]() -> ur::task<> {
    while (all.round() < rounds) co_await ctx.sleep(0s);
    ::_exit(9);
  };
  co_await ur::when_all(all.run(steps.run(all)), reaper());
}

}  // namespace

ASYNC_TEST("a lost rank gives every survivor the same error, for good") {
  const std::vector<ur::join_options> options = test::rank_options(4);
  std::vector<ur::group> groups = co_await test::join_all(ctx, options);
  groups.erase(groups.begin() + 2);
  const std::string what = co_await common_barrier_failure(groups, ur::errc::peer_lost);
  CHECK(what.starts_with("rank 2 ("));
  const std::string again = co_await common_barrier_failure(groups, ur::errc::peer_lost);
  CHECK(again == what);

  co_await groups[0].peer(1).send_value(5);
  const int value = co_await groups[1].peer(0).recv_value<int>();
  CHECK(value == 5);
}

ASYNC_TEST("a rank that has left is named") {
  const std::vector<ur::join_options> options = test::rank_options(3);
  std::vector<ur::group> groups = co_await test::join_all(ctx, options);
  co_await groups.back().close();
  groups.pop_back();
  const std::string what = co_await common_barrier_failure(groups, ur::errc::closed);
  CHECK(what.starts_with("rank 2 ("));
}

ASYNC_TEST("a rank that closes or drops a split group is named at once, and no sooner") {
  auto body = [](ur::group& world) -> ur::task<> {
    for (const bool closes : std::array{true, false}) {
      std::optional<ur::group> copy = co_await world.split(0);
      co_await test::check_collectives(*copy, 50'000);
      if (world.rank() == 1 && closes) co_await copy->close();
      if (world.rank() == 1) copy.reset();
      co_await world.barrier();
      if (copy) co_await test::fails(copy->barrier(), ur::errc::closed, "rank 1 (");
    }
  };
  co_await test::on_ranks(ctx, 3, body);
}

ASYNC_TEST("split groups that come and go use up no credit") {
  auto body = [](ur::group& world) -> ur::task<> {
    for (std::size_t round = 0; round < ur::detail::limits::eager_blocks / 4; ++round) {
      const ur::group copy = co_await world.split(0);
    }
    co_await world.barrier();
    const std::vector<int> unread(1'000);
    const auto sent =
        co_await ur::attempt(ur::with_timeout(world.peer(1 - world.rank()).send(unread), 10s));
    CHECK(sent.has_value());
  };
  co_await test::on_ranks(ctx, 2, body);
}

ASYNC_TEST("split groups that fail use up no credit") {
  auto body = [](ur::group& world) -> ur::task<> {
    std::vector<int> data(8'000);
    for (int round = 0; round < 30; ++round) {
      ur::group copy = co_await world.split(0);
      if (round % 2 == 0) co_await world.barrier();
      if (world.rank() == 0) {
        const auto alone =
            co_await ur::attempt(ur::with_timeout(copy.all_reduce(data, ur::reduce::sum), 1ms));
        CHECK_FALSE(alone.has_value());
      }
      // Rank 1 hears of the failure in some rounds while it has the group, and in some afterwards.
      if (round % 2 == 0) co_await world.barrier();
    }
    co_await world.barrier();
    if (world.rank() == 0) co_await test::check_credit(world.peer(1));
  };
  co_await test::on_ranks(ctx, 2, body);
}

ASYNC_TEST("a rank that lives but never calls is named at the deadline") {
  std::vector<ur::join_options> options = test::rank_options(3);
  for (ur::join_options& each : options) each.collective_timeout = 1s;
  std::vector<ur::group> groups = co_await test::join_all(ctx, options);
  ur::group idler = std::move(groups[1]);
  groups.erase(groups.begin() + 1);
  const std::string what = co_await common_barrier_failure(groups, ur::errc::timed_out);
  CHECK(what == "rank 1 (" + idler.topology().name(1) + ") did not call barrier within 1 s");
  co_await ctx.sleep(100ms);
  co_await test::fails(idler.barrier(), ur::errc::timed_out, what);
}

ASYNC_TEST("a cancelled collective fails the group, but not its parent") {
  auto body = [](ur::group& world) -> ur::task<> {
    ur::group copy = co_await world.split(0);
    if (world.rank() == 1) {
      co_await test::fails(ur::with_timeout(copy.barrier(), 20ms), ur::errc::timed_out, "barrier");
    }
    if (world.rank() == 0) co_await test::fails(copy.barrier(), ur::errc::peer_lost, "rank 1 (");
    co_await world.barrier();
    co_await test::fails(copy.barrier(), ur::errc::peer_lost, "cancelled its barrier");
  };
  co_await test::on_ranks(ctx, 3, body);
}

TEST_CASE("a split that one rank gave up fails on a rank that comes late") {
  const auto life = [](ur::context& ctx, ur::group& world,
                       const test::rank_process& self) -> ur::task<> {
    co_await world.barrier();
    if (world.rank() == 0) {
      const auto early = co_await ur::attempt(ur::with_timeout(world.split(0), 20ms));
      self.report(early ? "split" : "gave up");
      co_await ctx.sleep(100s);
    }
    self.order();
    ur::group copy = co_await world.split(0);
    co_await ur::with_timeout(copy.barrier(), 10s);
  };
  test::rank_processes ranks = test::start_ranks(test::rank_options(2, "tcp"), life);
  REQUIRE(ranks[0]->next_report() == "gave up");
  ranks[1]->give("go on");
  const std::string what = ranks[1]->next_report();
  INFO(what);
  CHECK(what.starts_with("failed: rank 0 ("));
  CHECK(what.ends_with("cancelled its split"));
}

ASYNC_TEST("a new group fails if a member turns out not to have completed the split") {
  const std::vector<ur::join_options> options = test::rank_options(2);
  std::vector<ur::group> groups = co_await test::join_all(ctx, options);
  // Rank 1 has both signatures at once, and rank 0 is stopped before the second reaches it.
  std::optional<ur::group> copy;
  auto late = [&]() -> ur::task<> {
    co_await ctx.sleep(100ms);
    copy = co_await groups[1].split(0);
  };
  const auto ended = co_await ur::when_any(groups[0].split(0), late());
  if (std::get<0>(ended)) {
    CHECK(std::get<0>(ended)->size() == 2);  // The signature was faster after all.
    co_return;
  }
  co_await test::fails(ur::with_timeout(copy->barrier(), 10s), ur::errc::peer_lost,
                       "cancelled its split");
}

ASYNC_TEST("a group that fails after a split leaves the new group working") {
  auto body = [](ur::group& world) -> ur::task<> {
    ur::group copy = co_await world.split(0);
    co_await copy.barrier();
    if (world.rank() == 0) {
      co_await test::fails(ur::with_timeout(world.barrier(), 20ms), ur::errc::timed_out);
    }
    co_await copy.barrier();
    co_await test::check_all_reduce(copy, 10);
  };
  co_await test::on_ranks(ctx, 2, body);
}

ASYNC_TEST("a group may be destroyed under its pending collectives") {
  const std::vector<ur::join_options> options = test::rank_options(2);
  std::vector<ur::group> groups = co_await test::join_all(ctx, options);
  auto destroy = [&]() -> ur::task<> {
    co_await ctx.sleep(5ms);
    groups.pop_back();
  };
  co_await ur::when_all(test::fails(groups[1].barrier(), ur::errc::cancelled),
                        test::fails(groups[1].barrier(), ur::errc::cancelled), destroy());
}

ASYNC_TEST("messages and keys of an old group mean nothing in the new one") {
  const std::vector<ur::join_options> options = test::rank_options(2);
  ur::region<int> memory = ctx.allocate<int>(4);
  std::vector<ur::group> old = co_await test::join_all(ctx, options);
  ur::grant<int> old_grant = old[0].peer(1).expose(memory, ur::access::read_write);
  const ur::remote<int> old_key = old_grant.remote();
  co_await old[1].peer(0).send_value(1);

  std::vector<ur::group> groups = co_await test::join_all(ctx, options);
  const ur::grant<int> grant = groups[0].peer(1).expose(memory, ur::access::read_write);
  co_await old[1].peer(0).send_value(2);
  co_await groups[1].peer(0).send_value(3);
  const int first = co_await groups[0].peer(1).recv_value<int>();
  CHECK(first == 3);
  const std::vector<int> ones(4, 1);
  co_await test::fails(groups[1].peer(0).write(ones, old_key), ur::errc::access_denied);
  CHECK(memory[0] == 0);
}

TEST_CASE("a rank that is stopped for less than the peer timeout changes no result") {
  const test::rank_processes ranks = start_reducing_ranks(test::rank_options(3));
  for (const std::size_t victim : {1U, 0U}) {
    ranks[victim]->signal(SIGSTOP);
    std::this_thread::sleep_for(500ms);
    ranks[victim]->signal(SIGCONT);
    std::this_thread::sleep_for(50ms);
  }
  ranks[0]->signal(SIGUSR1);
  for (const auto& rank : ranks) CHECK(rank->next_report() == "done");
}

TEST_CASE("a rank that stays stopped is named by every survivor, and waiting costs them nothing") {
  std::vector<ur::join_options> options = test::rank_options(3);
  for (ur::join_options& each : options) each.channel.peer_timeout = 3s;
  const test::rank_processes ranks = start_reducing_ranks(options);
  ranks[1]->signal(SIGSTOP);
  std::this_thread::sleep_for(300ms);
  const auto before = std::array{ranks[0]->cpu_time(), ranks[2]->cpu_time()};
  std::this_thread::sleep_for(1s);
  // Under a sanitizer, redialling alone takes over 50 ms of the second.
  CHECK(ranks[0]->cpu_time() - before[0] < 200ms);
  CHECK(ranks[2]->cpu_time() - before[1] < 200ms);

  const std::string what = ranks[0]->next_report();
  CHECK(what.starts_with("failed: rank 1 ("));
  CHECK(ranks[2]->next_report() == what);
}

TEST_CASE("a survivor that computes until the others have gone still names the lost rank") {
  const auto life = [](ur::context&, ur::group& world,
                       const test::rank_process& self) -> ur::task<> {
    co_await world.barrier();
    self.report("formed");
    if (world.rank() >= 2) self.order();
    co_await test::check_all_reduce(world, 100'003);
  };
  test::rank_processes ranks = test::start_ranks(test::rank_options(4, "tcp"), life);
  for (const auto& rank : ranks) REQUIRE(rank->next_report() == "formed");
  ranks.pop_back();
  const std::string what = ranks[0]->next_report();
  CHECK(what.starts_with("failed: rank 3 ("));
  CHECK(ranks[1]->next_report() == what);
  ranks[2]->give("go on");
  CHECK(ranks[2]->next_report() == what);
}

TEST_CASE("a rank that dies at any stage of start-up is named by the others") {
  const auto check_death = [](const std::vector<ur::join_options>& options, int victim,
                              const test::rank_process::body& dying) {
    test::rank_processes survivors;
    for (const ur::join_options& each : options) {
      if (each.rank == victim) continue;
      survivors.push_back(std::make_unique<test::rank_process>(
          [&each](ur::context& ctx, const test::rank_process&) -> ur::task<> {
            ur::group world = co_await ur::join(ctx, each);
            co_await world.barrier();
          }));
    }
    test::rank_process doomed(dying);
    REQUIRE(doomed.wait() == 9);
    for (const auto& survivor : survivors) {
      const std::string what = survivor->next_report();
      INFO(what);
      CHECK(test::contains(what, ur::detail::concat("rank ", victim, " ")));
      CHECK((test::contains(what, "was lost") || test::contains(what, "did not")));
    }
  };

  SUBCASE("in its first handshake") {
    std::vector<ur::join_options> options = test::rank_options(3);
    for (ur::join_options& each : options) {
      each.channel.authenticator = std::make_shared<fatal_authenticator>(each.rank == 1 ? 1 : -1);
    }
    options[0].timeout = 2s;
    check_death(options, 1, [&](ur::context& ctx, const test::rank_process&) -> ur::task<> {
      co_await ur::join(ctx, options[1]);
    });
  }
  SUBCASE("while ranks connect, and while they measure") {
    for (const int victim : {0, 1, 2}) {
      for (const int rounds : {1, 2}) {
        std::vector<ur::join_options> options = test::rank_options(3);
        // Rank 0 dies before it has told anyone, so the others wait for it to be restarted.
        if (victim == 0 && rounds == 1) options[1].timeout = options[2].timeout = 3s;
        check_death(options, victim, [&](ur::context& ctx, const test::rank_process&) {
          return die_after_rounds(ctx, options[static_cast<std::size_t>(victim)], rounds);
        });
      }
    }
  }
}

TEST_CASE("the group forms again each time that a rank is killed and restarted") {
  constexpr int restarts = 100;
  std::vector<ur::join_options> options = test::rank_options(3);
  for (ur::join_options& each : options) each.probe_time = 0ms;
  const auto start = [&options](std::size_t rank) {
    return std::make_unique<test::rank_process>(
        [&options, rank](ur::context& ctx, const test::rank_process& self) -> ur::task<> {
          for (int life = 0; life <= restarts; ++life) {
            ur::group world = co_await ur::join(ctx, options[rank]);
            co_await test::check_all_reduce(world, 5);
            self.report("formed");
            try {
              for (;;) co_await test::check_all_reduce(world, 20'011);
            } catch (const ur::error& failure) {
              self.report(failure.what());
            }
          }
        });
  };
  test::rank_processes ranks;
  for (std::size_t rank = 0; rank < 3; ++rank) ranks.push_back(start(rank));

  std::mt19937_64 random(test::seed());
  for (int round = 0; round < restarts; ++round) {
    for (const auto& rank : ranks) REQUIRE(rank->next_report() == "formed");
    const std::size_t victim = random() % 3;
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 2'000));
    ranks[victim].reset();
    ranks[victim] = start(victim);
    const std::string what = ranks[(victim + 1) % 3]->next_report();
    INFO(what);
    REQUIRE(what.starts_with(ur::detail::concat("rank ", victim, " (")));
    REQUIRE(ranks[(victim + 2) % 3]->next_report() == what);
  }
  for (const auto& rank : ranks) CHECK(rank->next_report() == "formed");
}
