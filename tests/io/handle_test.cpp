#include <atomic>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <memory>
#include <thread>
#include <vector>

#include <usbrdma/core/scope.hpp>
#include <usbrdma/core/shield.hpp>
#include <usbrdma/io/oneshot.hpp>
#include <usbrdma/io/thread_pool.hpp>

#include "support/process.hpp"
#include "support/shared.hpp"

namespace {

ur::task<std::unique_ptr<int>> boxed_after(ur::context& ctx, std::chrono::milliseconds time,
                                           int value) {
  co_await ctx.sleep(time);
  co_return std::make_unique<int>(value);
}

/// Once it is cancelled, it needs the loop for a while longer.
ur::task<> slow_to_stop(ur::context& ctx, bool& cleaned_up) {
  const ur::result<> outcome = co_await ur::attempt(ctx.sleep(1h));
  co_await ur::shield(ctx.sleep(5ms));
  cleaned_up = true;
  outcome.value();
}

ur::task<> note_thread(ur::context& ctx, std::thread::id& resumed_on) {
  co_await ctx.sleep(0s);
  resumed_on = std::this_thread::get_id();
}

ur::task<> call_inside(ur::context& ctx, const std::function<void()>& function) {
  co_await ctx.sleep(0s);
  function();
}

/// How often the other threads of this process have gone to sleep.
long sleeps_of_other_threads() {
  long total = 0;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    if (thread.path().filename() == std::to_string(::gettid())) continue;
    std::ifstream status(thread.path() / "status");
    long count = 0;
    for (std::string word; status >> word;) {
      if (word == "voluntary_ctxt_switches:" && status >> count) total += count;
    }
  }
  return total;
}

}  // namespace

TEST_CASE("a handle tests, waits, yields its value once, and calls back") {
  ur::context ctx(test::plain_or_shared());
  ur::oneshot<int> answer;
  const auto setter = answer.make_setter();
  ur::task_handle<int> pending = ctx.start(answer.wait());
  int calls = 0;
  pending.on_done([&] { ++calls; });
  CHECK(!pending.test());
  CHECK(!pending.wait_for(2ms));
  setter.set_value(7);
  CHECK(test::becomes_true([&] { return pending.test(); }));
  CHECK(calls == 1);
  pending.on_done([&] { ++calls; });
  CHECK(calls == 2);
  CHECK(pending.get() == 7);
  test::throws([&] { return pending.get(); }, ur::errc::invalid_argument, "has been taken");

  auto boxed = ctx.start(boxed_after(ctx, 1ms, 8));
  CHECK(boxed.wait_for(std::chrono::hours::max()));
  const auto moved = std::move(boxed);
  CHECK((moved.valid() && !ur::task_handle<>().valid()));
  CHECK(*ctx.run(boxed_after(ctx, 1ms, 9)) == 9);
}

TEST_CASE("cancelling a handle stops its task, and destroying one also waits for the clean-up") {
  ur::context ctx(test::plain_or_shared());
  bool cleaned_up = false;
  auto handle = ctx.start(slow_to_stop(ctx, cleaned_up));
  handle.cancel();
  test::throws([&] { handle.get(); }, ur::errc::cancelled);
  CHECK(std::exchange(cleaned_up, false));

  handle = ctx.start(slow_to_stop(ctx, cleaned_up));
  handle = {};
  CHECK(cleaned_up);
}

TEST_CASE("a callback may take the value, destroy its handle and start the next task") {
  ur::context ctx(test::plain_or_shared());
  ur::oneshot<> go;
  ur::oneshot<int> chained;
  ur::task_handle<std::unique_ptr<int>> second;
  auto first = ctx.start(go.wait());
  first.on_done([&, setter = chained.make_setter()] {
    first.get();
    first = {};
    second = ctx.start(boxed_after(ctx, 1ms, 5));
    second.on_done([&, setter] { setter.set_value(*second.get()); });
  });
  go.make_setter().set_value();
  CHECK(ctx.run(chained.wait()) == 5);
}

TEST_CASE("a callback may destroy a handle that is being waited for, and goes with its handle") {
  ur::context ctx;
  auto awaited = ctx.start(boxed_after(ctx, 1ms, 4));
  ur::task_handle<std::unique_ptr<int>> next;
  awaited.on_done([&] {
    awaited = {};
    next = ctx.start(boxed_after(ctx, 1h, 5));
  });
  CHECK(*awaited.get() == 4);
  CHECK(!awaited.valid());

  const auto calls = std::make_shared<int>(0);
  next.on_done([calls] { ++*calls; });
  next = {};
  CHECK((*calls == 0 && calls.use_count() == 1));
}

TEST_CASE("a plain function can start and stop the children of a scope") {
  ur::context ctx(test::plain_or_shared());
  ur::scope* children = nullptr;
  auto publish = [&](ur::scope& own) -> ur::task<> {
    own.spawn(ctx.sleep(1h));
    children = &own;
    co_return;
  };
  auto whole = ctx.start(ur::with_scope(publish));
  bool cleaned_up = false;
  children->spawn(slow_to_stop(ctx, cleaned_up));
  CHECK(!whole.wait_for(10ms));
  children->request_stop();
  whole.get();
  CHECK(cleaned_up);
}

