#include <thread>
#include <vector>

#include "group/ranks.hpp"
#include "support/shared.hpp"

TEST_CASE("plain functions use a group, whose collectives go on while they compute") {
  const std::vector<ur::join_options> options = test::rank_options(3, "tcp");
  std::vector<std::jthread> ranks;
  for (const ur::join_options& own : options) {
    ranks.emplace_back([&own] {
      ur::context ctx(test::shared());
      ur::group world = ctx.run(ur::join(ctx, own));
      std::vector<std::uint32_t> data = test::pattern_of(world.rank(), 500'000);
      std::atomic<bool> reduced = false;
      auto reducing = ctx.start(world.all_reduce(data, ur::reduce::sum));
      reducing.on_done([&] { reduced = true; });
      CHECK(test::becomes_true([&] { return reduced.load(); }));
      reducing.get();
      CHECK(data == test::pattern_sum(world.size(), data.size()));

      // Another thread uses a part of the group, and drops it while this one waits in the loop.
      std::jthread other([&ctx, part = ctx.run(world.split(0))]() mutable {
        const ur::group dropped = std::move(part);
        const int next = (dropped.rank() + 1) % dropped.size();
        const int previous = (dropped.rank() + 2) % dropped.size();
        ctx.run(dropped.peer(next).send_value(dropped.rank()));
        CHECK(ctx.run(dropped.peer(previous).recv_value<int>()) == previous);
      });
      ctx.run(test::check_collectives(world, 1000));
      other.join();
      ctx.run(world.barrier());
      ctx.run(world.close());
    });
  }
}
