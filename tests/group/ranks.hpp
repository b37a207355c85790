// Groups for tests: all ranks in one context, or each in a process of its own.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <usbrdma/group/join.hpp>
#include <usbrdma/protocol/wire.hpp>

#include "support/process.hpp"
#include "support/test.hpp"

namespace test {

/// A loopback address that no other test, in this process or another, uses.
inline std::string fresh_coordinator() {
  static int count = 0;
  const int process = ::getpid();
  return ur::detail::concat("127.", 1 + ((process >> 16) % 128), ".", (process >> 8) & 255, ".",
                            process & 255, ":", 17'000 + (count++ % 2'000));
}

/// The options of every rank of a group on loopback.
inline std::vector<ur::join_options> rank_options(int size, const std::string& lanes = "") {
  std::vector<ur::join_options> all(static_cast<std::size_t>(size));
  const std::string coordinator = fresh_coordinator();
  for (int rank = 0; ur::join_options & options : all) {
    options.rank = rank++;
    options.size = size;
    options.coordinator = coordinator;
    options.timeout = 100s;
    options.channel.lanes = lanes;
    options.channel.connect_timeout = 100s;
  }
  return all;
}

inline ur::task<std::vector<ur::group>> join_all(ur::context& ctx,
                                                 const std::vector<ur::join_options>& options) {
  std::vector<ur::task<ur::group>> joins;
  joins.reserve(options.size());
  for (const ur::join_options& each : options) joins.push_back(ur::join(ctx, each));
  return ur::when_all(std::move(joins));
}

/// Runs `body(group)` for all `groups` at once.
template <class Body>
auto on_each(std::vector<ur::group>& groups, Body& body) {
  std::vector<decltype(body(groups[0]))> runs;
  runs.reserve(groups.size());
  for (ur::group& each : groups) runs.push_back(body(each));
  return ur::when_all(std::move(runs));
}

/// Forms a group in this context, runs `body(group)` on every rank, and closes the group.
template <class Body>
ur::task<> on_ranks(ur::context& ctx, int size, Body body, const char* lanes = "") {
  const std::vector<ur::join_options> options = rank_options(size, lanes);
  std::vector<ur::group> groups = co_await join_all(ctx, options);
  co_await on_each(groups, body);
  auto close = [](ur::group& world) { return world.close(); };
  co_await on_each(groups, close);
}

/// An assertion that also works in a child process.
inline void demand(bool holds, std::string_view what) {
  if (!holds) throw std::runtime_error(ur::detail::concat("not so: ", what));
}

