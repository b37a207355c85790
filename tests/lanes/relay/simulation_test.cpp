#include "lanes/relay/cluster.hpp"
#include "support/test.hpp"

namespace {

using sim::rank_id;
namespace relay = ur::detail::relay;
using kind = ur::detail::request_params::kind;

/// Which ranks the plugged cables join to `start`.
std::vector<bool> part_of(const sim::job& run, rank_id start) {
  std::vector<bool> found(run.ranks.size());
  found[start] = true;
  for (std::size_t round = 0; round < run.ranks.size(); ++round) {
    for (const sim::cluster::link& each : run.links) {
      const auto [one, other] = each.ranks;
      if (each.is_plugged && (found[one] || found[other])) found[one] = found[other] = true;
    }
  }
  return found;
}

bool is_whole(const sim::job& run) { return std::ranges::count(part_of(run, 0), false) == 0; }

/// Faults follow each other so closely that many strike while circuits are being opened.
void disturb(sim::job& run) {
  sim::random_source& rng = run.world.rng;
  sim::cluster::link& cable = run.links[rng.below(run.links.size())];
  if (rng.one_in(5)) {
    // A rank that computes for long is lost if a cable fails meanwhile and leaves no other path.
    const bool is_long = rng.one_in(8);
    const ur::detail::duration time = is_long ? 2 * sim::peer_timeout : rng.spread(1ms, 300ms);
    if (is_long) run.world.run_for(sim::peer_timeout / 2);
    run.ranks[rng.below(run.ranks.size())].go_away(time);
    if (is_long) run.world.run_for(time + 1s);
  } else if (!cable.is_plugged) {
    cable.is_plugged = true;
  } else {
    run.unplug(cable, rng.one_in(2));
    cable.is_plugged = !is_whole(run);
    if (cable.is_plugged) {
      for (sim::wire_end* end : cable.ends) end->report_failure();
    }
  }
  run.world.run_for(rng.spread(100us, 1s));
}

/// Afterwards exactly the channels between different parts have ended, and the others deliver.
void check_outcome(sim::job& run) {
  run.world.run_for(sim::peer_timeout * 3 / 2);
  for (rank_id near = 0; near < run.ranks.size(); ++near) {
    const std::vector<bool> joined = part_of(run, near);
    for (rank_id far = 0; far < run.ranks.size() && !run.ranks[near].is_dead; ++far) {
      if (far == near) continue;
      const ur::detail::engine& channel = run.ranks[near].channel(far);
      INFO("from ", near, " to ", far, ": ", channel.cause());
      REQUIRE(channel.failure() == (joined[far] ? ur::detail::success : ur::errc::peer_lost));
    }
  }
  for (sim::message_stream& each : run.streams) {
    if (!part_of(run, each.from)[each.to]) continue;
    const std::size_t before = each.received;
    run.world.run_until([&] { return each.received > before; }, 2s, "a stream goes on");
    each.is_sending = false;
    run.world.run_until([&] { return each.is_drained(); }, 2s, "a stream drains");
  }
}

void simulate(std::uint64_t seed) {
  INFO("USBRDMA_TEST_SEED=", seed);
  sim::random_source shape(seed);
  const auto size = static_cast<rank_id>(3 + shape.below(6));
  std::vector<sim::rank_pair> pairs = sim::cluster::ring(size);
  if (size > 3 && shape.one_in(2)) pairs.emplace_back(0, 2 + shape.below(size - 3U));
  sim::job run(seed, size, pairs);
  for (rank_id from = 0; from < size; ++from) {
    const auto to = static_cast<rank_id>((from + 1 + shape.below(size - 1U)) % size);
    run.streams.emplace_back(run, from, to, 1s);
  }
  for (int fault = 0; fault < 12; ++fault) disturb(run);

  if (shape.one_in(2)) {
    run.kill(static_cast<rank_id>(shape.below(size)), shape.one_in(2));
  } else if (shape.one_in(2)) {
    run.unplug(run.links[shape.below(size)], shape.one_in(2));
  }
  check_outcome(run);
}

}  // namespace

TEST_CASE("ranks that a path joins exchange exact messages through any faults, and no others") {
  const std::uint64_t first = test::seed();
  const char* wanted = std::getenv("USBRDMA_TEST_RUNS");
  const std::uint64_t runs = wanted != nullptr ? std::stoull(wanted) : 10;
  for (std::uint64_t run = 0; run < runs; ++run) simulate(first + run);
}

TEST_CASE("a silent link is relayed within 250 ms, and its cable takes over when it returns") {
  sim::job run(1, 4, sim::cluster::ring(4));
  const sim::message_stream& stream = run.streams.emplace_back(run, 0, 1, 10ms);
  run.world.run_for(100ms);
  CHECK_FALSE(run.ranks[2].router().relays_for_others());
  run.unplug(run.links[0], false);
  run.world.run_for(5ms);
  const std::size_t before = stream.received;
  run.world.run_until([&] { return stream.received > before; }, 245ms, "the stream goes on");
  CHECK(run.ranks[2].router().relays_for_others());
  run.links[0].is_plugged = true;
  run.world.run_for(1500ms);
  CHECK_FALSE(run.ranks[2].router().relays_for_others());
}

