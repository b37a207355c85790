#include <pthread.h>

#include <memory>
#include <thread>
#include <vector>

#include <usbrdma/core/scope.hpp>
#include <usbrdma/core/shield.hpp>
#include <usbrdma/core/when.hpp>

#include "support/process.hpp"
#include "support/test.hpp"

namespace {

ur::task<int> at_once(int value) { co_return value; }

ur::task<int> after(ur::context& ctx, std::chrono::milliseconds delay, int value) {
  co_await ctx.sleep(delay);
  co_return value;
}

ur::task<> fail_after(ur::context& ctx, std::chrono::milliseconds delay) {
  co_await ctx.sleep(delay);
  throw ur::error(ur::errc::peer_lost, "the first cause");
}

/// Sleeps for ever, and counts its end.
ur::task<> until_stopped(ur::context& ctx, int& ended) {
  const ur::result<> slept = co_await ur::attempt(ctx.sleep(std::chrono::hours::max()));
  ++ended;
  slept.value();
}

}  // namespace

ASYNC_TEST("a task does nothing until it is awaited") {
  bool ran = false;
  const auto body = [&]() -> ur::task<std::unique_ptr<int>> {
    ran = true;
    co_return std::make_unique<int>(7);
  };
  ur::task<std::unique_ptr<int>> lazy = body();
  CHECK_FALSE(ran);
  const std::unique_ptr<int> value = co_await std::move(lazy);
  CHECK(*value == 7);
}

TEST_CASE("run returns the value or rethrows, and can be called again") {
  ur::context ctx;
  CHECK(ctx.run(after(ctx, 1ms, 3)) == 3);
  test::throws([&] { ctx.run(fail_after(ctx, 1ms)); }, ur::errc::peer_lost, "first cause");
  CHECK(ctx.run(at_once(4)) == 4);
}

ASYNC_TEST("run inside a task is refused") {
  test::throws([&] { return ctx.run(at_once(1)); }, ur::errc::invalid_argument, "co_await");
  co_return;
}