/// A value that is unique to a rank and a position, as far as 32 bits allow.
inline std::uint32_t pattern(int rank, std::size_t index) {
  return static_cast<std::uint32_t>((index * 2'654'435'761U) + 1) *
         ((2U * static_cast<unsigned>(rank)) + 1);
}

inline std::vector<std::uint32_t> pattern_of(int rank, std::size_t count, std::size_t first = 0) {
  std::vector<std::uint32_t> values(count);
  std::uint32_t* const data = values.data();  // Unoptimised, every call in the loop counts.
  const std::uint32_t step = pattern(rank, 1) - pattern(rank, 0);
  std::uint32_t value = pattern(rank, first);
  for (std::size_t i = 0; i < count; ++i, value += step) data[i] = value;
  return values;
}

/// The sum of all ranks' patterns. The first N odd numbers add up to N squared.
inline std::vector<std::uint32_t> pattern_sum(int ranks, std::size_t count, std::size_t first = 0) {
  std::vector<std::uint32_t> values = pattern_of(0, count, first);
  std::uint32_t* const data = values.data();
  for (std::size_t i = 0; i < count; ++i) data[i] *= static_cast<unsigned>(ranks * ranks);
  return values;
}

inline ur::task<> check_all_reduce(ur::group& world, std::size_t count) {
  std::vector<std::uint32_t> data = pattern_of(world.rank(), count);
  co_await world.all_reduce(data, ur::reduce::sum);
  demand(data == pattern_sum(world.size(), count), ur::detail::concat("all_reduce of ", count));
}

/// Runs every collective on blocks of `count` elements, and throws unless all results are exact.
inline ur::task<> check_collectives(ur::group& world, std::size_t count) {
  const auto rank = static_cast<std::size_t>(world.rank());
  const auto size = static_cast<std::size_t>(world.size());
  const std::string where = ur::detail::concat(" of ", count, " on rank ", rank, " of ", size);
  co_await check_all_reduce(world, count);

  const std::vector<std::uint32_t> blocks = pattern_of(world.rank(), size * count);
  std::vector<std::uint32_t> one(count);
  co_await world.reduce_scatter(blocks, one, ur::reduce::sum);
  demand(one == pattern_sum(world.size(), count, rank * count), "reduce_scatter" + where);

  const auto holds_blocks = [&](const std::vector<std::uint32_t>& all, std::size_t first) {
    for (std::size_t from = 0; from < size; ++from) {
      const std::vector<std::uint32_t> block = pattern_of(static_cast<int>(from), count, first);
      if (!std::equal(block.begin(), block.end(), all.data() + (from * count))) return false;
    }
    return true;
  };
  std::vector<std::uint32_t> all(size * count);
  co_await world.all_gather(std::span(blocks).first(count), all);
  demand(holds_blocks(all, 0), "all_gather" + where);

  all.assign(all.size(), 0);
  co_await world.all_to_all(blocks, all);
  demand(holds_blocks(all, rank * count), "all_to_all" + where);

  const auto root = static_cast<int>(count % size);
  one = pattern_of(world.rank(), count);
  co_await world.broadcast(one, root);
  demand(one == pattern_of(root, count), "broadcast" + where);
  co_await world.barrier();
}

/// Checks that most of the channel's credit is free, or soon becomes so, by using it up.
inline ur::task<> check_credit(ur::channel& peer) {
  const std::vector<std::byte> unread(128 * ur::detail::limits::eager_block);
  std::size_t wanted = ur::detail::limits::eager_blocks / 128 * 3 / 4;
  // A send that finds no credit waits for its receive, even when credit comes back.
  for (int patience = 100; wanted > 0 && patience > 0; --patience) {
    for (; wanted > 0; --wanted) {
      const auto sent = co_await ur::attempt(ur::with_timeout(peer.send(unread), 100ms));
      if (!sent) break;
    }
  }
  CHECK(wanted == 0);
}

/// A rank in a process of its own, with a connection to the test in each direction.
class rank_process {
 public:
  using body = std::function<ur::task<>(ur::context&, const rank_process&)>;

  /// `prepare` runs in the child, before it has a context.
  explicit rank_process(const body& run, const std::function<void()>& prepare = {})
      : child_([&] {
          if (prepare) prepare();
          ur::context ctx;
          try {
            ctx.run(ur::with_timeout(run(ctx, *this), 200s));
          } catch (const std::exception& failure) {
            report(ur::detail::concat("failed: ", failure.what()));
          }
        }) {}

  /// In the child.
  void report(const std::string& line) const { reports_.put(line); }
  std::string order() const { return orders_.get(); }

  /// In the test.
  std::string next_report() const { return reports_.get(); }
  void give(const std::string& line) const { orders_.put(line); }
  void signal(int number) const { child_.signal(number); }
  int wait() { return child_.wait(); }

  std::chrono::nanoseconds cpu_time() const {
    clockid_t clock = 0;
    timespec time{};
    REQUIRE(::clock_getcpuclockid(child_.id(), &clock) == 0);
    REQUIRE(::clock_gettime(clock, &time) == 0);
    return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
  }

 private:
  line_pipe reports_;
  line_pipe orders_;
  child_process child_;
};

using rank_processes = std::vector<std::unique_ptr<rank_process>>;

/// Starts a process for each of `options`, which joins and runs `body(ctx, group, self)`.
template <class Body>
rank_processes start_ranks(const std::vector<ur::join_options>& options, const Body& body) {
  rank_processes ranks;
  for (const ur::join_options& each : options) {
    const auto life = [&](ur::context& ctx, const rank_process& self) -> ur::task<> {
      ur::group world = co_await ur::join(ctx, each);
      co_await body(ctx, world, self);
    };
    ranks.push_back(std::make_unique<rank_process>(life));
  }
  return ranks;
}

/// Reduces until rank 0 has been given `SIGUSR1`, or the group fails.
inline ur::task<> reduce_until_told(ur::group& world, const rank_process& self, std::size_t count) {
  static volatile std::sig_atomic_t told = 0;
  demand(std::signal(SIGUSR1, [](int) { told = 1; }) != SIG_ERR, "the handler is set");
  co_await check_all_reduce(world, count);
  self.report("running");
  for (std::array<int, 1> stop{}; stop[0] == 0;) {
    co_await check_all_reduce(world, count);
    stop[0] = told;
    co_await world.broadcast(stop, 0);
  }
}

inline bool contains(std::string_view text, std::string_view words) {
  return text.find(words) != std::string_view::npos;
}

}  // namespace test
