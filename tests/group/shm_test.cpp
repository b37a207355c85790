// Collectives of ranks that have a workspace in shared memory, which their first all-reduce opens.

#include <random>
#include <thread>

#include <usbrdma/group/detail/collectives/signature_exchange.hpp>

#include "group/ranks.hpp"

namespace shm_group_test {
namespace {

constexpr std::size_t inline_count = ur::detail::signature_exchange::shm_all_reduce_limit / 4;

ur::task<std::vector<ur::group>> join_and_reduce(ur::context& ctx,
                                                 const std::vector<ur::join_options>& options) {
  std::vector<ur::group> groups = co_await test::join_all(ctx, options);
  auto reduce = [](ur::group& world) { return test::check_all_reduce(world, 1); };
  co_await test::on_each(groups, reduce);
  co_return groups;
}

/// To the other rank of two.
std::uint64_t bytes_sent(const ur::group& world) {
  std::uint64_t total = 0;
  for (const ur::lane_info& lane : world.peer(1 - world.rank()).lanes()) total += lane.bytes_sent;
  return total;
}

/// Unlike `check_all_reduce`, it tells this round's data from that of any other.
ur::task<> check_round(ur::group& world, std::size_t count, std::size_t round) {
  std::vector<std::uint32_t> data = test::pattern_of(world.rank(), count, round);
  co_await world.all_reduce(data, ur::reduce::sum);
  test::demand(data == test::pattern_sum(world.size(), count, round), "the sum is right");
}

/// Ranks that take turns at being late, with sizes on both sides of the inline limit.
ur::task<> reduce_out_of_step(ur::group& world, std::uint64_t seed) {
  constexpr std::array counts{std::size_t{1}, inline_count, inline_count + 1, 3 * inline_count};
  std::mt19937_64 common(seed);
  std::mt19937_64 own(seed + 1 + static_cast<std::uint64_t>(world.rank()));
  for (std::size_t round = 0; round < 300; ++round) {
    if (own() % 4 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own() % 200));
    co_await check_round(world, counts.at(common() % counts.size()), round);
  }
}

}  // namespace

ASYNC_TEST("the data of collectives in shared memory crosses no channel") {
  auto body = [](ur::group& world) -> ur::task<> {
    co_await test::check_all_reduce(world, 1);
    const std::uint64_t before = bytes_sent(world);
    co_await test::check_collectives(world, inline_count);
    co_await test::check_all_reduce(world, inline_count + 1);
    CHECK(bytes_sent(world) - before < inline_count);
  };
  co_await test::on_ranks(ctx, 2, body);
}

ASYNC_TEST("a rank whose loop stays busy asks for no wake-up at a barrier in shared memory") {
  const std::vector<ur::join_options> options = test::rank_options(2);
  std::vector<ur::group> groups = co_await join_and_reduce(ctx, options);
  auto late = [&]() -> ur::task<> {
    const auto until = std::chrono::steady_clock::now() + 20ms;
    while (std::chrono::steady_clock::now() < until) co_await ctx.sleep(0s);
    const std::uint64_t before = bytes_sent(groups[1]);
    co_await groups[1].barrier();
    CHECK(bytes_sent(groups[1]) == before);
  };
  co_await ur::when_all(groups[0].barrier(), late());
}

// No timer polls a barrier, so a lost wake-up would end at the collective's deadline.
TEST_CASE("ranks out of step get every sum in shared memory, whether they spin or sleep") {
  const std::uint64_t seed = test::seed();
  for (const bool sleeps : {true, false}) {
    std::vector<ur::join_options> options = test::rank_options(3);
    std::vector<std::jthread> threads;
    for (ur::join_options& each : options) {
      each.collective_timeout = 20s;
      threads.emplace_back([&each, sleeps, seed] {
        ur::context_options settings;
        if (sleeps) settings.spin = 0us;
        ur::context ctx(settings);
        ur::group world = ctx.run(ur::join(ctx, each));
        CHECK_NOTHROW(ctx.run(reduce_out_of_step(world, seed)));
        ctx.run(world.close());
      });
    }
  }
}