TEST_CASE("a peer that computes is no reason for a circuit") {
  sim::job run(1, 3, sim::cluster::ring(3));
  run.ranks[1].go_away(2s);
  std::array<std::byte, 8> message{};
  run.requests.emplace_back().submit(run.ranks[0].channel(1), kind::send, message);
  run.world.run_for(1s);
  CHECK(run.ranks[0].router().circuit_to(1).attempts() == 0);
}

TEST_CASE("large messages all round a ring do not deadlock, and a stalled one has bounded memory") {
  constexpr rank_id size = 5;
  constexpr std::size_t length = 16 << 20;
  const std::vector<std::byte> source(length, std::byte{7});
  std::vector<std::vector<std::byte>> targets(size, std::vector<std::byte>(length));
  sim::job run(1, size, sim::cluster::ring(size));
  for (rank_id from = 0; from < size; ++from) {
    const auto to = static_cast<rank_id>((from + 2) % size);
    run.ranks[from].router().connect(to);
    run.requests.emplace_back().submit(run.ranks[from].channel(to), kind::send,
                                       ur::detail::unconst(std::as_bytes(std::span(source))));
    run.requests.emplace_back().submit(run.ranks[to].channel(from), kind::recv, targets[to]);
  }
  run.world.run_for(20ms);
  run.ranks[2].go_away(1s);
  const auto is_over = [&] {
    return std::ranges::none_of(run.requests, &sim::reusable_request::is_pending);
  };
  run.world.run_until(is_over, 10s, "the messages arrive");
  for (rank_id rank = 0; rank < size; ++rank) {
    CHECK(std::memcmp(targets[rank].data(), source.data(), length) == 0);
    // A window for its own message and for the one that it relays, and the posted receives.
    CHECK(run.ranks[rank].router().cell_count() <= 3 * relay::window);
  }
}

TEST_CASE("a rank that has closed goes on relaying, and its neighbours' receives end") {
  sim::job run(1, 3, {{0, 1}, {1, 2}});
  const sim::message_stream& stream = run.streams.emplace_back(run, 0, 2, 50ms);
  std::array<std::byte, 8> message{};
  sim::reusable_request& waiting = run.requests.emplace_back();
  waiting.submit(run.ranks[0].channel(1), kind::recv, message);
  run.ranks[1].router().leave();
  run.world.run_until([&] { return !waiting.is_pending(); }, 1s, "the receive ends");
  CHECK(waiting.last()->outcome == ur::errc::closed);
  const std::size_t before = stream.received;
  run.world.run_until([&] { return stream.received > before + 5; }, 1s, "the stream goes on");
}

TEST_CASE("a bad cell ends the channel that it came on, and no other") {
  using relay::cell_kind;
  const auto cell = [](const relay::cell_header& header, const std::vector<rank_id>& rest = {}) {
    const ur::detail::const_bytes head = ur::detail::bytes_of(header);
    const ur::detail::const_bytes tail = std::as_bytes(std::span(rest));
    std::vector<std::byte> whole(head.size() + tail.size());
    std::ranges::copy(tail, std::ranges::copy(head, whole.begin()).out);
    return whole;
  };
  const relay::circuit_id across{0, 2, 1};
  const std::vector<std::vector<std::byte>> cells{
      std::vector<std::byte>(3),
      std::vector<std::byte>(relay::cell_size + 1),
      cell({cell_kind{9}, 0, across}),
      cell({cell_kind::report, 0, {7, 0, 1}}, {0, 0}),
      cell({cell_kind::report, 0, {0, 0, 1}}, {0xffff, 0xffff}),
      cell({cell_kind::close, 0, {0, 9, 1}}),
      cell({cell_kind::open, 0, across}, {0, 1, 9}),
      cell({cell_kind::open, 0, across}, {0, 3, 2}),
      cell({cell_kind::open, 0, across}, {0, 1, 0, 1, 2}),
      cell({cell_kind::accept, 0, across}),
      cell({cell_kind::data, relay::window + 1, across}),
      cell({cell_kind::data, 0, across}),
  };
  for (std::vector<std::byte> bad : cells) {
    sim::job run(1, 4, {{0, 1}, {1, 2}, {2, 3}});
    run.ranks[0].router().connect(2);
    run.world.run_for(20ms);
    run.requests.emplace_back().submit(run.ranks[0].channel(1), kind::send, bad, relay::cell_space);
    run.world.run_for(20ms);
    CHECK(run.ranks[1].channel(0).failure() == ur::errc::protocol_error);
    CHECK_FALSE(run.ranks[1].has_lost(2));
  }
}
