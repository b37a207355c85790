#include <sys/resource.h>

#include <array>
#include <fstream>
#include <vector>

#include <usbrdma/group/detail/heap/link.hpp>
#include <usbrdma/group/heap.hpp>

#include "group/cabled_hosts.hpp"
#include "group/ranks.hpp"

namespace {

ur::task<> wait_for_nothing(ur::heap& heap) {
  const ur::symmetric<int> flag = co_await heap.allocate<int>(1);
  co_await heap.wait_until(flag, ur::compare::not_equal, 0);
}

ur::task<> give_up(ur::heap& heap) {
  co_await heap.allocate<int>(1);
  throw ur::error(ur::errc::not_supported, "no luck");
}

/// Starts more puts than a channel has credit for.
ur::task<> flood(ur::heap& heap, ur::symmetric<int> word) {
  const std::array<int, 1> zero{};
  std::vector<ur::task<>> puts;
  for (int i = 0; i < 20'000; ++i) puts.push_back(heap.put(word, zero, 1 - heap.rank()));
  co_await ur::when_all(std::move(puts));
}

/// Lets this process map only `more` bytes beyond what it has.
void limit_address_space(rlim_t more) {
  rlim_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  const rlim_t most = (pages * static_cast<rlim_t>(::getpagesize())) + more;
  const rlimit limit{most, most};
  ur::detail::check(::setrlimit(RLIMIT_AS, &limit), "setrlimit");
}

}  // namespace

ASYNC_TEST("a rank whose heap body throws ends the waits of the others, and the group goes on") {
  auto body = [](ur::group& world) -> ur::task<> {
    if (world.rank() == 1) {
      co_await test::fails(ur::with_heap(world, give_up), ur::errc::not_supported);
    } else {
      co_await test::fails(ur::with_heap(world, wait_for_nothing), ur::errc::peer_lost,
                           "rank 1 left the symmetric heap: no luck");
    }
    co_await test::check_all_reduce(world, 10);
  };
  co_await test::on_ranks(ctx, 3, body);
}

ASYNC_TEST("a collective call of the heap throws the cause of another rank's failure") {
  auto body = [](ur::group& world) -> ur::task<> {
    ur::detail::signal never;
    auto fail_or_wait = [&never](ur::heap& heap) -> ur::task<> {
      if (heap.rank() == 1) {
        co_await ur::detail::wait_for(never, 100ms);  // Until rank 0 is in its barrier.
        throw ur::error(ur::errc::not_supported, "no luck");
      }
      co_await test::fails(heap.barrier(), ur::errc::peer_lost, "no luck");
    };
    co_await test::fails(ur::with_heap(world, fail_or_wait),
                         world.rank() == 1 ? ur::errc::not_supported : ur::errc::peer_lost,
                         "no luck");
  };
  co_await test::on_ranks(ctx, 2, body);
}

ASYNC_TEST("a rank whose heap body is stopped ends the waits of the others") {
  auto body = [](ur::group& world) -> ur::task<> {
    if (world.rank() == 1) {
      ur::detail::signal waiting;
      auto wait = [&waiting](ur::heap& heap) -> ur::task<> {
        const ur::symmetric<int> flag = co_await heap.allocate<int>(1);
        waiting.notify_all();
        co_await heap.wait_until(flag, ur::compare::not_equal, 0);
      };
      co_await ur::when_any(waiting.wait(), ur::with_heap(world, wait));
    } else {
      co_await test::fails(ur::with_heap(world, wait_for_nothing), ur::errc::peer_lost,
                           "rank 1 left the symmetric heap");
    }
    co_await test::check_all_reduce(world, 10);
  };
  co_await test::on_ranks(ctx, 2, body);
}

ASYNC_TEST("a heap body that outlasts another by the collective timeout is stopped") {
  std::vector<ur::join_options> options = test::rank_options(2);
  for (ur::join_options& each : options) each.collective_timeout = 2s;
  std::vector<ur::group> groups = co_await test::join_all(ctx, options);
  auto body = [&ctx](ur::heap& heap) -> ur::task<> { co_await ctx.sleep(heap.rank() * 100s); };
  co_await ur::when_all(
      test::fails(ur::with_heap(groups[0], body), ur::errc::timed_out, "rank 1 ("),
      test::fails(ur::with_heap(groups[1], body), ur::errc::peer_lost, "did not call"));
}

ASYNC_TEST("a heap body that ignores the failure of a collective is stopped") {
  auto body = [](ur::group& world) -> ur::task<> {
    auto work = [](ur::heap& heap) -> ur::task<> {
      const ur::symmetric<int> flag = co_await heap.allocate<int>(1);
      if (heap.rank() == 1) {
        co_await test::fails(ur::with_timeout(heap.barrier(), 50ms), ur::errc::timed_out);
      }
      co_await heap.wait_until(flag, ur::compare::not_equal, 0);
    };
    co_await test::fails(ur::with_heap(world, work), ur::errc::peer_lost, "rank 1 (");
    co_await test::check_all_reduce(world, 10);
  };
  co_await test::on_ranks(ctx, 2, body);
}

ASYNC_TEST("closing the group ends a wait on its heap") {
  const std::vector<ur::join_options> options = test::rank_options(2);
  std::vector<ur::group> groups = co_await test::join_all(ctx, options);
  int waiting = 0;
  auto body = [&waiting](ur::heap& heap) -> ur::task<> {
    const ur::symmetric<int> flag = co_await heap.allocate<int>(1);
    ++waiting;
    co_await heap.wait_until(flag, ur::compare::not_equal, 0);
  };
  auto close = [&]() -> ur::task<> {
    co_await test::eventually(ctx, [&] { return waiting == 2; });
    co_await groups[0].close();
  };
  co_await ur::when_all(
      test::fails(ur::with_timeout(ur::with_heap(groups[0], body), 10s), ur::errc::cancelled),
      test::fails(ur::with_heap(groups[1], body), ur::errc::closed), close());
}

TEST_CASE("a rank that computes while its credit is used up still learns who left the heap") {
  const auto life = [](ur::context& ctx, ur::group& world,
                       const test::rank_process& self) -> ur::task<> {
    auto body = [&self](ur::heap& heap) -> ur::task<> {
      const ur::symmetric<int> flag = co_await heap.allocate<int>(1);
      co_await heap.barrier();
      if (heap.rank() == 1) co_await ur::with_timeout(flood(heap, flag), 100ms);
      self.order();
      co_await ur::with_timeout(heap.wait_until(flag, ur::compare::not_equal, 0), 20s);
    };
    const ur::result<> outcome = co_await ur::attempt(ur::with_heap(world, body));
    self.report(outcome ? "ended" : outcome.error().what());
    co_await ctx.sleep(100s);
  };
  test::rank_processes ranks = test::start_ranks(test::rank_options(2), life);
  REQUIRE(test::contains(ranks[1]->next_report(), "timed out"));
  ranks[0]->give("go on");
  const std::string what = ranks[0]->next_report();
  INFO(what);
  CHECK(what.starts_with("rank 1 left the symmetric heap"));
}

ASYNC_TEST("puts that a failed heap never read use up no credit") {
  auto body = [](ur::group& world) -> ur::task<> {
    const auto put_many = [](ur::heap& heap) -> ur::task<> {
      const ur::symmetric<int> word = co_await heap.allocate<int>(1);
      co_await flood(heap, word);
    };
    const auto work = world.rank() == 0 ? +put_many : give_up;
    const ur::result<> outcome = co_await ur::attempt(ur::with_heap(world, work));
    CHECK_FALSE(outcome.has_value());
    if (world.rank() == 0) co_await test::check_credit(world.peer(1));
  };
  co_await test::on_ranks(ctx, 2, body);
}

ASYNC_TEST("a failed heap keeps no channel alive, though the peer never answers") {
  const std::vector<ur::join_options> options = test::rank_options(2);
  std::vector<ur::group> groups = co_await test::join_all(ctx, options);
  // Rank 1 makes the heap's group, and drops it instead of opening the heap.
  auto drop = [&]() -> ur::task<> { const ur::group copy = co_await groups[1].split(0); };
  co_await ur::when_all(test::fails(ur::with_heap(groups[0], give_up), ur::errc::closed), drop());
  groups.erase(groups.begin());
  co_await test::fails(ur::with_timeout(groups[0].peer(0).recv_value<int>(), 20s),
                       ur::errc::peer_lost);
}

ASYNC_TEST("a reply reaches its caller past an earlier call that has none") {
  const std::vector<ur::join_options> options = test::rank_options(2);
  std::vector<ur::group> groups = co_await test::join_all(ctx, options);
  ur::detail::heap_memory memory;
  ur::detail::signal changed;
  ur::detail::heap_link link(groups[0].peer(1), memory, changed);
  const ur::detail::heap_request nothing;
  const ur::detail::heap_reply second{2, 7};
  co_await groups[1].peer(0).send_value(second, ur::tag{1});
  const auto ended = co_await ur::when_any(link.call(nothing), link.call(nothing),
                                           link.collect_replies(), ctx.sleep(10s));
  CHECK(std::get<1>(ended).value_or(0) == 7);
}

TEST_CASE("when one rank cannot allocate, all are told and the heap stays usable") {
  const auto life = [](ur::context&, ur::group& world,
                       const test::rank_process& self) -> ur::task<> {
    auto body = [&self](ur::heap& heap) -> ur::task<> {
      if (heap.rank() == 1) limit_address_space(64 << 20);
      const auto large = co_await ur::attempt(heap.allocate<char>(128 << 20));
      self.report(large.code().message());
      const ur::symmetric<int> word = co_await heap.allocate<int>(1);
      co_await heap.fetch_add(word, 1, 1 - heap.rank());
    };
    co_await ur::with_heap(world, body);
    co_await world.close();
    self.report("done");
  };
  test::rank_processes ranks = test::start_ranks(test::rank_options(2), life);
  CHECK(ranks[0]->next_report() == std::error_code(ur::errc::limit_exceeded).message());
  CHECK(ranks[1]->next_report() == std::make_error_code(std::errc::not_enough_memory).message());
  for (const auto& rank : ranks) CHECK(rank->next_report() == "done");
}

TEST_CASE("ranks at a barrier of the heap name the rank that left, and not their neighbour") {
  test::cabled_hosts bed;
  if (!bed.make({"chain", "3"})) return;
  bed.start_along(3, [](ur::group& world, const test::rank_process& self) -> ur::task<> {
    auto body = [&self](ur::heap& heap) -> ur::task<> {
      const ur::symmetric<int> ready = co_await heap.allocate<int>(1);
      if (heap.rank() != 0) co_await heap.wait_until(ready, ur::compare::equal, 1);
      if (heap.rank() == 2) throw std::runtime_error("no luck");
      co_await ur::when_all(heap.barrier(), heap.fetch_add(ready, 1, heap.rank() + 1));
      self.report("passed");
    };
    co_await ur::with_heap(world, body);
  });
  CHECK(bed.ranks[0]->next_report() == "failed: rank 2 left the symmetric heap: no luck");
  CHECK(bed.ranks[1]->next_report() == "failed: rank 2 left the symmetric heap: no luck");
}

TEST_CASE("a killed rank ends a wait on the heap at the far end of a chain") {
  test::cabled_hosts bed;
  if (!bed.make({"chain", "3"})) return;
  bed.start_along(3, [](ur::group& world, const test::rank_process& self) -> ur::task<> {
    auto body = [&self](ur::heap& heap) -> ur::task<> {
      const ur::symmetric<int> flag = co_await heap.allocate<int>(1);
      if (heap.rank() != 1) co_await heap.fetch_add(flag, 1, 2 - heap.rank());
      self.report("reached");
      co_await heap.wait_until(flag, ur::compare::equal, 2);
    };
    co_await ur::with_heap(world, body);
  });
  bed.expect("reached");
  bed.ranks.pop_back();
  for (const auto& rank : bed.ranks) {
    const std::string what = rank->next_report();
    INFO(what);
    CHECK((what.starts_with("failed: ") && test::contains(what, "rank 2 (")));
  }
}
