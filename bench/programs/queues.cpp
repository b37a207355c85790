// Items a second through mpmc_queue or one of its peers, as JSON.
//
// usage: queues QUEUE PAIRS SECONDS
//
// Every queue has the same capacity and carries 8-byte items, and consumers check each producer's
// order and the total. A thread whose call fails either spins or yields: both are run, for half the
// time each, and the queue is credited with whichever suits it.

#include <atomic_queue/atomic_queue.h>
#include <concurrentqueue/concurrentqueue.h>
#include <sched.h>
#include <tbb/concurrent_queue.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <latch>
#include <mutex>
#include <span>
#include <string_view>
#include <thread>
#include <vector>

#include <usbrdma/core/mpmc_queue.hpp>

namespace {

using item = std::uint64_t;
using items = std::span<item>;

constexpr std::size_t capacity = 8192;
constexpr std::size_t batch_size = 64;
constexpr unsigned max_producers = 4;

struct ours {
  static constexpr std::size_t batch = 1;
  usbrdma::mpmc_queue<item> queue{capacity};
  std::size_t push(unsigned /*thread*/, items in) { return queue.try_push(in[0]) ? 1 : 0; }
  std::size_t pop(unsigned /*thread*/, items out) {
    const auto got = queue.try_pop();
    if (!got) return 0;
    out[0] = *got;
    return 1;
  }
};

struct ours_batch {
  static constexpr std::size_t batch = batch_size;
  usbrdma::mpmc_queue<item> queue{capacity};
  std::size_t push(unsigned /*thread*/, items in) { return queue.try_push_batch(in); }
  std::size_t pop(unsigned /*thread*/, items out) { return queue.try_pop_batch(out); }
};

struct tbb_bounded {
  static constexpr std::size_t batch = 1;
  tbb::concurrent_bounded_queue<item> queue;
  tbb_bounded() { queue.set_capacity(capacity); }
  std::size_t push(unsigned /*thread*/, items in) { return queue.try_push(in[0]) ? 1 : 0; }
  std::size_t pop(unsigned /*thread*/, items out) { return queue.try_pop(out[0]) ? 1 : 0; }
};

struct atomic_ring {
  static constexpr std::size_t batch = 1;
  atomic_queue::AtomicQueueB<item> queue{capacity};
  std::size_t push(unsigned /*thread*/, items in) { return queue.try_push(in[0]) ? 1 : 0; }
  std::size_t pop(unsigned /*thread*/, items out) { return queue.try_pop(out[0]) ? 1 : 0; }
};

struct locked_ring {
  static constexpr std::size_t batch = 1;
  std::mutex mutex;
  std::size_t head = 0;
  std::size_t tail = 0;
  std::vector<item> slots = std::vector<item>(capacity);
  std::size_t push(unsigned /*thread*/, items in) {
    const std::lock_guard lock(mutex);
    if (tail - head == capacity) return 0;
    slots[tail++ % capacity] = in[0];
    return 1;
  }
  std::size_t pop(unsigned /*thread*/, items out) {
    const std::lock_guard lock(mutex);
    if (tail == head) return 0;
    out[0] = slots[head++ % capacity];
    return 1;
  }
};

/// With tokens, its fastest form. Each producer has a queue of its own, of the full capacity.
template <std::size_t Batch>
struct moody {
  static constexpr std::size_t batch = Batch;
  struct traits : moodycamel::ConcurrentQueueDefaultTraits {
    static constexpr std::size_t MAX_SUBQUEUE_SIZE = capacity;  // NOLINT(*-identifier-naming)
  };
  struct alignas(128) tokens {
    moodycamel::ProducerToken producer;
    moodycamel::ConsumerToken consumer;
  };
  moodycamel::ConcurrentQueue<item, traits> queue{capacity * max_producers};
  std::vector<tokens> threads;
  moody() {
    for (unsigned i = 0; i != max_producers; ++i) {
      threads.push_back({moodycamel::ProducerToken(queue), moodycamel::ConsumerToken(queue)});
    }
  }
  std::size_t push(unsigned thread, items in) {
    if (Batch == 1) return queue.enqueue(threads[thread].producer, in[0]) ? 1 : 0;
    return queue.enqueue_bulk(threads[thread].producer, in.data(), in.size()) ? in.size() : 0;
  }
  std::size_t pop(unsigned thread, items out) {
    if (Batch == 1) return queue.try_dequeue(threads[thread].consumer, out[0]) ? 1 : 0;
    return queue.try_dequeue_bulk(threads[thread].consumer, out.data(), out.size());
  }
};

enum class on_failure : std::uint8_t { spin, yield };

struct setup {
  unsigned pairs;
  on_failure policy;
  std::chrono::duration<double> length;
};

void wait(on_failure policy) {
  if (policy == on_failure::yield) {
    std::this_thread::yield();
  } else {
    atomic_queue::spin_loop_pause();
  }
}

void pin_to_nth_cpu(int n) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  for (int cpu = 0; cpu != CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed) || n-- != 0) continue;
    CPU_ZERO(&allowed);
    CPU_SET(cpu, &allowed);
    if (sched_setaffinity(0, sizeof allowed, &allowed) != 0) std::perror("sched_setaffinity");
    return;
  }
}

