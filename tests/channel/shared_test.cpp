// Plain threads use channels on shared contexts, with no coroutine of their own.

#include <atomic>
#include <random>
#include <thread>
#include <vector>

#include "channel/allocations.hpp"
#include "support/channels.hpp"
#include "support/shared.hpp"

namespace {

constexpr std::size_t callers = 3;
constexpr std::size_t most_words = 40'000;
constexpr ur::tag silent_tag{999};

struct host_end {
  ur::context ctx{test::shared()};
  std::optional<ur::channel> peer;
};

/// Waits for `handle` in one of the ways that a program might, and may cancel it. Yields its value,
/// or 1 if it has none, and nothing if it was cancelled.
template <class T>
std::optional<std::size_t> finish_somehow(ur::task_handle<T> handle, std::mt19937& random) {
  const std::chrono::microseconds moment(random() % 1500);
  switch (random() % 5) {
    case 0: std::this_thread::sleep_for(moment); break;
    case 1: static_cast<void>(handle.wait_for(moment)); break;
    case 2:
      for (int tests = 0; tests < 50 && !handle.test(); ++tests) continue;
      break;
    default: break;
  }
  if (random() % 4 == 0) handle.cancel();
  REQUIRE(handle.wait_for(100s));
  try {
    if constexpr (std::is_void_v<T>) {
      handle.get();
      return 1;
    } else {
      return handle.get();
    }
  } catch (const ur::error& failure) {
    REQUIRE_MESSAGE((failure.code() == ur::errc::cancelled), failure.what());
    return std::nullopt;
  }
}

/// What a thread does between two messages. All of it touches the loop.
void meddle(host_end& own, std::mt19937& random) {
  switch (random() % 8) {
    case 0: CHECK(!own.peer->lanes().empty()); break;
    case 1: {
      std::array<std::byte, 1> never{};
      const auto dropped = own.ctx.start(own.peer->recv(never, silent_tag));
      break;
    }
    case 2: {
      auto memory = own.ctx.allocate<std::byte>(64);
      const auto grant = own.peer->expose(memory, ur::access::write);
      if (random() % 2 == 0) memory = {};
      break;
    }
    case 3: own.ctx.poll(); break;
    default: break;
  }
}

/// Sends numbered messages until `stop`, and then an empty one. A cancelled send arrives whole or
/// never, so the next has a new number.
void send_at_random(host_end& own, ur::tag label, std::mt19937 random,
                    const std::atomic<bool>& stop, std::vector<std::uint32_t>& completed) {
  std::vector<std::uint32_t> words(most_words);
  for (std::uint32_t number = 0; !stop; ++number) {
    const std::span message =
        std::span(words).first(1 + (random() % (most_words >> random() % 12)));
    message[0] = number;
    test::fill(message.subspan(1), number);
    if (finish_somehow(own.ctx.start(own.peer->send(message, label)), random))
      completed.push_back(number);
    meddle(own, random);
  }
  own.ctx.run(own.peer->send(std::span(words).first(0), label));
}

void receive_at_random(host_end& own, ur::tag label, std::mt19937 random,
                       std::atomic<std::size_t>& count, std::vector<std::uint32_t>& arrived) {
  for (std::vector<std::uint32_t> words(most_words);; meddle(own, random)) {
    const auto length = finish_somehow(own.ctx.start(own.peer->recv(words, label)), random);
    if (!length) continue;
    if (*length == 0) return;
    CHECK(test::holds(std::span(words).subspan(1, *length - 1), words[0]));
    CHECK((arrived.empty() || arrived.back() < words[0]));
    arrived.push_back(words[0]);
    ++count;
  }
}

/// Runs `body` on a thread that is in a test host, as are the threads that it starts.
template <class Body>
std::jthread in_host(const test::hosts& bed, int host, Body body) {
  return std::jthread([&bed, host, body] {
    bed.enter(host);
    body();
  });
}

}  // namespace

