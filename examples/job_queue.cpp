// A plain thread feeds jobs to an event loop, which has a pool do the heavy part of each.

#include <cstdio>
#include <numeric>
#include <thread>
#include <vector>

#include <usbrdma/usbrdma.hpp>

namespace ur = usbrdma;

struct job {
  std::vector<int> tokens;
};

ur::task<long> serve(ur::task_queue<job>& jobs, ur::thread_pool& pool) {
  long total = 0;
  for (;;) {
    const std::optional<job> next = co_await jobs.pop();
    if (!next) co_return total;  // Closed and drained.
    total +=
        co_await pool.run([&] { return std::reduce(next->tokens.begin(), next->tokens.end()); });
  }
}

int main() {
  ur::context ctx;
  ur::thread_pool pool(2);
  ur::task_queue<job> jobs(16);

  const std::jthread front_end([&] {
    for (int i = 1; i <= 100; ++i) jobs.blocking_push(job{{i, i}}, ur::priority::bulk);
    jobs.blocking_push(job{{1}}, ur::priority::urgent);
    ctx.post([] { std::puts("every job is queued"); });
    jobs.close();
  });

  const long total = ctx.run(serve(jobs, pool));
  std::printf("the tokens add up to %ld\n", total);
  return total == 10101 ? 0 : 1;
}