/// Millions of items a second. An item is its number, from 1, times `max_producers`, plus its
/// producer.
template <class Queue>
double measure(const setup& run) {
  Queue queue;
  alignas(128) std::atomic<bool> stop = false;
  alignas(128) std::atomic<unsigned> producing = run.pairs;
  alignas(128) std::atomic<std::uint64_t> pushed = 0;
  std::atomic<std::uint64_t> popped = 0;
  std::atomic<bool> disordered = false;
  std::latch ready(2 * run.pairs + 1);

  const auto produce = [&](unsigned thread) {
    if (run.pairs == 1) pin_to_nth_cpu(0);
    std::array<item, Queue::batch> buffer{};
    std::uint64_t total = 0;
    ready.arrive_and_wait();
    while (!stop.load(std::memory_order_relaxed)) {
      for (item& next : buffer) next = ++total * max_producers + thread;
      for (items rest = buffer; !rest.empty();) {
        const std::size_t count = queue.push(thread, rest);
        if (count == 0) wait(run.policy);
        rest = rest.subspan(count);
      }
    }
    pushed += total;
    --producing;
  };
  const auto consume = [&](unsigned thread) {
    if (run.pairs == 1) pin_to_nth_cpu(1);
    std::array<item, Queue::batch> buffer{};
    std::array<item, max_producers> last{};
    std::uint64_t total = 0;
    bool wrong = false;
    ready.arrive_and_wait();
    for (;;) {
      const bool ended = producing.load() == 0;
      const std::size_t count = queue.pop(thread, buffer);
      if (count == 0 && ended) break;
      if (count == 0) wait(run.policy);
      for (const item got : items(buffer).first(count)) {
        wrong |= got <= std::exchange(last[got % max_producers], got);
      }
      total += count;
    }
    popped += total;
    if (wrong) disordered = true;
  };

  std::vector<std::jthread> threads;
  for (unsigned thread = 0; thread != run.pairs; ++thread) {
    threads.emplace_back(produce, thread);
    threads.emplace_back(consume, thread);
  }
  ready.arrive_and_wait();
  const auto start = std::chrono::steady_clock::now();
  std::this_thread::sleep_for(run.length);
  stop = true;
  threads.clear();
  const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;

  // atomic_queue lets a preempted thread be lapped, so it does not promise this order.
  if (pushed != popped || (disordered && !std::is_same_v<Queue, atomic_ring>)) {
    std::fputs("queues: items were lost, doubled or reordered\n", stderr);
    std::exit(1);
  }
  return static_cast<double>(popped) / took.count();
}

struct contender {
  std::string_view name;
  double (*run)(const setup&);
};

constexpr std::array contenders{
    contender{"mpmc_queue", measure<ours>},
    contender{"tbb", measure<tbb_bounded>},
    contender{"atomic_queue", measure<atomic_ring>},
    contender{"mutex", measure<locked_ring>},
    contender{"moodycamel", measure<moody<1>>},
    contender{"mpmc_queue-batch", measure<ours_batch>},
    contender{"moodycamel-batch", measure<moody<batch_size>>},
};

}  // namespace

int main(int argc, char** argv) {
  const std::string_view name = argc == 4 ? argv[1] : "";
  const auto* chosen = std::ranges::find(contenders, name, &contender::name);
  const auto pairs = static_cast<unsigned>(argc == 4 ? std::atoi(argv[2]) : 0);
  const std::chrono::duration<double> half(argc == 4 ? std::atof(argv[3]) / 2 : 0);
  if (chosen == contenders.end() || pairs < 1 || pairs > max_producers || half.count() <= 0) {
    std::fputs("usage: queues QUEUE PAIRS SECONDS, with 1 to 4 pairs of threads\n", stderr);
    return 2;
  }
  const double spinning = chosen->run({pairs, on_failure::spin, half});
  const double yielding = chosen->run({pairs, on_failure::yield, half});
  std::printf("{\"millions_per_second\": %.2f}\n", std::max(spinning, yielding));
}
