#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <coroutine>
#include <memory>
#include <stdexcept>
#include <thread>

#include <usbrdma/core/when.hpp>
#include <usbrdma/io/oneshot.hpp>
#include <usbrdma/io/socket.hpp>

#include "support/process.hpp"
#include "support/shared.hpp"

namespace {

using ur::detail::descriptor;

/// A program's own epoll loop, with a context inside it.
class outer_loop {
 public:
  explicit outer_loop(ur::context& ctx) : ctx_(&ctx), epoll_(::epoll_create1(EPOLL_CLOEXEC)) {
    epoll_event event{.events = EPOLLIN, .data = {}};
    REQUIRE(::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, ctx.native_handle(), &event) == 0);
  }

  /// Polls until the context has nothing to do for a minute.
  void settle() {
    for (int passes = 0; passes < 1000; ++passes) {
      ctx_->poll();
      if (ctx_->prepare_wait() > std::chrono::steady_clock::now() + 1min && !woken(0ms)) return;
    }
    FAIL("the context never became idle");
  }

  /// Returns how often it waited.
  int run_until(const bool& done) {
    for (int waits = 0; waits < 1000; ++waits) {
      ctx_->poll();
      if (done) return waits;
      const auto left = ctx_->prepare_wait() - std::chrono::steady_clock::now();
      const auto limit = std::chrono::ceil<std::chrono::milliseconds>(left);
      REQUIRE((woken(std::clamp(limit, 0ms, 60'000ms)) || limit < 1min));
    }
    FAIL("the outer loop spins");
    return 0;
  }

  bool woken(std::chrono::milliseconds limit) {
    for (epoll_event event{};;) {
      const int count = ::epoll_wait(epoll_.get(), &event, 1, static_cast<int>(limit.count()));
      if (count >= 0 || errno != EINTR) return count == 1;
    }
  }

 private:
  ur::context* ctx_;
  descriptor epoll_;
};

std::array<descriptor, 2> connected_descriptors() {
  std::array<int, 2> ends{};
  REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()) == 0);
  return {descriptor(ends[0]), descriptor(ends[1])};
}

/// Another library's awaiter, which has `resume` called on a thread of its own.
template <class Resume>
struct on_another_thread {
  bool await_ready() const noexcept { return false; }
  void await_suspend(std::coroutine_handle<> task) const { *thread = std::jthread(resume, task); }
  void await_resume() const noexcept {}

  std::jthread* thread;
  Resume resume;
};

template <class Resume>
ur::task<> await_foreign(ur::context& ctx, std::jthread& thread, Resume resume, bool then_sleep) {
  const on_another_thread<Resume> awaiter{&thread, resume};
  co_await awaiter;
  if (then_sleep) co_await ctx.sleep(1ms);
}

}  // namespace

TEST_CASE("inside another loop, a context wakes it for timers, descriptors and other threads") {
  ur::context ctx;
  outer_loop outer(ctx);
  const auto ends = connected_descriptors();
  ur::oneshot<> from_thread;
  const auto run = [&](const ur::task_handle<>& handle) {
    bool done = false;
    handle.on_done([&] { done = true; });
    CHECK(outer.run_until(done) < 20);
  };
  run(ctx.start(ctx.sleep(30ms)));

  const auto reading = ctx.start(ctx.readable(ends[0].get()));
  const auto waiting = ctx.start(from_thread.wait());
  outer.settle();
  const std::jthread other([&, setter = from_thread.make_setter()] {
    std::this_thread::sleep_for(20ms);
    CHECK(::write(ends[1].get(), "x", 1) == 1);
    std::this_thread::sleep_for(20ms);
    setter.set_value();
  });
  run(reading);
  run(waiting);
}

TEST_CASE("a call that another loop makes while it waits for a context ends that wait") {
  ur::context ctx;
  outer_loop outer(ctx);
  ur::acceptor listening(ctx, "127.0.0.1:0");
  outer.settle();
  auto accepting = ctx.start(listening.accept());
  CHECK(outer.woken(10s));

  outer.settle();
  ctx.run(ctx.sleep(1ms));
  CHECK(outer.woken(10s));

  outer.settle();
  listening.close();
  CHECK(outer.woken(10s));
  test::throws([&] { return accepting.get(); }, ur::errc::cancelled);
}

ASYNC_TEST("any open descriptor can be awaited, by several tasks, in either direction") {
  auto ends = connected_descriptors();
  const int own = ends[0].get();
  const std::ptrdiff_t open_before = test::open_descriptors();
  co_await test::fails(ur::with_timeout(ctx.readable(own), 5ms), ur::errc::timed_out, "readable");
  co_await ctx.writable(own);

  std::array<char, 4096> block{};
  while (::write(own, block.data(), block.size()) > 0) continue;
  co_await test::fails(ur::with_timeout(ctx.writable(own), 5ms), ur::errc::timed_out, "writable");
  ctx.post([&] {
    while (::read(ends[1].get(), block.data(), block.size()) > 0) continue;
    CHECK(::write(ends[1].get(), "x", 1) == 1);
  });
  co_await ur::when_all(ctx.readable(own), ctx.readable(own), ctx.writable(own));
  CHECK(::read(own, block.data(), block.size()) == 1);
  CHECK(test::open_descriptors() == open_before);

  ctx.post([&] { ends[1] = {}; });
  co_await ctx.readable(own);
  CHECK(::read(own, block.data(), block.size()) == 0);

  const descriptor regular(::open(SOURCE_ROOT "/LICENSE", O_RDONLY | O_CLOEXEC));
  co_await ctx.readable(regular.get());
  co_await test::fails(ctx.readable(ctx.native_handle()), ur::errc::invalid_argument, "its own");
  co_await test::fails(ctx.readable(-1), ur::errc::invalid_argument, "is not open");
  co_await test::fails(ctx.writable(1'000'000), ur::errc::invalid_argument, "is not open");
}

ASYNC_TEST("a oneshot yields the first result that is set, and a cancelled wait loses nothing") {
  ur::oneshot<std::unique_ptr<int>> boxed;
  const auto setter = boxed.make_setter();
  test::throws([&] { return boxed.make_setter(); }, ur::errc::invalid_argument, "Copy that one");
  co_await test::fails(ur::with_timeout(boxed.wait(), 2ms), ur::errc::timed_out, "oneshot");
  std::atomic<int> winner = 0;
  const auto race = [&winner, setter](int value) {
    if (setter.set_value(std::make_unique<int>(value))) winner += value;
  };
  std::array racers{std::jthread(race, 1), std::jthread(race, 2)};
  const std::unique_ptr<int> value = co_await boxed.wait();
  for (std::jthread& racer : racers) racer.join();
  CHECK(*value == winner);
  co_await test::fails(boxed.wait(), ur::errc::closed, "has been taken");

  ur::oneshot<> failing;
  failing.make_setter().set_exception(std::make_exception_ptr(ur::error(ur::errc::no_lane, "no")));
  co_await test::fails(failing.wait(), ur::errc::no_lane);

  ur::oneshot<int> forgotten;
  ctx.post([unused = forgotten.make_setter()] {});
  co_await test::fails(forgotten.wait(), ur::errc::closed, "destroyed unused");

  CHECK(ur::oneshot<int>().make_setter().set_value(1));
}

TEST_CASE("a foreign awaiter works through post, and aborts with a message on another thread") {
  for (const bool then_sleep : {false, true}) {
    for (const bool in_child : {false, true}) {
      CHECK(test::aborts_with("a foreign awaiter", [&] {
        ur::context ctx;
        std::jthread thread;
        std::atomic<bool> suspended = false;
        ctx.post([&] { suspended = true; });
        const auto directly = [&](std::coroutine_handle<> task) {
          if (test::becomes_true([&] { return suspended.load(); })) task.resume();
        };
        ur::task<> work = await_foreign(ctx, thread, directly, then_sleep);
        if (in_child) {
          ctx.run(ur::when_all(std::move(work), ctx.sleep(1h)));
        } else {
          ctx.run(std::move(work));
        }
      }));
    }
  }
  ur::context ctx;
  std::jthread thread;
  const auto by_post = [&ctx](std::coroutine_handle<> task) { ctx.post(task); };
  ctx.run(await_foreign(ctx, thread, by_post, true));
}