ASYNC_TEST("a rank that is last at a barrier in shared memory still runs its loop") {
  const std::vector<ur::join_options> options = test::rank_options(2);
  std::vector<ur::group> groups = co_await join_and_reduce(ctx, options);
  bool has_run = false;
  auto last = [&]() -> ur::task<> {
    co_await groups[1].barrier();
    CHECK(has_run);
  };
  auto other_task = [&]() -> ur::task<> {
    has_run = true;
    co_return;
  };
  co_await ur::when_all(groups[0].barrier(), last(), other_task());
}

ASYNC_TEST("a rank that never comes to a barrier in shared memory is named at the deadline") {
  std::vector<ur::join_options> options = test::rank_options(3);
  for (ur::join_options& each : options) each.collective_timeout = 1s;
  std::vector<ur::group> groups = co_await join_and_reduce(ctx, options);
  const std::string what = "rank 1 (" + groups[0].topology().name(1) + ") did not call barrier";
  co_await ur::when_all(test::fails(groups[0].barrier(), ur::errc::timed_out, what),
                        test::fails(groups[2].barrier(), ur::errc::timed_out, what));
}

ASYNC_TEST("a barrier in shared memory reports a lost rank while another has yet to come") {
  for (const bool is_lost_first : std::array{true, false}) {
    const std::vector<ur::join_options> options = test::rank_options(3);
    std::vector<ur::group> groups = co_await join_and_reduce(ctx, options);
    if (is_lost_first) groups.pop_back();
    co_await ctx.sleep(20ms);
    auto lose = [&]() -> ur::task<> {
      co_await ctx.sleep(20ms);
      if (!is_lost_first) groups.pop_back();
    };
    co_await ur::when_all(
        test::fails(ur::with_timeout(groups[0].barrier(), 20s), ur::errc::peer_lost, "rank 2 ("),
        lose());
  }
}

ASYNC_TEST("a rank that goes after its last barrier in shared memory fails nobody") {
  const std::vector<ur::join_options> options = test::rank_options(3);
  std::vector<ur::group> groups = co_await join_and_reduce(ctx, options);
  auto last = [&]() -> ur::task<> {
    co_await ctx.sleep(20ms);
    co_await test::check_all_reduce(groups[2], 5);
    groups.pop_back();
  };
  co_await ur::when_all(test::check_all_reduce(groups[0], 5), test::check_all_reduce(groups[1], 5),
                        last());
  co_await test::fails(groups[0].barrier(), ur::errc::peer_lost, "rank 2 (");
}

ASYNC_TEST("ranks that disagree in shared memory keep their data, and the group goes on") {
  auto body = [](ur::group& world) -> ur::task<> {
    co_await test::check_all_reduce(world, 1);
    std::vector<float> data(100'000, 1);
    for (const std::size_t odd_count : std::array<std::size_t, 2>{8, 50'000}) {
      const std::span<float> part = std::span(data).first(world.rank() == 1 ? odd_count : 100'000);
      co_await test::fails(world.all_reduce(part, ur::reduce::sum), ur::errc::collective_mismatch,
                           "of 100000 float32; rank 1 called all_reduce (sum) of");
    }
    CHECK(std::ranges::count(data, 1.0F) == 100'000);
    co_await test::check_collectives(world, 50'000);
  };
  co_await test::on_ranks(ctx, 3, body);
}

ASYNC_TEST("a split group that has reduced in shared memory is freed when it is dropped") {
  auto body = [&ctx](ur::group& world) -> ur::task<> {
    std::optional<ur::group> copy = co_await world.split(0);
    co_await test::check_all_reduce(*copy, 5);
    const std::weak_ptr state = ur::detail::communicator_of(*copy).weak_from_this();
    copy.reset();
    for (int tries = 0; tries < 1'000 && !state.expired(); ++tries) co_await ctx.sleep(10ms);
    CHECK(state.expired());
    co_await world.barrier();
  };
  co_await test::on_ranks(ctx, 2, body);
}

}  // namespace shm_group_test
