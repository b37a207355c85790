// Large messages whose receives were posted early.

#include "protocol/sim/cabled_pair.hpp"
#include "support/test.hpp"

namespace sim {
namespace {

constexpr std::size_t mid_size = 160 << 10;
constexpr duration one_way = 5ms;

/// Host 0 sends to host 1, over cables so long that a round trip cannot be overlooked.
struct distant_pair : cabled_pair {
  explicit distant_pair(std::size_t lanes = 1, duration latency = one_way)
      : cabled_pair(std::vector(lanes, 1e9)) {
    // Until the lanes have delivered something, their windows are small.
    finish(reach(request_params::kind::write, 8 << 20));
    for (cable& each : cables) each.latency = latency;
  }

  operation& send(std::size_t size, std::uint64_t tag = 0) {
    const auto value = static_cast<std::byte>(buffers.size() + 1);
    return start(0, request_params::kind::send, buffers.emplace_back(size, value), tag);
  }

  operation& recv(std::size_t size, std::uint64_t tag = 0) {
    return start(1, request_params::kind::recv, buffers.emplace_back(size), tag);
  }

  operation& start(std::size_t side, request_params::kind what, bytes buffer, std::uint64_t tag) {
    request_params params = params_for(what);
    params.buffer = buffer;
    params.key = {tag, space};
    return hosts.at(side).submit(params, nullptr, [](const operation&) {});
  }

  void settle() { world.run_for(4 * one_way); }

  /// How many times a packet crosses the cable before `received` holds what was `sent`.
  std::int64_t crossings(const operation& sent, const operation& received) {
    const duration time = finish(received);
    CHECK((received.outcome == success && received.found_size == sent.buffer.size()));
    CHECK(std::ranges::equal(sent.buffer, received.buffer.first(sent.buffer.size())));
    finish(sent);
    settle();
    return time / one_way;
  }

  std::uint64_t space = 0;
  std::deque<std::vector<std::byte>> buffers;
};

TEST_CASE("a large message needs no round trip if its receive was posted early") {
  for (const std::size_t lanes : {1U, 3U}) {
    distant_pair pair(lanes);
    const std::array waiting{&pair.recv(mid_size), &pair.recv(2 * mid_size),
                             &pair.recv(mid_size, 1)};
    pair.settle();
    CHECK(pair.crossings(pair.send(mid_size, 1), *waiting[2]) == 1);
    CHECK(pair.crossings(pair.send(mid_size), *waiting[0]) == 1);
    CHECK(pair.crossings(pair.send(mid_size), *waiting[1]) == 1);
  }
}

TEST_CASE("a user's long message goes whole only once its receive is there") {
  constexpr std::size_t size = limits::cheaply_copied;
  distant_pair pair;
  const operation& early = pair.send(size);
  pair.settle();
  CHECK_FALSE(early.finished);
  pair.crossings(early, pair.recv(size));

  const operation& waiting = pair.recv(size);
  pair.settle();
  const operation& whole = pair.send(size);
  CHECK(pair.finish(whole) < one_way);
  pair.crossings(whole, waiting);
}

TEST_CASE("the library's own long message goes whole at once, unless striping it saves more") {
  constexpr std::size_t size = limits::long_message;
  distant_pair alone;
  alone.space = 1;
  const operation& whole = alone.send(size);
  CHECK(alone.finish(whole) < one_way);
  alone.settle();
  CHECK(alone.crossings(whole, alone.recv(size)) == 0);

  distant_pair striped(4, 25us);
  striped.space = 1;
  const operation& offered = striped.send(size);
  striped.settle();
  CHECK_FALSE(offered.finished);
}

TEST_CASE("receives that are cancelled again and again send next to nothing") {
  distant_pair pair;
  const std::uint64_t before = pair.session(1, 1).window().packets().next();
  for (int poll = 0; poll < 20; ++poll) {
    operation& waiting = pair.recv(mid_size);
    pair.world.run_for(200us);
    pair.hosts[1].cancel(waiting);
  }
  CHECK(pair.session(1, 1).window().packets().next() - before == 2);
}

TEST_CASE("a receive and a send that start together save half of the round trip") {
  distant_pair pair;
  for (int round = 0; round < 3; ++round) {
    const operation& received = pair.recv(mid_size);
    // At first the sender keeps no record of what the announcement has crossed.
    CHECK(pair.crossings(pair.send(mid_size), received) == (round == 0 ? 3 : 2));
  }
}

TEST_CASE(
    "a message that is pushed to a cancelled receive goes to the next, and not into its buffer") {
  distant_pair pair(2);
  operation& cancelled = pair.recv(mid_size);
  pair.settle();
  const operation& sent = pair.send(mid_size);
  pair.world.run_for(one_way / 2);
  pair.hosts[1].cancel(cancelled);
  CHECK((cancelled.finished && cancelled.outcome == errc::cancelled));
  pair.settle();
  CHECK_FALSE(sent.finished);
  CHECK(pair.crossings(sent, pair.recv(mid_size)) == 2);
  CHECK(std::ranges::count(cancelled.buffer, std::byte{0}) == mid_size);
}

TEST_CASE("a small message in flight takes the announced receive, and nothing is pushed to it") {
  distant_pair pair(2);
  pair.crossings(pair.send(mid_size), pair.recv(mid_size));
  const operation& small = pair.send(8);
  pair.world.run_for(one_way / 2);
  const operation& first = pair.recv(mid_size);
  const operation& second = pair.recv(mid_size);
  pair.crossings(pair.send(mid_size), second);
  pair.crossings(small, first);
  CHECK(std::ranges::count(first.buffer, std::byte{0}) == mid_size - 8);
}

TEST_CASE("a message that is too long for its announced receive leaves the buffer alone") {
  distant_pair pair;
  const operation& refused = pair.recv(mid_size);
  pair.settle();
  pair.finish(pair.send(mid_size + 1));
  CHECK((refused.outcome == errc::message_too_long));
  CHECK(std::ranges::count(refused.buffer, std::byte{0}) == mid_size);
}

TEST_CASE("large receives that get only small messages are no longer announced") {
  distant_pair pair;
  const auto announces = [&](std::size_t size) {
    const std::uint64_t before = pair.session(0, 1).metrics().bytes_received;
    const operation& received = pair.recv(mid_size);
    pair.settle();
    const bool sent_a_frame = pair.session(0, 1).metrics().bytes_received != before;
    pair.crossings(pair.send(size), received);
    return sent_a_frame;
  };
  CHECK((announces(8) && announces(8)));
  CHECK_FALSE(announces(8));
  CHECK_FALSE(announces(mid_size));
  CHECK(announces(8));
}

}  // namespace
}  // namespace sim
