#include "protocol/sim/cabled_pair.hpp"
#include "support/test.hpp"

namespace sim {
namespace {

TEST_CASE("while bulk fills the lanes, urgent messages return within 2 ms and no lane is lost") {
  constexpr std::size_t bulk_size = 8 << 20;
  constexpr double rate = 250e6;
  cabled_pair pair({rate, rate, rate, rate});
  const time_point start = pair.world.now;
  std::vector<const operation*> bulk;
  for (std::size_t i = 0; i < 80; ++i)
    bulk.push_back(&pair.transfer(i % 2, bulk_size, priority::bulk));

  std::vector<duration> round_trips;
  while (!std::ranges::all_of(bulk, &operation::finished)) {
    const time_point sent = pair.world.now;
    for (const std::size_t from : {0U, 1U}) {
      const operation& urgent = pair.transfer(from, 16 << 10, priority::urgent);
      pair.world.run_until([&] { return urgent.finished; }, 1s, "an urgent message");
    }
    round_trips.push_back(pair.world.now - sent);
    pair.world.run_for(500us);
  }

  std::ranges::sort(round_trips);
  REQUIRE(round_trips.size() >= 100);
  CHECK(to_seconds(round_trips[round_trips.size() * 99 / 100]) < 2e-3);
  CHECK(40 * bulk_size / to_seconds(pair.world.now - start) > 0.75 * 4 * rate);
}

}  // namespace
}  // namespace sim
