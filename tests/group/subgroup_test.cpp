#include "group/cabled_hosts.hpp"

ASYNC_TEST("members alone make a subgroup, numbered as listed, and lists may come in any order") {
  auto body = [](ur::group& world) -> ur::task<> {
    if (world.rank() == 1) co_return;
    std::array lists{std::vector{3, 0, 2}, std::vector{3, 2, 0}};
    if (world.rank() == 0) std::swap(lists[0], lists[1]);
    ur::group first = co_await world.subgroup(lists[0]);
    ur::group second = co_await world.subgroup(lists[1]);
    CHECK(lists[0].at(first.rank()) == world.rank());
    CHECK(first.topology().size() == 3);
    co_await ur::when_all(test::check_collectives(first, world.rank() == 0 ? 3 : 50'000),
                          test::check_collectives(second, world.rank() == 0 ? 50'000 : 3));
    co_await first.close();
    co_await second.close();
  };
  co_await test::on_ranks(ctx, 4, body);
}

ASYNC_TEST("a wrong list, or a member that does not call, is named") {
  auto body = [](ur::group& world) -> ur::task<> {
    constexpr auto invalid = ur::errc::invalid_argument;
    const int self = world.rank();
    const std::array twice{self, self};
    const std::array beyond{self, 2};
    const std::array other_first{1 - self, self};
    const std::array own_first{self, 1 - self};
    co_await test::fails(world.subgroup(twice), invalid, "listed twice");
    co_await test::fails(world.subgroup(beyond), invalid, "no rank 2");
    co_await test::fails(world.subgroup(std::span(other_first).first(1)), invalid, "only members");
    co_await test::fails(world.subgroup(other_first, 50ms), ur::errc::timed_out,
                         "did not call it with the same list");
    co_await world.barrier();
    ur::group late = co_await world.subgroup(own_first, 200ms);
    co_await test::fails(late.barrier(), ur::errc::timed_out, "rank 1");
    // Each rank has now called once with each list, and a number for that call lies unread.
    ur::group again = co_await world.subgroup(self == 0 ? own_first : other_first);
    co_await test::check_collectives(again, 5);
    co_await test::check_collectives(world, 5);
  };
  co_await test::on_ranks(ctx, 2, body);
}

TEST_CASE("a subgroup of ranks that share no cable is relayed, also when one is pulled") {
  test::cabled_hosts bed;
  if (!bed.make({"ring", "4"})) return;
  const auto work = [](ur::group& world, const test::rank_process& self) -> ur::task<> {
    const std::array opposite{world.rank() % 2, (world.rank() % 2) + 2};
    ur::group pair = co_await world.subgroup(opposite);
    test::demand(!pair.topology().linked(0, 1), "`linked` keeps its meaning");
    ur::group copy = co_await pair.split(0);
    co_await test::check_collectives(copy, 100'003);
    co_await world.barrier();
    self.report("running");
    while (world.peer((world.rank() + 1) % 4).lanes().at(0).state == ur::lane_state::up &&
           world.rank() == 0)
      co_await ur::detail::sleep(1ms);
    co_await test::check_collectives(pair, 100'003);
    co_await world.barrier();
  };
  bed.start_along(4, work);
  bed.expect("running");
  bed.change({"pull", "0"});
  bed.expect("done");
}
