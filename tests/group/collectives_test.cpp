#include <cmath>
#include <numeric>

#include <usbrdma/group/detail/collectives/pipeline.hpp>
#include <usbrdma/group/detail/collectives/shm_all_reduce.hpp>
#include <usbrdma/group/detail/collectives/signature_exchange.hpp>

#include "channel/allocations.hpp"
#include "group/ranks.hpp"

namespace {

/// Counts of 4-byte elements on either side of each point where the algorithm changes.
std::vector<std::size_t> telling_counts(int ranks) {
  const auto size = static_cast<std::size_t>(ranks);
  const std::size_t inline_limit = ur::detail::signature_exchange::capacity_for(ranks) / 4;
  return {
      0, 1, 251, inline_limit / size, (inline_limit / size) + 1, inline_limit, inline_limit + 1};
}

ur::task<> sweep_counts(ur::group& world) {
  for (const std::size_t count : telling_counts(world.size())) {
    co_await test::check_collectives(world, count);
  }
}

ur::task<> sweep_chunks(ur::group& world) {
  constexpr std::size_t chunk = ur::detail::pipeline::spread_chunk / 4;
  for (const std::size_t count : {chunk - 1, chunk, chunk + 1}) {
    co_await test::check_collectives(world, count);
  }
  // Enough for a worker to take a second chunk.
  const std::size_t most =
      (ur::detail::pipeline::window * ur::detail::pipeline::largest_chunk / 4) + 1;
  if (world.size() <= 3) {
    co_await test::check_collectives(world, most);
    co_await test::check_all_reduce(world, static_cast<std::size_t>(world.size()) * most);
  }
  const std::size_t cells = ur::detail::shm_all_reduce::cell_size_for(world.size()) / 4 *
                            static_cast<std::size_t>(world.size());
  co_await test::check_all_reduce(world, cells - 1);
  co_await test::check_all_reduce(world, cells + 1);
}

template <class T>
ur::task<> check_operations(ur::group& world, std::size_t count) {
  using enum ur::reduce;
  // Three ranks give 1, 2 and 6 in an order that depends on the position.
  constexpr std::array<float, 3> inputs{1, 2, 6};
  constexpr std::array<std::pair<ur::reduce, float>, 5> results{
      {{sum, 9}, {average, 3}, {product, 12}, {min, 1}, {max, 6}}};
  for (const auto& [operation, expected] : results) {
    std::vector<T> data(count);
    for (std::size_t i = 0; i < count; ++i) {
      data[i] = T(inputs.at((i + static_cast<std::size_t>(world.rank())) % 3));
    }
    co_await world.all_reduce(data, operation);
    const auto wrong = [wanted = expected](T value) { return static_cast<float>(value) != wanted; };
    INFO(ur::detail::code_of<T>.name(), " ", ur::detail::name_of(operation), " ", count);
    CHECK(std::none_of(data.begin(), data.end(), wrong));
  }
}

template <class T>
ur::task<> check_operations(ur::group& world) {
  co_await check_operations<T>(world, 37);
  co_await check_operations<T>(world,
                               (ur::detail::signature_exchange::capacity_for(3) / sizeof(T)) + 37);
}

}  // namespace

ASYNC_TEST("every collective is exact on 1 to 8 ranks, whatever the count") {
  auto body = [](ur::group& world) -> ur::task<> {
    co_await sweep_counts(world);
    co_await sweep_chunks(world);
    CHECK(world.topology().size() == world.size());
  };
  for (int size = 1; size <= 8; ++size) co_await test::on_ranks(ctx, size, body);
}

ASYNC_TEST("every collective is exact over TCP") {
  auto body = [](ur::group& world) -> ur::task<> {
    CHECK(world.peer((world.rank() + 1) % world.size()).lanes().at(0).kind == ur::lane_kind::tcp);
    co_await sweep_counts(world);
    co_await sweep_chunks(world);
  };
  for (int size = 2; size <= 3; ++size) co_await test::on_ranks(ctx, size, body, "tcp");
}

ASYNC_TEST("every operation works on every kind of element") {
  auto body = [](ur::group& world) -> ur::task<> {
    co_await check_operations<float>(world);
    co_await check_operations<double>(world);
    co_await check_operations<ur::f16>(world);
    co_await check_operations<ur::bf16>(world);
    co_await check_operations<std::int8_t>(world);
    co_await check_operations<std::uint64_t>(world);
  };
  for (const char* lanes : std::array{"shm", "tcp"}) co_await test::on_ranks(ctx, 3, body, lanes);
}