TEST_CASE("threads that call in at random, and cancel, lose nothing while cables fail") {
  if (!test::hosts::available()) return;
  std::mt19937 random(test::seed());
  const test::hosts bed("up 1gbit 1gbit 1gbit");
  std::array<std::optional<host_end>, 2> ends;
  std::optional<ur::listener> listening;
  in_host(bed, 1, [&] { listening = ur::listen(ends[1].emplace().ctx, "0.0.0.0:7471"); }).join();
  in_host(bed, 0, [&] {
    ur::context& ctx = ends[0].emplace().ctx;
    ends[0]->peer = ctx.run(ur::connect(ctx, "10.88.0.2:7471"));
  }).join();
  in_host(bed, 1, [&] { ends[1]->peer = ends[1]->ctx.run(listening->accept()); }).join();

  std::atomic<bool> stop = false;
  std::array<std::atomic<std::size_t>, callers> counts{};
  std::array<std::vector<std::uint32_t>, callers> completed;
  std::array<std::vector<std::uint32_t>, callers> arrived;
  std::vector<std::jthread> threads;
  for (std::size_t i = 0; i < callers; ++i) {
    const int from = static_cast<int>(i % 2);
    const std::mt19937 sender(random());
    const std::mt19937 receiver(random());
    threads.push_back(in_host(bed, from, [&, i, from, sender] {
      send_at_random(*ends.at(from), ur::tag{i}, sender, stop, completed.at(i));
    }));
    threads.push_back(in_host(bed, 1 - from, [&, i, from, receiver] {
      receive_at_random(*ends.at(1 - from), ur::tag{i}, receiver, counts.at(i), arrived.at(i));
    }));
  }
  const auto all_flow = [&] {
    return std::ranges::all_of(counts, [](const std::atomic<std::size_t>& count) {
      return test::becomes_true([&count, goal = count + 30] { return count >= goal; });
    });
  };
  for (int fault = 0; fault < 4; ++fault) {
    const std::string cable = std::to_string(random() % 3);
    const bool mute = random() % 2 == 0;
    CHECK(all_flow());
    bed((mute ? "mute " : "pull ") + cable);
    CHECK(all_flow());
    bed("plug " + cable);
  }
  stop = true;
  threads.clear();
  for (std::size_t i = 0; i < callers; ++i) CHECK(std::ranges::includes(arrived[i], completed[i]));
}

TEST_CASE("a shared context serves its peer's writes and reads while the program computes") {
  ur::context busy(test::shared());
  ur::listener listening = ur::listen(busy, "127.0.0.1:0", test::one_tcp_lane().server);
  ur::context ctx;
  ur::channel client = ctx.run(ur::connect(ctx, listening.addresses()));
  ur::channel server = busy.run(listening.accept());
  auto target = busy.allocate<std::uint32_t>(std::size_t{4} << 20);
  const auto grant = server.expose(target, ur::access::read_write);

  std::vector<std::uint32_t> words(target.size());
  test::fill(words, 3);
  ctx.run(ur::with_timeout(client.write(words, grant.remote()), 60s));
  std::ranges::fill(words, 0);
  ctx.run(ur::with_timeout(client.read(words, grant.remote()), 60s));
  CHECK(test::holds(words, 3));
  ctx.run(client.close());
  CHECK(server.peer_has_left());
}

TEST_CASE("after warm-up, a round trip through handles allocates nothing") {
  ur::context ctx;
  test::channel_pair pair = ctx.run(test::connect_pair(ctx, test::one_tcp_lane()));
  // Pools grow to the most that was ever in flight, which depends on timing.
  std::ptrdiff_t fewest = std::numeric_limits<std::ptrdiff_t>::max();
  int sum = 0;
  for (int round = 0; round < 8; ++round) {
    const std::ptrdiff_t before = test::total_allocations();
    for (int i = 0; i < 50; ++i) {
      auto answer = ctx.start(pair.server.recv_value<int>());
      ctx.start(pair.client.send_value(1)).get();
      sum += answer.get();
    }
    fewest = std::min(fewest, test::total_allocations() - before);
  }
  CHECK(sum == 400);
  CHECK(fewest == 0);
}
