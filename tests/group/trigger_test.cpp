// A thread stands in for the GPU: it touches only the data and the trigger's words.

#include <atomic>
#include <thread>
#include <vector>

#include "group/ranks.hpp"
#include "support/shared.hpp"

namespace {

/// A rank whose all-reduce is prepared, and whose own thread makes no further call.
struct triggered_rank {
  triggered_rank(const ur::join_options& options, std::size_t count)
      : world(ctx.run(ur::join(ctx, options))),
        data(ctx.allocate<std::uint32_t>(count)),
        running(ctx.start(world.all_reduce_on_trigger(data, ur::reduce::sum, words))) {}

  /// Asks for a run, and waits for it as a kernel would. Returns the trigger's `failure`.
  ur::errc request(std::size_t round) {
    std::ranges::copy(test::pattern_of(world.rank(), data.size(), round), data.begin());
    const std::uint64_t number = std::atomic_ref(words.requested).fetch_add(1) + 1;
    CHECK(test::becomes_true([&] { return std::atomic_ref(words.completed).load() >= number; }));
    return static_cast<ur::errc>(std::atomic_ref(words.failure).load());
  }

  bool holds_sum(std::size_t round) const {
    return std::ranges::equal(data, test::pattern_sum(world.size(), data.size(), round));
  }

  void leave() {
    ctx.run(world.barrier());
    ctx.run(world.close());
  }

  ur::context ctx{test::shared()};
  ur::group world;
  ur::region<std::uint32_t> data;
  ur::trigger words;
  ur::task_handle<> running;
};

template <class Body>
void on_rank_threads(int size, const std::string& lanes, Body body) {
  std::vector<std::jthread> ranks;
  for (const ur::join_options& own : test::rank_options(size, lanes)) ranks.emplace_back(body, own);
}

}  // namespace

TEST_CASE(
    "a trigger runs an all-reduce for each request, beside other collectives and after pauses") {
  for (const auto& [lanes, count] : {std::pair{"tcp", 2048}, std::pair{"shm", 100'000}}) {
    on_rank_threads(2, lanes, [count = count](const ur::join_options& options) {
      triggered_rank self(options, count);
      for (std::size_t round = 0; round < 8; ++round) {
        // Long enough for the loop to stop spinning.
        if (round == 4) std::this_thread::sleep_for(150ms);
        // The ranks start this on different sides of the run, and its size is the same.
        auto beside = test::check_all_reduce(self.world, count);
        ur::task_handle<> other;
        if (options.rank == 0) other = self.ctx.start(std::move(beside));
        CHECK(self.request(round) == ur::errc());
        CHECK(self.holds_sum(round));
        if (options.rank != 0) other = self.ctx.start(std::move(beside));  // NOLINT(*-after-move)
        other.get();
      }
      self.leave();
      test::throws([&] { self.running.get(); }, ur::errc::cancelled);
      CHECK(self.words.completed == ur::trigger::ended);
    });
  }
}

TEST_CASE("a trigger that ends releases the waiting side on every rank, and says why") {
  on_rank_threads(3, "tcp", [](const ur::join_options& options) {
    triggered_rank self(options, 16);
    CHECK(self.request(0) == ur::errc());
    self.ctx.run(self.world.barrier());
    if (options.rank == 1) {
      self.running.cancel();
      self.running.wait();
    }
    const ur::errc cause = options.rank == 1 ? ur::errc::cancelled : ur::errc::closed;
    CHECK(self.request(1) == cause);
    CHECK(self.request(2) == cause);
    test::throws([&] { self.running.get(); }, cause, options.rank == 1 ? "" : "rank 1");

    const auto reuse = [&] {
      self.ctx.run(self.world.all_reduce_on_trigger(self.data, ur::reduce::sum, self.words));
    };
    test::throws(reuse, ur::errc::invalid_argument, "use a new one");
    self.leave();
  });
}

TEST_CASE("triggers whose buffers differ fail on every rank") {
  on_rank_threads(2, "tcp", [](const ur::join_options& options) {
    triggered_rank self(options, options.rank == 0 ? 16 : 32);
    CHECK(self.request(0) == ur::errc::collective_mismatch);
    self.leave();
  });
}