ASYNC_TEST("float sums have the same bits on every rank, and in every call") {
  const std::uint64_t seed = test::seed();
  auto body = [seed](ur::group& world) -> ur::task<> {
    for (const std::size_t count : std::array<std::size_t, 2>{1'009, 40'009}) {
      std::mt19937_64 random(seed + static_cast<std::uint64_t>(world.rank()));
      std::vector<float> input(count);
      for (float& value : input) {
        value = std::ldexp(static_cast<float>(random() % 2'001) - 1'000,
                           static_cast<int>(random() % 30));
      }
      std::vector<float> sum = input;
      co_await world.all_reduce(sum, ur::reduce::sum);
      co_await ur::detail::sleep(1ms * (world.size() - world.rank()));  // Another order of arrival.
      co_await world.all_reduce(input, ur::reduce::sum);
      CHECK(std::memcmp(input.data(), sum.data(), count * sizeof(float)) == 0);
      co_await world.broadcast(input, 0);
      CHECK(std::memcmp(input.data(), sum.data(), count * sizeof(float)) == 0);
    }
  };
  for (const char* lanes : std::array{"shm", "tcp"}) co_await test::on_ranks(ctx, 5, body, lanes);
}

ASYNC_TEST("after warm-up, no collective allocates") {
  auto body = [](ur::group& world) -> ur::task<> {
    std::vector<float> in(300'000);
    std::vector<float> out(in.size());
    // Pools grow to the most that was ever in flight, which depends on timing.
    std::ptrdiff_t fewest = std::numeric_limits<std::ptrdiff_t>::max();
    for (int round = 0; round < 8; ++round) {
      const std::ptrdiff_t before = test::total_allocations();
      for (const std::size_t count : std::array<std::size_t, 2>{30, 300'000}) {
        const std::span<float> all = std::span(in).first(count);
        const std::span<float> block = std::span(out).first(count / 3);
        co_await world.all_reduce(all, ur::reduce::sum);
        co_await world.reduce_scatter(all, block, ur::reduce::sum);
        co_await world.all_gather(block, all);
        co_await world.all_to_all(all, std::span(out).first(count));
        co_await world.broadcast(all, 1);
        co_await world.barrier();
      }
      fewest = std::min(fewest, test::total_allocations() - before);
    }
    CHECK(fewest == 0);
  };
  for (const char* lanes : std::array{"shm", "tcp"}) co_await test::on_ranks(ctx, 3, body, lanes);
}

ASYNC_TEST("all_gather and reduce_scatter work in place, in a region") {
  auto body = [&ctx](ur::group& world) -> ur::task<> {
    for (const std::size_t count : std::array<std::size_t, 2>{7, 100'003}) {
      ur::region<std::uint32_t> data = ctx.allocate<std::uint32_t>(3 * count);
      std::ranges::copy(test::pattern_of(world.rank(), 3 * count), data.begin());
      const auto own = data.slice(static_cast<std::size_t>(world.rank()) * count, count);
      co_await world.reduce_scatter(data, own, ur::reduce::sum);
      co_await world.all_gather(own, data);
      CHECK(std::ranges::equal(data, test::pattern_sum(3, 3 * count)));
    }
  };
  co_await test::on_ranks(ctx, 3, body);
}

ASYNC_TEST("a barrier ends only when every rank has called it") {
  int arrived = 0;
  auto body = [&](ur::group& world) -> ur::task<> {
    co_await ctx.sleep(10ms * world.rank());
    ++arrived;
    co_await world.barrier();
    CHECK(arrived == 4);
  };
  co_await test::on_ranks(ctx, 4, body);
}

ASYNC_TEST("collectives that are started together run in order") {
  auto body = [](ur::group& world) -> ur::task<> {
    std::vector<std::uint32_t> data = test::pattern_of(world.rank(), 100'000);
    std::vector<std::uint32_t> copies(3);
    co_await ur::when_all(world.all_reduce(data, ur::reduce::sum), world.barrier(),
                          world.all_gather(std::span(data).first(1), copies));
    CHECK(copies == std::vector<std::uint32_t>(3, test::pattern_sum(3, 1)[0]));
  };
  co_await test::on_ranks(ctx, 3, body);
}

ASYNC_TEST("ranks that disagree all get collective_mismatch, and the group goes on") {
  auto body = [](ur::group& world) -> ur::task<> {
    constexpr auto mismatch = ur::errc::collective_mismatch;
    const bool odd = world.rank() == 1;
    std::vector<float> floats(100'000, 1);
    std::vector<std::int32_t> integers(100'000);
    const std::span<float> few = std::span(floats).first(8);

    co_await test::fails(world.all_reduce(few, odd ? ur::reduce::max : ur::reduce::sum), mismatch,
                         "ranks 0 and 2 called all_reduce (sum) of 8 float32; rank 1 called "
                         "all_reduce (max) of 8 float32");
    co_await test::fails(world.all_reduce(odd ? few : std::span(floats), ur::reduce::sum), mismatch,
                         "of 100000 float32; rank 1 called all_reduce (sum) of 8");
    ur::task<> typed = odd ? world.broadcast(integers, 0) : world.broadcast(floats, 0);
    co_await test::fails(std::move(typed), mismatch, "rank 1 called broadcast of 100000 int32");
    co_await test::fails(world.broadcast(few, odd ? 1 : 0), mismatch, "from rank 1");
    ur::task<> other = odd ? world.barrier() : world.all_reduce(floats, ur::reduce::sum);
    co_await test::fails(std::move(other), mismatch, "rank 1 called barrier");

    CHECK(std::ranges::count(floats, 1.0F) == 100'000);
    co_await test::check_collectives(world, 50'000);
  };
  co_await test::on_ranks(ctx, 3, body);
}

ASYNC_TEST("wrong arguments fail only that call, and keep no rank waiting") {
  auto body = [](ur::group& world) -> ur::task<> {
    constexpr auto invalid = ur::errc::invalid_argument;
    std::vector<int> memory(64);
    const std::span<int> low = std::span(memory).first(32);
    const std::span<int> high = std::span(memory).last(32);
    co_await test::fails(world.broadcast(low, 2), invalid, "the root is 2");
    co_await test::fails(world.all_reduce(low, ur::reduce{9}), invalid, "operation");
    co_await test::fails(world.all_gather(low, high), invalid,
                         "one `in` for each rank (`in` has 128 bytes and `out` 128");
    co_await test::fails(world.all_gather(low.subspan(1, 16), low), invalid, "overlap");
    co_await test::fails(world.reduce_scatter(low, high, ur::reduce::sum), invalid, "one `out`");
    co_await test::fails(world.all_to_all(low, low), invalid, "overlap");
    co_await test::fails(world.all_to_all(low.first(3), high.first(3)), invalid, "multiple");
    if (world.rank() == 0) {
      co_await test::fails(world.all_to_all(low, high.first(2)), invalid, "same length");
    } else {
      co_await test::fails(world.all_to_all(low, high), ur::errc::collective_mismatch,
                           "rank 0 called all_to_all with invalid arguments");
    }
    test::throws([&] { return &world.peer(world.rank()); }, invalid, "itself");
    test::throws([&] { return &world.peer(2); }, invalid, "no rank 2");
    co_await test::check_collectives(world, 3);
  };
  co_await test::on_ranks(ctx, 2, body);
}

ASYNC_TEST("split groups are numbered in order, and work at once with their parent") {
  auto body = [](ur::group& world) -> ur::task<> {
    ur::group half = co_await world.split(world.rank() % 2);
    CHECK(half.rank() == world.rank() / 2);
    CHECK(half.size() == 3 - (world.rank() % 2));
    co_await ur::when_all(test::check_collectives(half, 40'000), test::check_collectives(world, 9));

    ur::group part = co_await half.split(half.rank() == 0 ? -7 : 7);
    CHECK(part.size() == (half.rank() == 0 ? 1 : half.size() - 1));
    co_await test::check_collectives(part, 5);
    co_await part.close();
    co_await test::fails(part.barrier(), ur::errc::closed, "closed the group");
    co_await test::check_collectives(half, 5);
  };
  co_await test::on_ranks(ctx, 5, body);
}

ASYNC_TEST("collectives, each group and its peer traffic match in separate spaces") {
  auto body = [](ur::group& world) -> ur::task<> {
    ur::group copy = co_await world.split(0);
    const int other = 1 - world.rank();
    for (int label = 0; label < 3; ++label) {
      co_await copy.peer(other).send_value(20 + label, ur::tag{label});
      co_await world.peer(other).send_value(10 + label, ur::tag{label});
    }
    co_await test::check_collectives(world, 100'000);
    co_await test::check_collectives(copy, 100'000);
    for (int label = 0; label < 3; ++label) {
      const int outer = co_await world.peer(other).recv_value<int>(ur::tag{label});
      const int inner = co_await copy.peer(other).recv_value<int>(ur::tag{label});
      CHECK(outer == 10 + label);
      CHECK(inner == 20 + label);
    }
  };
  co_await test::on_ranks(ctx, 2, body);
}

ASYNC_TEST("a group of 32 ranks forms and reduces") {
  auto body = [](ur::group& world) -> ur::task<> {
    CHECK(world.topology().linked(world.rank(), (world.rank() + 16) % 32));
    co_await test::check_all_reduce(world, 251);
    co_await test::check_all_reduce(world, 100'003);
  };
  co_await test::on_ranks(ctx, 32, body);
}