TEST_CASE("a second thread cannot run a plain context") {
  ur::context ctx;
  ur::thread_pool pool(1);
  const auto intrude = [&ctx] { ctx.run(ctx.sleep(0s)); };
  test::throws([&] { ctx.run(pool.run(intrude)); }, ur::errc::invalid_argument, "inside a task");
}

TEST_CASE("a wait from inside the loop's own task is an error, and moves nothing") {
  ur::context ctx(test::plain_or_shared());
  auto pending = ctx.start(ctx.sleep(1h));
  std::thread::id ran_on;
  const std::function<void()> misuse = [&] {
    const auto refused = ur::errc::invalid_argument;
    test::throws([&] { pending.wait(); }, refused, "use co_await");
    test::throws([&] { pending.get(); }, refused, "use co_await");
    test::throws([&] { return pending.wait_for(1s); }, refused, "use co_await");
    test::throws([&] { ctx.run(note_thread(ctx, ran_on)); }, refused, "use co_await");
    test::throws([&] { return ctx.poll(); }, refused, "use co_await");
    CHECK(!pending.test());
  };
  ctx.run(call_inside(ctx, misuse));
  CHECK(ran_on == std::thread::id());
  CHECK(!pending.test());
}

TEST_CASE("dropping an unfinished handle inside the loop, or after its context, aborts") {
  CHECK(test::aborts_with("cannot wait", [] {
    ur::context ctx;
    ctx.run(call_inside(ctx, [&] { const auto dropped = ctx.start(ctx.sleep(1h)); }));
  }));
  CHECK(test::aborts_with("or handles", [] {
    ur::task_handle<> outlives;
    ur::context ctx;
    outlives = ctx.start(ctx.sleep(1h));
  }));
}

TEST_CASE("a shared context goes on while nobody calls it, and a waiter runs the loop itself") {
  ur::context ctx(test::shared());
  std::atomic<bool> ended = false;
  std::thread::id resumed_on;
  auto unattended = ctx.start(note_thread(ctx, resumed_on));
  unattended.on_done([&] { ended = true; });
  REQUIRE(test::becomes_true([&] { return ended.load(); }));
  CHECK(resumed_on != std::this_thread::get_id());

  for (int round = 0; round < 100; ++round) {
    ctx.run(note_thread(ctx, resumed_on));
    // The standby thread may be on its way to the lock, but it makes no pass beside a waiter.
    REQUIRE(resumed_on == std::this_thread::get_id());
  }

  // A posted function needs no handle and no caller either.
  ended = false;
  ctx.post([&] { ended = true; });
  CHECK(test::becomes_true([&] { return ended.load(); }));
}

TEST_CASE("the standby thread sleeps through a busy caller's tasks, and when all is idle") {
  ur::context ctx(test::shared());
  // It does wake whenever a loaded machine takes the caller off its processor, so one round in
  // which it did not is enough. An alarm that nobody postponed would ring in every round.
  CHECK(test::becomes_true([&] {
    const long before = sleeps_of_other_threads();
    const auto end = std::chrono::steady_clock::now() + 12ms;
    while (std::chrono::steady_clock::now() < end) ctx.run(ctx.sleep(0s));
    return sleeps_of_other_threads() == before;
  }));

  auto pending = ctx.start(ctx.sleep(1h));
  std::this_thread::sleep_for(50ms);
  const long asleep = sleeps_of_other_threads();
  const std::clock_t processor_time = std::clock();
  std::this_thread::sleep_for(300ms);
  CHECK(std::clock() - processor_time < CLOCKS_PER_SEC / 20);
  CHECK(sleeps_of_other_threads() - asleep < 10);
}

TEST_CASE("a thread that sleeps in a shared loop hears of another's timers and cancellations") {
  ur::context ctx(test::shared());
  auto endless = ctx.start(ctx.sleep(1h));
  std::vector<std::jthread> waiters;
  while (waiters.size() < 3) waiters.emplace_back([&] { endless.wait(); });
  for (int i = 0; i < 20; ++i) CHECK(*ctx.run(boxed_after(ctx, 1ms, i)) == i);
  CHECK(!endless.wait_for(1ms));
  endless.cancel();
  waiters.clear();
  test::throws([&] { endless.get(); }, ur::errc::cancelled);
}

TEST_CASE("a shared context refuses io_uring, another loop's wait and a forked child") {
  ur::context_options options = test::shared();
  options.backend = ur::io_backend::io_uring;
  test::throws([&] { const ur::context refused(options); }, ur::errc::invalid_argument, "shared");
  ur::context ctx(test::shared());
  CHECK(ctx.backend() == ur::io_backend::epoll);
  test::throws([&] { return ctx.prepare_wait(); }, ur::errc::invalid_argument, "plain context");
  CHECK(test::aborts_with("a forked child", [&] { ctx.run(ctx.sleep(1ms)); }));
  ctx.run(ctx.sleep(1ms));
}
