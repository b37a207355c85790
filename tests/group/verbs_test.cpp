#include <set>

#include "group/ranks.hpp"
#include "verbs/rig.hpp"

namespace {

/// Two ranks that may use only the RDMA devices at their own ends of `cables`.
std::vector<ur::join_options> verbs_ranks(const test::rig& cables) {
  std::vector<ur::join_options> options = test::rank_options(2);
  for (ur::join_options& each : options) {
    const int host = each.rank.value_or(0);
    each.channel.lanes = "verbs:" + cables.device(0, host) + ",verbs:" + cables.device(1, host);
  }
  return options;
}

ur::task<> check_collectives_over_verbs(ur::context& ctx, test::rig& cables) {
  const std::vector<ur::join_options> options = verbs_ranks(cables);
  std::vector<ur::group> groups = co_await test::join_all(ctx, options);
  CHECK(groups[0].topology().link(0, 1).lanes.at(0).kind == ur::lane_kind::verbs);
  auto sweep = [](ur::group& world) -> ur::task<> {
    for (const std::size_t count : std::array<std::size_t, 4>{0, 251, 8'192, 150'001}) {
      co_await test::check_collectives(world, count);
    }
  };
  co_await test::on_each(groups, sweep);
  const auto lanes_up = [&groups] {
    return std::ranges::count(groups[0].peer(1).lanes(), ur::lane_state::up, &ur::lane_info::state);
  };
  co_await test::eventually(ctx, [&] { return lanes_up() == 2; });

  constexpr std::size_t count = std::size_t{2} << 20;
  const auto carried = [&cables] { return cables.carried(0) + cables.carried(1); };
  const std::uint64_t before = carried();
  int running = 2;
  auto reduce = [&running](ur::group& world) -> ur::task<> {
    co_await test::check_all_reduce(world, count);
    --running;
  };
  auto pull = [&]() -> ur::task<> {
    while (carried() - before < count) co_await ctx.sleep(0s);
    CHECK(running == 2);
    cables.pull(0);
  };
  co_await ur::when_all(test::on_each(groups, reduce), pull());
  CHECK(carried() - before >= 2 * count * sizeof(std::uint32_t));
  co_await test::eventually(ctx, [&] { return lanes_up() == 1; });
  co_await ur::when_all(groups[0].close(), groups[1].close());
}

}  // namespace

TEST_CASE("collectives are exact on the USB4 model, also while a cable is pulled") {
  test::rig cables{model::cable_plan{}};
  test::run([&cables](ur::context& ctx) { return check_collectives_over_verbs(ctx, cables); });
}

TEST_SUITE("soft-roce") {
  TEST_CASE("collectives are exact over soft-RoCE, also while a cable is pulled") {
    test::rig cables;
    test::run([&cables](ur::context& ctx) { return check_collectives_over_verbs(ctx, cables); }, {},
              400s);
  }
}

TEST_CASE("whichever verbs set-up call fails on one rank, every rank reports it") {
  std::set<std::string> reported;
  bool struck = true;
  for (std::uint64_t nth = 1; struck; ++nth) {
    model::fabric fabric;  // Its destructor fails the test for each leak.
    fabric.add_cable({});
    fabric.fail_setup_call(1, nth);
    std::vector<ur::join_options> options = test::rank_options(3, "tcp");
    options[0].channel.lanes = "tcp,verbs:" + fabric.devices_of(0).at(0);
    options[2].channel.lanes = "verbs:" + fabric.devices_of(1).at(0);
    for (ur::join_options& each : options) each.probe_time = 0ms;

    test::run([&](ur::context& ctx) -> ur::task<> {
      const auto [first, second, third] = co_await ur::when_all(
          ur::attempt(ur::join(ctx, options[0])), ur::attempt(ur::join(ctx, options[1])),
          ur::attempt(ur::join(ctx, options[2])));
      const std::optional<std::string> call = fabric.struck();
      struck = call.has_value();
      INFO(nth, " ", call.value_or("none"));
      REQUIRE(second.has_value() == first.has_value());
      REQUIRE(third.has_value() == first.has_value());
      if (first.has_value()) co_return;  // The call was tried again, or could be done without.
      const std::string what = first.error().what();
      INFO(what);
      REQUIRE(call.has_value());
      CHECK(test::contains(what, call == "ibv_reg_mr" ? "cannot register" : call.value_or("")));
      CHECK(what == second.error().what());
      CHECK(what == third.error().what());
      reported.insert(call.value_or(""));
    });
  }
  CHECK(reported.contains("ibv_create_qp"));
}

TEST_CASE("a group whose RDMA lane cannot be had works over TCP, and says so") {
  for (std::uint64_t nth = 1;; ++nth) {
    model::fabric fabric;
    fabric.add_cable({});
    fabric.fail_setup_call(1, nth);
    std::vector<ur::join_options> options = test::rank_options(2);
    options[0].channel.lanes = "tcp,verbs:" + fabric.devices_of(0).at(0);
    options[1].channel.lanes = "tcp,verbs:" + fabric.devices_of(1).at(0);
    test::log_capture log;
    test::run([&](ur::context& ctx) -> ur::task<> {
      std::vector<ur::group> groups = co_await test::join_all(ctx, options);
      auto body = [](ur::group& world) { return test::check_collectives(world, 251); };
      co_await test::on_each(groups, body);
      REQUIRE(fabric.struck().has_value());
    });
    if (fabric.struck() != "ibv_create_qp") continue;
    CHECK(log.has("ibv_create_qp"));
    break;
  }
}
