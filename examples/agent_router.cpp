// Rank 0 routes jobs to workers on the other ranks. Urgent jobs overtake the bulk ones, and the job
// of a worker that dies goes back into the queue.
//
//   usbrdma run -n 4 --keep-going -- agent_router [RANK...]
//
// Each RANK kills itself in the middle of its first job.

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include <usbrdma/usbrdma.hpp>

namespace ur = usbrdma;
using namespace std::chrono_literals;

namespace {

using steady = std::chrono::steady_clock;

constexpr std::uint32_t bulk_jobs = 100;
constexpr std::uint32_t urgent_jobs = 10;
constexpr std::uint32_t no_more_jobs = UINT32_MAX;

struct job {
  std::uint32_t id;
  ur::priority priority;
  steady::time_point submitted;
};

/// Stands for a model's answer to a prompt.
std::uint64_t answer_to(std::uint32_t id) { return std::uint64_t{id} * id + 1; }

ur::task<> work(ur::context& ctx, ur::channel& router, bool doomed) {
  for (;;) {
    const auto id = co_await router.recv_value<std::uint32_t>();
    if (id == no_more_jobs) co_return;
    co_await ctx.sleep(4ms);
    if (doomed) std::raise(SIGKILL);
    co_await router.send_value(answer_to(id));
  }
}

class router {
 public:
  router(ur::context& ctx, ur::group& world) : ctx_(ctx), world_(world) {}

  ur::task<> run() {
    std::vector<ur::task<>> tasks;
    for (int rank = 1; rank < world_.size(); ++rank) {
      if (world_.topology().linked(0, rank)) tasks.push_back(feed(rank));
    }
    workers_ = tasks.size();
    if (workers_ == 0) throw std::runtime_error("there is no worker: start at least two ranks");
    tasks.push_back(submit(0, bulk_jobs, ur::priority::bulk, 0ms));
    tasks.push_back(submit(bulk_jobs, urgent_jobs, ur::priority::urgent, 5ms));
    co_await ur::when_all(std::move(tasks));

    std::printf("%u jobs answered, %d requeued\n", answered_, requeued_);
    std::printf("mean wait in the queue: urgent %.1f ms, bulk %.1f ms\n",
                urgent_wait_.count() / urgent_jobs, bulk_wait_.count() / bulk_jobs);
  }

 private:
  using milliseconds = std::chrono::duration<double, std::milli>;

  ur::task<> submit(std::uint32_t first, std::uint32_t count, ur::priority priority,
                    std::chrono::milliseconds pause) {
    for (std::uint32_t id = first; id < first + count; ++id) {
      co_await ctx_.sleep(pause);
      const job next{id, priority, steady::now()};
      co_await queue_.push(next, priority);
    }
  }

  /// Keeps one worker busy, until the jobs or the worker are finished.
  ur::task<> feed(int rank) {
    ur::channel& worker = world_.peer(rank);
    for (;;) {
      const std::optional<job> next = co_await queue_.pop();
      if (!next) break;
      const milliseconds wait = steady::now() - next->submitted;
      const ur::result<std::uint64_t> answer = co_await ur::attempt(ask(worker, *next));
      if (answer.code() != ur::errc::peer_lost) {
        record(*next, answer.value(), wait);
        continue;
      }
      if (--workers_ == 0) throw std::runtime_error("every worker has died");
      std::printf("requeuing job %u: %s\n", next->id, answer.error().what());
      ++requeued_;
      co_await queue_.push(*next, next->priority);
      co_return;
    }
    // A worker that dies now has nothing of ours.
    const ur::result<> dismissed = co_await ur::attempt(worker.send_value(no_more_jobs));
    if (dismissed.code() != ur::errc::peer_lost) dismissed.value();
  }

  static ur::task<std::uint64_t> ask(ur::channel& worker, job what) {
    co_await worker.send_value(what.id, ur::tag{0}, what.priority);
    co_return co_await worker.recv_value<std::uint64_t>();
  }

  void record(const job& done, std::uint64_t answer, milliseconds wait) {
    if (answer != answer_to(done.id) || seen_[done.id]) {
      throw std::runtime_error("job " + std::to_string(done.id) + " has a wrong or second answer");
    }
    seen_[done.id] = true;
    (done.priority == ur::priority::urgent ? urgent_wait_ : bulk_wait_) += wait;
    if (++answered_ == seen_.size()) queue_.close();
  }

  ur::context& ctx_;
  ur::group& world_;
  ur::task_queue<job> queue_{64};
  std::vector<bool> seen_ = std::vector<bool>(bulk_jobs + urgent_jobs);
  std::size_t workers_ = 0;
  std::uint32_t answered_ = 0;
  int requeued_ = 0;
  milliseconds urgent_wait_{};
  milliseconds bulk_wait_{};
};

ur::task<> route_or_work(ur::context& ctx, const std::vector<std::string>& doomed) {
  ur::group world = co_await ur::join(ctx);
  if (world.rank() == 0) {
    router jobs(ctx, world);
    co_await jobs.run();
  } else if (world.topology().linked(0, world.rank())) {
    co_await work(ctx, world.peer(0), std::ranges::count(doomed, std::to_string(world.rank())) > 0);
  }
  co_await world.close();
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> doomed(argv + 1, argv + argc);
  ur::context ctx;
  ctx.run(route_or_work(ctx, doomed));
} catch (const std::exception& failure) {
  std::fprintf(stderr, "agent_router: %s\n", failure.what());
  return 1;
}
