#include <memory>
#include <stdexcept>
#include <thread>
#include <vector>

#include <usbrdma/core/detail/signal.hpp>

#include "support/test.hpp"

ASYNC_TEST("calls that are posted from other threads run on the context's, in order") {
  constexpr int each = 2000;
  const std::thread::id home = std::this_thread::get_id();
  std::array<int, 3> next{};
  int finished = 0;
  bool wrong = false;
  ur::detail::signal progress;
  std::vector<std::jthread> posters;
  posters.reserve(next.size());
  for (int& expected : next) {
    posters.emplace_back([&, counter = &expected] {
      for (int number = 0; number != each; ++number) {
        ctx.post([&, counter, box = std::make_unique<int>(number)] {
          wrong |= *box != (*counter)++ || std::this_thread::get_id() != home;
          if (*counter == each && ++finished == 3) progress.notify_all();
        });
      }
    });
  }
  co_await progress.wait();
  CHECK_FALSE(wrong);
}

TEST_CASE("a posted call runs before its context ends, and its exception is logged") {
  std::string logged;
  ur::set_log_sink([&](ur::log_level, std::string_view line) { logged = line; });
  bool ran = false;
  {
    ur::context ctx;
    ctx.post([] { throw 7; });  // NOLINT(hicpp-exception-baseclass)
    ctx.post([] { throw std::runtime_error("no luck"); });
    ctx.post([&] { ran = true; });
    CHECK_FALSE(ran);
  }
  ur::set_log_sink({});
  CHECK(ran);
  CHECK(logged.ends_with("no luck"));
}

// Under ThreadSanitizer this also checks the rings that get each other's addresses.
TEST_CASE("several threads make, run and destroy contexts at once") {
  std::array<int, 4> rounds{};
  {
    std::vector<std::jthread> threads;
    threads.reserve(rounds.size());
    for (int& done : rounds) {
      threads.emplace_back([&done] {
        for (int round = 0; round != 50; ++round) {
          ur::context ctx;
          ctx.post([&done] { ++done; });
          ctx.run(ctx.sleep(100us));
        }
      });
    }
  }
  CHECK((rounds == std::array{50, 50, 50, 50}));
}