TEST_CASE("a million awaits that finish at once fit a 256 KiB stack") {
  static constexpr auto count = []() -> ur::task<long> {
    long sum = 0;
    for (int i = 0; i < 1'000'000; ++i) sum += co_await at_once(1);
    for (int i = 0; i < 100'000; ++i) co_await ur::when_all(at_once(1), at_once(2));
    co_return sum;
  };
  pthread_attr_t small;
  REQUIRE(::pthread_attr_init(&small) == 0);
  REQUIRE(::pthread_attr_setstacksize(&small, std::size_t{256} * 1024) == 0);
  long sum = 0;
  const auto entry = [](void* result) -> void* {
    ur::context ctx;
    *static_cast<long*>(result) = ctx.run(count());
    return nullptr;
  };
  pthread_t thread{};
  REQUIRE(::pthread_create(&thread, &small, entry, &sum) == 0);
  REQUIRE(::pthread_join(thread, nullptr) == 0);
  CHECK(::pthread_attr_destroy(&small) == 0);
  CHECK(sum == 1'000'000);
}

ASYNC_TEST("when_all yields every result in the order of its operands") {
  const auto mixed = co_await ur::when_all(after(ctx, 5ms, 1), ctx.sleep(1ms), at_once(3));
  CHECK(std::get<0>(mixed) == 1);
  CHECK(std::get<2>(mixed) == 3);

  std::vector<ur::task<int>> many;
  for (int i = 0; i < 4; ++i) many.push_back(after(ctx, 4ms - (i * 1ms), i));
  const std::vector<int> values = co_await ur::when_all(std::move(many));
  CHECK(values == std::vector{0, 1, 2, 3});
}

ASYNC_TEST("when_all stops and joins the others before it rethrows the first failure") {
  int ended = 0;
  co_await test::fails(
      ur::when_all(until_stopped(ctx, ended), fail_after(ctx, 1ms), until_stopped(ctx, ended)),
      ur::errc::peer_lost, "first cause");
  CHECK(ended == 2);
}

ASYNC_TEST("when_any waits for the losers and reports all that completed") {
  int ended = 0;
  const auto some = co_await ur::when_any(until_stopped(ctx, ended), at_once(1), at_once(2));
  CHECK(ended == 1);
  CHECK_FALSE(std::get<0>(some).has_value());
  CHECK(std::get<1>(some) == 1);
  CHECK(std::get<2>(some) == 2);
  co_await test::fails(ur::with_timeout(ur::when_any(ctx.sleep(1h), ctx.sleep(1h)), 1ms),
                       ur::errc::timed_out);
}

ASYNC_TEST("a scope joins its children and keeps their callables alive") {
  int sum = 0;
  const int result = co_await ur::with_scope([&](ur::scope& children) -> ur::task<int> {
    for (int i = 1; i <= 3; ++i) {
      children.spawn([&ctx, &sum, owned = std::make_unique<int>(i)]() -> ur::task<> {
        co_await ctx.sleep(2ms);
        sum += *owned;
      });
    }
    co_return 9;
  });
  CHECK(sum == 6);
  CHECK(result == 9);
}

ASYNC_TEST("a failing child stops its siblings and the body") {
  int ended = 0;
  const auto body = [&](ur::scope& children) -> ur::task<> {
    children.spawn(until_stopped(ctx, ended));
    children.spawn(fail_after(ctx, 1ms));
    co_await until_stopped(ctx, ended);
  };
  co_await test::fails(ur::with_scope(body), ur::errc::peer_lost, "first cause");
  CHECK(ended == 2);
}

ASYNC_TEST("request_stop ends the children quietly, and the body goes on") {
  int ended = 0;
  const int result = co_await ur::with_scope([&](ur::scope& children) -> ur::task<int> {
    children.spawn(until_stopped(ctx, ended));
    children.request_stop();
    co_return co_await after(ctx, 1ms, 5);
  });
  CHECK(ended == 1);
  CHECK(result == 5);
}

TEST_CASE("a stop from another thread reaches every descendant") {
  ur::context ctx;
  int ended = 0;
  const auto body = [&](ur::scope& children) -> ur::task<> {
    children.spawn(ur::with_timeout(until_stopped(ctx, ended), 1h));
    children.spawn(ur::when_all(until_stopped(ctx, ended), until_stopped(ctx, ended)));
    co_return;
  };
  std::stop_source stop;
  const std::jthread other([&] {
    std::this_thread::sleep_for(20ms);
    stop.request_stop();
  });
  test::throws([&] { ctx.run(ur::with_scope(body), stop.get_token()); }, ur::errc::cancelled);
  CHECK(ended == 3);
}

ASYNC_TEST("a timeout names the step, and a result that did arrive beats it") {
  co_await test::fails(ur::with_timeout(ctx.sleep(1h), 2ms), ur::errc::timed_out,
                       "sleep: timed out after 2 ms");
  const auto stubborn = [&]() -> ur::task<int> {
    co_await test::fails(ctx.sleep(1h), ur::errc::cancelled);
    co_return 8;
  };
  const int value = co_await ur::with_timeout(stubborn(), 1ms);
  CHECK(value == 8);
}

ASYNC_TEST("shielded work runs in a stopped task, which stays stopped") {
  const auto clean_up = [&]() -> ur::task<int> {
    co_await test::fails(ctx.sleep(1h), ur::errc::cancelled);
    const int value = co_await ur::shield(after(ctx, 1ms, 8));
    co_await test::fails(ur::shield(ur::with_timeout(ctx.sleep(1h), 1ms)), ur::errc::timed_out);
    co_await test::fails(ctx.sleep(1h), ur::errc::cancelled);
    co_return value;
  };
  const int value = co_await ur::with_timeout(clean_up(), 1ms);
  CHECK(value == 8);
}

TEST_CASE("destroying a frame with an operation in flight aborts") {
  test::child_process child([] {
    ::close(STDERR_FILENO);
    ur::context ctx;
    ur::detail::cancel_source stop;
    ur::detail::basic_promise parent{.env = {&ur::detail::loop_of(ctx), &stop}};
    auto awaiter = after(ctx, 1h, 0).operator co_await();
    awaiter.await_suspend(std::coroutine_handle<ur::detail::basic_promise>::from_promise(parent));
  });
  CHECK(child.wait() == 128 + SIGABRT);
}
