// Collectives with a root, with blocks of unequal length, and with types chosen at run time.

#include <numeric>

#include "group/cabled_hosts.hpp"

namespace {

using words = std::vector<std::uint32_t>;

/// A block for each rank, and the list of them.
struct blocks {
  template <class Make>
  blocks(int ranks, Make make) {
    for (int rank = 0; rank < ranks; ++rank) owned.push_back(make(rank));
    list.assign(owned.begin(), owned.end());
  }

  std::vector<words> owned;
  std::vector<std::span<std::uint32_t>> list;
};

/// Every rank draws the same lengths: empty, short, and of several chunks.
class lengths {
 public:
  lengths(std::uint64_t seed, std::size_t longest) {
    std::mt19937_64 random(seed);
    for (std::size_t& each : table_)
      each = random() % 4 == 0 ? 0 : random() % (random() % 3 == 0 ? longest : 100);
  }

  std::size_t operator()(int from, int to) const { return table_.at((from * 8U) + to); }
  words block(int from, int to) const { return test::pattern_of(from, (*this)(from, to), to); }

 private:
  std::array<std::size_t, 64> table_{};
};

ur::task<> check_uneven(ur::group& world, std::uint64_t seed, std::size_t longest) {
  const int self = world.rank();
  const int size = world.size();
  const int root = static_cast<int>(seed % static_cast<unsigned>(size));
  const lengths length(seed, longest);
  const auto holds = [size](const blocks& found, auto expected) {
    return found.owned == blocks(size, expected).owned;
  };

  const blocks sent(size, [&](int to) { return length.block(self, to); });
  blocks got(size, [&](int from) { return words(length(from, self)); });
  co_await world.all_to_all(sent.list, got.list);
  test::demand(holds(got, [&](int from) { return length.block(from, self); }), "all_to_all");

  got = blocks(size, [&](int from) { return words(length(from, 0)); });
  co_await world.all_gather(sent.owned[0], got.list);
  test::demand(holds(got, [&](int from) { return length.block(from, 0); }), "all_gather");

  got = blocks(self == root ? size : 0, [&](int from) { return words(length(from, root)); });
  co_await world.gather(sent.owned[root], got.list, root);
  test::demand(self != root || holds(got, [&](int from) { return length.block(from, root); }),
               "gather");

  words one(length(root, self));
  co_await world.scatter(sent.list, one, root);
  test::demand(one == length.block(root, self), "scatter");

  const blocks parts(size, [&](int to) { return test::pattern_of(self, length(0, to), to); });
  one.assign(length(0, self), 0);
  co_await world.reduce_scatter(parts.list, one, ur::reduce::sum);
  test::demand(one == test::pattern_sum(size, one.size(), self), "reduce_scatter");
}

ur::task<> check_rooted(ur::group& world, std::size_t count, int root) {
  const auto self = static_cast<std::size_t>(world.rank());
  const bool is_root = world.rank() == root;
  words one = test::pattern_of(world.rank(), count);
  co_await world.reduce(one, ur::reduce::sum, root);
  test::demand(one == (is_root ? test::pattern_sum(world.size(), count)
                               : test::pattern_of(world.rank(), count)),
               "reduce");

  const words whole = test::pattern_of(0, count * world.size());
  words all = is_root ? whole : words();
  co_await world.scatter(all, one, root);
  test::demand(one == test::pattern_of(0, count, self * count), "even scatter");
  all.assign(all.size(), 0);
  co_await world.gather(one, all, root);
  test::demand(!is_root || all == whole, "even gather");
}

ur::task<> check_all_forms(ur::group& world, std::uint64_t seed) {
  for (std::uint64_t round = 0; round < 3; ++round)
    co_await check_uneven(world, seed + round, round == 0 ? 300'000 : 5'000);
  for (const std::size_t count : std::array<std::size_t, 3>{0, 7, 140'001})
    co_await check_rooted(world, count, static_cast<int>((seed + count) % world.size()));
}

template <class T>
ur::any_span erased(std::vector<T>& values, ur::data_type type) {
  return {values.data(), values.size(), type};
}

}  // namespace

ASYNC_TEST("rooted and uneven collectives are exact") {
  const std::uint64_t seed = test::seed();
  auto body = [seed](ur::group& world) -> ur::task<> {
    co_await check_all_forms(world, seed);
    CHECK(world.awaited_ranks().empty());
  };
  for (const int size : std::array{1, 2, 5}) co_await test::on_ranks(ctx, size, body);
  co_await test::on_ranks(ctx, 3, body, "tcp");
}

TEST_CASE("rooted and uneven collectives are exact where ranks forward") {
  const std::uint64_t seed = test::seed();
  for (const char* shape : {"ring", "chain"}) {
    test::cabled_hosts bed;
    if (!bed.make({shape, "4"})) return;
    bed.start_along(4, [seed](ur::group& world, const test::rank_process&) {
      return check_all_forms(world, seed);
    });
    bed.expect("done");
  }
}

ASYNC_TEST("a block whose ends disagree is named on every rank, and changes nothing") {
  auto body = [](ur::group& world) -> ur::task<> {
    const bool is_odd = world.rank() == 2;
    const blocks sent(3, [&](int to) { return words(is_odd && to == 1 ? 5 : 4, 9); });
    blocks got(3, [](int) { return words(4); });
    co_await test::fails(world.all_to_all(sent.list, got.list), ur::errc::collective_mismatch,
                         "rank 2 has 20 bytes for rank 1, which expects 16");
    CHECK(got.owned == std::vector(3, words(4)));
    co_await test::fails(world.gather(sent.owned[0], got.list, is_odd ? 1 : 0),
                         ur::errc::collective_mismatch,
                         "rank 2 called gather of blocks of uint32 to rank 1");
    co_await check_uneven(world, 1, 100);
  };
  co_await test::on_ranks(ctx, 3, body);
}

ASYNC_TEST("a rank can ask whom its collective waits for") {
  auto body = [&ctx](ur::group& world) -> ur::task<> {
    if (world.rank() == 1) co_await ctx.sleep(200ms);
    const auto ask = [&]() -> ur::task<> {
      while (world.rank() == 0 && world.awaited_ranks() != std::vector{1}) co_await ctx.sleep(1ms);
    };
    co_await ur::when_all(world.barrier(), ask());
    CHECK(world.awaited_ranks().empty());
  };
  co_await test::on_ranks(ctx, 3, body);
}

ASYNC_TEST("wrong lists and wrong run-time types fail only that call") {
  auto body = [](ur::group& world) -> ur::task<> {
    constexpr auto invalid = ur::errc::invalid_argument;
    blocks three(3, [](int) { return words(4); });
    const std::span two = std::span(three.list).first(2);
    const std::array twice{three.list[0], three.list[0]};
    words one(4);
    co_await test::fails(world.all_gather(one, three.list), invalid, "one block for each rank");
    co_await test::fails(world.all_gather(one, twice), invalid, "overlap");
    co_await test::fails(world.all_to_all(two, two), invalid, "overlap");
    co_await test::fails(world.all_gather(std::span(one).first(3), two), invalid, "own block");
    co_await world.all_gather(two[world.rank()], two);

    std::vector<float> floats(8);
    const ur::any_span real = erased(floats, ur::data_type::float32);
    static constexpr std::array<float, 8> in_read_only_page{1, 2};
    const ur::any_span fixed(in_read_only_page.data(), 8, ur::data_type::float32);
    co_await test::fails(world.all_reduce(real, ur::reduce::bit_or), invalid, "bit_or on float32");
    co_await test::fails(world.all_reduce(erased(one, ur::data_type::byte), ur::reduce::sum),
                         invalid, "sum on byte");
    co_await test::fails(world.all_reduce(fixed, ur::reduce::sum), invalid, "read-only");
    co_await test::fails(world.all_gather(erased(one, ur::data_type::uint32), real), invalid,
                         "one element type");
    co_await world.broadcast(world.rank() == 0 ? fixed : real, 0);
    std::array shares{real, real};
    shares.at(world.rank()) = real.slice(0, 0);
    const ur::any_span of_doubles(floats.data(), 0, ur::data_type::float64);
    co_await test::fails(world.reduce_scatter(shares, of_doubles, ur::reduce::sum), invalid,
                         "one element type");
    if (world.rank() == 0) {
      co_await world.decline();
    } else {
      co_await test::fails(world.barrier(), ur::errc::collective_mismatch,
                           "rank 0 called a collective with invalid arguments");
    }
    test::throws([&] { return ur::any_span(real.bytes().data() + 1, 1, ur::data_type::int16); },
                 invalid, "not aligned");
  };
  co_await test::on_ranks(ctx, 2, body);
}

ASYNC_TEST("a type chosen at run time meets the same type on a rank that names it") {
  auto body = [](ur::group& world) -> ur::task<> {
    const auto bit = static_cast<std::int16_t>(0x101 | (2 << world.rank()));
    using expectation = std::pair<ur::reduce, int>;
    for (const expectation& each : std::array<expectation, 4>{{{ur::reduce::bit_and, 0x101},
                                                               {ur::reduce::bit_or, 0x10f},
                                                               {ur::reduce::bit_xor, 0x10f},
                                                               {ur::reduce::sum, 0x311}}}) {
      std::vector<std::int16_t> data(40'001, bit);
      if (world.rank() == 0) co_await world.all_reduce(data, each.first);
      if (world.rank() != 0)
        co_await world.all_reduce(erased(data, ur::data_type::int16), each.first);
      CHECK(std::ranges::count(data, each.second) == 40'001);
    }
    std::vector<std::uint8_t> flags{0, 1, world.rank() == 1};
    co_await world.all_reduce(erased(flags, ur::data_type::boolean), ur::reduce::sum);
    CHECK(flags == std::vector<std::uint8_t>{0, 1, 1});
  };
  co_await test::on_ranks(ctx, 3, body);
}
