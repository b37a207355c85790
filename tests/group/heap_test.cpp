#include <algorithm>
#include <array>
#include <fstream>
#include <functional>
#include <vector>

#include <usbrdma/group/heap.hpp>

#include "group/cabled_hosts.hpp"
#include "group/ranks.hpp"
#include "verbs/rig.hpp"

void model::report(const std::string& fault) { FAIL_CHECK(fault); }

namespace {

using heap_body = ur::task<> (*)(ur::heap&);

ur::task<> on_heaps(ur::context& ctx, int size, heap_body body, const char* lanes = "") {
  auto open = [body](ur::group& world) { return ur::with_heap(world, body); };
  co_await test::on_ranks(ctx, size, open, lanes);
}

int next_rank(const ur::heap& heap) { return (heap.rank() + 1) % heap.size(); }
int previous_rank(const ur::heap& heap) { return (heap.rank() + heap.size() - 1) % heap.size(); }

constexpr std::size_t inline_words = ur::detail::heap_inline_limit / 4;

ur::task<> put_and_get(ur::heap& heap) {
  for (const std::size_t count :
       std::array<std::size_t, 5>{0, 1, inline_words, inline_words + 1, 300'007}) {
    const ur::symmetric<std::uint32_t> array = co_await heap.allocate<std::uint32_t>(count + 2);
    const ur::symmetric<std::uint32_t> middle = array.slice(1, count);
    const std::vector<std::uint32_t> own = test::pattern_of(heap.rank(), count);
    co_await heap.put(middle, own, next_rank(heap));
    co_await heap.barrier();
    CHECK(std::ranges::equal(middle, test::pattern_of(previous_rank(heap), count)));
    CHECK((array[0] == 0 && array[count + 1] == 0));
    std::vector<std::uint32_t> back(count);
    co_await heap.get(back, middle, next_rank(heap));
    CHECK(back == own);
    co_await heap.free(array);
  }
}

ur::task<> overwrite_in_order(ur::heap& heap) {
  const ur::symmetric<int> array = co_await heap.allocate<int>(2 * inline_words);
  std::vector<int> data(array.size());
  for (int round = 1; round <= 20; ++round) {
    std::ranges::fill(data, -round);
    for (int i = 0; i < 8; ++i) {
      co_await heap.put(array, std::span(data).first(inline_words), next_rank(heap));
    }
    std::ranges::fill(data, round);
    co_await heap.put(array, data, next_rank(heap));
    const std::array<int, 1> last{1000 + round};
    co_await heap.put(array.at(1), last, next_rank(heap));
    std::array<int, 3> seen{};
    co_await heap.get(seen, array, next_rank(heap));
    REQUIRE((seen == std::array{round, 1000 + round, round}));
  }
}

/// Passes a block of each size to the next rank, which checks it the moment that the signal shows.
ur::task<> signal_blocks(ur::heap& heap) {
  const ur::symmetric<std::uint32_t> inbox = co_await heap.allocate<std::uint32_t>(100'003);
  const ur::symmetric<std::uint64_t> flags = co_await heap.allocate<std::uint64_t>(2);
  const std::array<std::size_t, 3> counts{7, inline_words, inbox.size()};
  for (std::uint64_t round = 1; round <= 30; ++round) {
    const std::size_t count = counts.at(round % 3);
    const std::vector<std::uint32_t> block = test::pattern_of(heap.rank(), count, round);
    co_await heap.put_signal(inbox, block, flags.at(0), round, ur::signal_op::set, next_rank(heap));
    const std::uint64_t seen =
        co_await heap.wait_until(flags.at(0), ur::compare::greater, round - 1);
    const std::vector<std::uint32_t> expected = test::pattern_of(previous_rank(heap), count, round);
    REQUIRE(seen == round);
    REQUIRE(std::equal(expected.begin(), expected.end(), inbox.begin()));
    co_await heap.put_signal(inbox, std::span(block).first(0), flags.at(1), 1, ur::signal_op::add,
                             previous_rank(heap));
    co_await heap.wait_until(flags.at(1), ur::compare::equal, round);
  }
}

ur::task<> draw_tickets(ur::heap& heap, ur::symmetric<std::int32_t> counter,
                        ur::symmetric<std::int32_t> drawn) {
  for (int i = 0; i < 25; ++i) {
    const std::int32_t ticket = co_await heap.fetch_add(counter, -1, 0);
    co_await heap.fetch_add(drawn.at(static_cast<std::size_t>(-ticket)), 1, 0);
  }
}

ur::task<> draw_tickets_at_once(ur::heap& heap) {
  const ur::symmetric<std::int32_t> counter = co_await heap.allocate<std::int32_t>(2);
  const ur::symmetric<std::int32_t> drawn = co_await heap.allocate<std::int32_t>(300);
  std::vector<ur::task<>> drawers;
  drawers.reserve(4);
  for (int i = 0; i < 4; ++i) drawers.push_back(draw_tickets(heap, counter.at(0), drawn));
  co_await ur::when_all(std::move(drawers));
  co_await heap.barrier();
  if (heap.rank() != 0) co_return;
  CHECK((counter[0] == -300 && counter[1] == 0));
  CHECK(std::ranges::count(drawn, 1) == 300);
}

ur::task<> count_under_a_lock(ur::heap& heap) {
  const ur::symmetric<std::uint64_t> lock = co_await heap.allocate<std::uint64_t>(1);
  const ur::symmetric<double> total = co_await heap.allocate<double>(1);
  const std::uint64_t holder = (std::uint64_t{1} << 40) + static_cast<unsigned>(heap.rank());
  for (int turns = 0; turns < 20;) {
    const std::uint64_t before = co_await heap.compare_swap(lock, 0, holder, 0);
    if (before != 0) continue;
    std::array<double, 1> value{};
    co_await heap.get(value, total, 1);
    value[0] += 1;
    co_await heap.put(total, value, 1);
    co_await heap.quiet();
    const std::uint64_t held = co_await heap.compare_swap(lock, holder, 0, 0);
    REQUIRE(held == holder);
    ++turns;
  }
  co_await heap.barrier();
  CHECK(total[0] == (heap.rank() == 1 ? 60 : 0));
}

ur::task<> flood_each_other(ur::heap& heap) {
  const ur::symmetric<std::uint32_t> array =
      co_await heap.allocate<std::uint32_t>(inline_words + 1);
  const std::vector<std::uint32_t> block(inline_words, 7);
  std::vector<ur::task<>> puts;
  std::vector<ur::task<std::uint32_t>> additions;
  for (int i = 0; i < 1000; ++i) {
    puts.push_back(heap.put(array, block, next_rank(heap)));
    additions.push_back(heap.fetch_add(array.at(inline_words), 1, next_rank(heap)));
  }
  auto both = ur::when_all(ur::when_all(std::move(puts)), ur::when_all(std::move(additions)));
  co_await std::move(both);
  co_await heap.barrier();
  CHECK(array[inline_words] == 1000);
}

ur::task<> make_mistakes(ur::heap& heap) {
  co_await test::fails(heap.allocate<float>(10 + static_cast<unsigned>(heap.rank())),
                       ur::errc::collective_mismatch,
                       "rank 0 allocates 10 of float32, but rank 1 allocates 11 of float32");
  if (heap.rank() == 0) co_await test::fails(heap.allocate<int>(1), ur::errc::collective_mismatch);
  if (heap.rank() == 1) co_await test::fails(heap.barrier(), ur::errc::collective_mismatch);
  co_await test::fails(heap.allocate<double>(SIZE_MAX / 4), std::errc::not_enough_memory);

  const ur::symmetric<int> freed = co_await heap.allocate<int>(4);
  co_await heap.free(freed);
  const ur::symmetric<int> array = co_await heap.allocate<int>(4);
  std::array<int, 5> five{};
  test::throws([&] { return heap.put(array, five, 0); }, ur::errc::out_of_range);
  test::throws([&] { return heap.get(five, array, 0); }, ur::errc::out_of_range);
  test::throws([&] { return heap.fetch_add(array, 1, 0); }, ur::errc::invalid_argument, "at()");
  test::throws([&] { return heap.fetch_add(array.at(0), 1, 2); }, ur::errc::invalid_argument);
  test::throws([&] { return heap.fetch_add(freed.at(0), 1, 0); }, ur::errc::invalid_argument,
               "freed");
  co_await test::fails(ur::with_timeout(heap.wait_until(array.at(3), ur::compare::less, 0), 5ms),
                       ur::errc::timed_out, "wait_until");

  // A call that is given up leaves a reply behind, which the next one must not take for its own.
  const auto abandoned =
      co_await ur::attempt(ur::with_timeout(heap.fetch_add(array.at(1), 1, next_rank(heap)), 0ms));
  CHECK((abandoned || abandoned.code() == ur::errc::timed_out));
  co_await heap.fetch_add(array.at(0), 5, next_rank(heap));
  const int before = co_await heap.fetch_add(array.at(0), 1, next_rank(heap));
  CHECK(before == 5);
}

/// Rank 0 adds to a counter on rank 1, with signalled blocks between, until it is `finished`.
ur::task<> count_until(ur::heap& heap, const std::function<bool()>& finished) {
  const ur::symmetric<std::uint32_t> inbox = co_await heap.allocate<std::uint32_t>(100'003);
  const ur::symmetric<std::uint64_t> words = co_await heap.allocate<std::uint64_t>(3);
  std::uint64_t added = 0;
  bool last = false;
  for (std::uint64_t round = 1; !last; ++round) {
    if (heap.rank() == 0) {
      for (int i = 0; i < 20; ++i) {
        const std::uint64_t before = co_await heap.fetch_add(words.at(0), 1, 1);
        test::demand(before == added++, "each addition happens once");
      }
      last = finished();
      if (last) co_await heap.fetch_add(words.at(2), 1, 1);
      const std::vector<std::uint32_t> block = test::pattern_of(0, inbox.size(), round);
      co_await heap.put_signal(inbox, block, words.at(1), 1, ur::signal_op::add, 1);
      co_await heap.wait_until(words.at(1), ur::compare::equal, round);
    } else {
      co_await heap.wait_until(words.at(1), ur::compare::equal, round);
      test::demand(std::ranges::equal(inbox, test::pattern_of(0, inbox.size(), round)),
                   "the data is there when its signal is");
      last = words[2] != 0;
      co_await heap.fetch_add(words.at(1), 1, 0);
    }
  }
}

/// What has left by a cable of this process's host.
std::uint64_t sent_on_cable(std::size_t cable) {
  std::ifstream counters("/proc/thread-self/net/dev");
  for (std::string word; counters >> word && word != ur::detail::concat("cable", cable, ":");) {
  }
  std::uint64_t count = 0;
  for (int column = 0; column < 9; ++column) counters >> count;
  test::demand(counters.good(), "the cable has counters");
  return count;
}

/// Counts while cable 0 and then cable 1 goes down and comes back, and reports each change.
ur::task<> count_through_failures(ur::group& world, const test::rank_process& self) {
  std::size_t stage = 0;
  std::array<std::uint64_t, 2> enough{1'000'000, 1'000'000};
  const std::function<bool()> finished = [&] {
    const std::array sent{sent_on_cable(0), sent_on_cable(1)};
    if (stage % 2 == 0) {
      if (sent[0] < enough[0] || sent[1] < enough[1]) return false;
      self.report("both carry");
    } else {
      if (world.peer(1).lanes().at(stage / 2).state != ur::lane_state::down) return false;
      self.report("one is down");
      enough = {sent[0] + 1'000'000, sent[1] + 1'000'000};
    }
    return ++stage == 5;
  };
  auto body = [&finished](ur::heap& heap) { return count_until(heap, finished); };
  co_await ur::with_heap(world, body);
}

std::vector<ur::join_options> ends_of(const test::rig& cables) {
  std::vector<ur::join_options> options = test::rank_options(2);
  for (int host = 0; ur::join_options & each : options) {
    each.channel.lanes = "verbs:" + cables.device(0, host) + ",verbs:" + cables.device(1, host);
    ++host;
  }
  return options;
}

ur::task<> count_over_verbs(ur::context& ctx, test::rig& cables) {
  const std::vector<ur::join_options> options = ends_of(cables);
  std::vector<ur::group> groups = co_await test::join_all(ctx, options);
  bool over = false;
  const std::function<bool()> finished = [&over] { return over; };
  auto body = [&finished](ur::heap& heap) { return count_until(heap, finished); };
  auto count = [&body](ur::group& world) { return ur::with_heap(world, body); };
  const auto lanes_up = [&groups] {
    return std::ranges::count(groups[0].peer(1).lanes(), ur::lane_state::up, &ur::lane_info::state);
  };
  auto pull_each = [&]() -> ur::task<> {
    for (int cable = 0; cable < 2; ++cable) {
      co_await test::eventually(ctx, [&] { return lanes_up() == 2; }, 100s);
      cables.pull(cable);
      const std::uint64_t enough = cables.carried(1 - cable) + 1'000'000;
      const auto moved = [&] { return lanes_up() == 1 && cables.carried(1 - cable) > enough; };
      co_await test::eventually(ctx, moved, 100s);
      cables.plug(cable);
    }
    over = true;
  };
  co_await ur::when_all(test::on_each(groups, count), pull_each());
  co_await ur::when_all(groups[0].close(), groups[1].close());
}

}  // namespace

ASYNC_TEST("puts and gets of every size reach their place in the heap, and no further") {
  co_await on_heaps(ctx, 3, put_and_get, "tcp");
  co_await on_heaps(ctx, 2, put_and_get);
  co_await on_heaps(ctx, 1, put_and_get);
}

ASYNC_TEST("small puts, large puts and gets take effect on a target in the order awaited") {
  co_await on_heaps(ctx, 2, overwrite_in_order, "tcp");
  co_await on_heaps(ctx, 2, overwrite_in_order);
}

TEST_CASE("the heap keeps that order on the USB4 model, where reads and writes pass the loop by") {
  const test::rig cables{model::cable_plan{}};
  test::run([&cables](ur::context& ctx) -> ur::task<> {
    const std::vector<ur::join_options> options = ends_of(cables);
    std::vector<ur::group> groups = co_await test::join_all(ctx, options);
    auto open = [](ur::group& world) { return ur::with_heap(world, overwrite_in_order); };
    co_await test::on_each(groups, open);
    co_await ur::when_all(groups[0].close(), groups[1].close());
  });
}

ASYNC_TEST("a signal never overtakes its data") {
  co_await on_heaps(ctx, 3, signal_blocks, "tcp");
  co_await on_heaps(ctx, 3, signal_blocks);
}

ASYNC_TEST("fetch_add gives each of many tasks on many ranks a ticket of its own") {
  co_await on_heaps(ctx, 3, draw_tickets_at_once);
}

ASYNC_TEST("compare_swap and quiet make a lock, even for the rank that holds its word") {
  co_await on_heaps(ctx, 3, count_under_a_lock);
}

ASYNC_TEST("ranks that flood each other's heap do not deadlock") {
  co_await on_heaps(ctx, 2, flood_each_other, "tcp");
}

ASYNC_TEST("a mistake on the heap is named, and fails only that call") {
  co_await on_heaps(ctx, 2, make_mistakes);
}

ASYNC_TEST("a malformed request to the heap is refused, and changes nothing") {
  ur::detail::heap_memory memory;
  const std::span<std::byte> array = memory.add(1, ctx.allocate<std::byte>(16));
  const std::array<std::byte, 8> data{std::byte{1}};
  const auto refused = [&](ur::detail::heap_place to, ur::detail::heap_place word, int size) {
    ur::detail::heap_request request{to, word, 1};
    request.atomic = ur::detail::heap_atomic::add;
    request.word_size = static_cast<std::uint8_t>(size);
    test::throws([&] { return memory.apply(request, data); }, ur::errc::protocol_error);
  };
  refused({1, 9}, {1, 0}, 8);
  refused({1, UINT64_MAX}, {1, 0}, 8);
  refused({2, 0}, {1, 0}, 8);
  refused({1, 0}, {1, 16}, 8);
  refused({1, 0}, {1, 4}, 8);
  refused({1, 0}, {1, 0}, 0);
  CHECK(std::ranges::count(array, std::byte{0}) == 16);
  co_return;
}

TEST_CASE("atomics happen exactly once, and signals follow their data, while cables fail") {
  test::cabled_hosts bed;
  if (!bed.make({"up", "1gbit", "1gbit"})) return;
  bed.start_along(2, count_through_failures);
  const auto expect = [&bed](const char* news) { REQUIRE(bed.ranks[0]->next_report() == news); };
  // Each cable fails one way: the first loses the replies, and the second the requests.
  for (const char* cable : {"0", "1"}) {
    expect("both carry");
    bed.change({"mute", cable, cable});
    expect("one is down");
    bed.change({"plug", cable});
  }
  expect("both carry");
  bed.expect("done");
}

TEST_CASE("atomics happen exactly once on the USB4 model, while cables are pulled") {
  test::rig cables{model::cable_plan{}};
  test::run([&cables](ur::context& ctx) { return count_over_verbs(ctx, cables); });
}

TEST_SUITE("soft-roce") {
  TEST_CASE("atomics happen exactly once over soft-RoCE, while cables are pulled") {
    test::rig cables;
    test::run([&cables](ur::context& ctx) { return count_over_verbs(ctx, cables); }, {}, 400s);
  }
}
