#include "lanes/relay/cluster.hpp"
#include "support/test.hpp"

namespace {

using sim::rank_id;
namespace relay = ur::detail::relay;
using kind = ur::detail::request_params::kind;
using relay::cell_kind;

std::vector<std::byte> cell(const relay::cell_header& header,
                            const std::vector<rank_id>& rest = {}) {
  const ur::detail::const_bytes head = ur::detail::bytes_of(header);
  const ur::detail::const_bytes tail = std::as_bytes(std::span(rest));
  std::vector<std::byte> whole(head.size() + tail.size());
  std::ranges::copy(tail, std::ranges::copy(head, whole.begin()).out);
  return whole;
}

/// Random bytes, or a cell that rank 0 of a chain of four could send, with a few bytes changed.
std::vector<std::byte> random_cell(sim::random_source& rng) {
  const auto serial = static_cast<std::uint32_t>(1 + rng.below(3));
  const std::vector<std::vector<std::byte>> valid{
      cell({cell_kind::report, 0, {0, 0, serial}}, {0x0006, 0x0606}),
      cell({cell_kind::open, 0, {0, 2, serial}}, {0, 1, 2}),
      cell({cell_kind::open, 0, {0, 3, serial}}, {0, 1, 2, 3}),
      cell({cell_kind::accept, 0, {3, 0, serial}}),
      cell({cell_kind::data, 0, {0, 2, serial}}, std::vector<rank_id>(1 + rng.below(64))),
      cell({cell_kind::data, 1, {0, 2, serial}}),
      cell({cell_kind::close, relay::channel_ended, {0, 2, serial}}),
  };
  std::vector<std::byte> bytes = valid[rng.below(valid.size())];
  for (std::uint64_t changes = rng.below(3); changes > 0; --changes)
    bytes[rng.below(bytes.size())] = static_cast<std::byte>(rng.below(rng.one_in(4) ? 256 : 6));
  if (rng.one_in(16)) bytes.resize(rng.below(2 * bytes.size()));
  if (rng.one_in(16))
    std::ranges::generate(bytes, [&rng] { return static_cast<std::byte>(rng.next()); });
  return bytes;
}

void expect_progress(sim::job& run, const sim::message_stream& stream) {
  const std::size_t before = stream.received;
  run.world.run_for(1500ms);
  CHECK(stream.received > before + 1);
}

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
  const auto size = static_cast<rank_id>(run.ranks.size());
  for (rank_id near = 0; near < size; ++near) {
    const std::vector<bool> joined = part_of(run, near);
    for (rank_id far = 0; far < size && !run.ranks[near].is_dead; ++far) {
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

TEST_CASE("a message that a closed relay has not forwarded is reported as lost") {
  std::array<std::byte, 8> message{};
  sim::job run(1, 3, {{0, 1}, {1, 2}});
  run.ranks[0].router().connect(2);
  run.ranks[1].router().leave();
  run.world.run_for(100ms);
  for (const rank_id end : {rank_id{0}, rank_id{2}})
    run.requests.emplace_back().submit(run.ranks[1].channel(end), kind::close, {});
  run.requests.emplace_back().submit(run.ranks[0].channel(2), kind::send, message);
  run.world.run_for(2s);
  CHECK(run.ranks[0].channel(2).failure() == ur::errc::peer_lost);
  CHECK(run.ranks[2].channel(0).failure() == ur::errc::closed);
}

TEST_CASE("a relayed channel that ends at one end soon ends at the other") {
  sim::job run(1, 4, sim::cluster::ring(4));
  rank_id far = 2;
  SUBCASE("before its first use") {}
  SUBCASE("with an open circuit") { run.ranks[0].router().connect(far); }
  SUBCASE("with a link that is down") {
    far = 1;
    run.unplug(run.links[0], true);
  }
  run.world.run_for(100ms);
  run.ranks[far].channel(0).reset();
  run.ranks[0].router().connect(far);
  run.world.run_for(500ms);
  CHECK(run.ranks[0].channel(far).failure() == ur::errc::peer_lost);
  CHECK_FALSE(run.ranks[0].has_lost(3));
  for (sim::rank& each : run.ranks) CHECK_FALSE(each.router().relays_for_others());
}

TEST_CASE(
    "ranks that have closed are needed as relays throughout a fault on any link of the path") {
  sim::job run(1, 4, {{0, 1}, {1, 2}, {2, 3}});
  const sim::message_stream& stream = run.streams.emplace_back(run, 0, 3, 1s);
  const auto relays_needed = [&run] {
    return std::ranges::count_if(run.ranks,
                                 [](auto& each) { return each.router().relays_for_others(); });
  };
  run.world.run_for(100ms);
  run.ranks[1].router().leave();
  run.ranks[2].router().leave();
  for (sim::cluster::link& cable : run.links) {
    run.unplug(cable, true);
    run.world.run_for(1s);
    CHECK(relays_needed() == 2);
    cable.is_plugged = true;
    expect_progress(run, stream);
  }
  run.unplug(run.links[2], true);
  SUBCASE("until an end closes") {
    run.ranks[0].router().leave();
    run.world.run_for(100ms);
  }
  SUBCASE("until the peer timeout") { run.world.run_for(sim::peer_timeout + 100ms); }
  CHECK(relays_needed() == 0);
}

TEST_CASE("a rank that drops one link is not taken to have exited") {
  sim::job run(1, 4, sim::cluster::ring(4));
  const sim::message_stream& stream = run.streams.emplace_back(run, 2, 0, 1s);
  run.world.run_for(100ms);
  run.ranks[0].channel(3).reset();
  run.ranks[3].channel(0).saw_peer_exit();
  SUBCASE("at once") {}
  SUBCASE("while it computes before it can say so") { run.ranks[0].go_away(1s); }
  SUBCASE("while its other link is down") {
    run.world.run_for(10ms);
    run.unplug(run.links[0], true);
  }
  run.world.run_for(1s);
  run.links[0].is_plugged = true;
  expect_progress(run, stream);
  CHECK_FALSE(run.ranks[2].has_lost(0));
}

TEST_CASE("a cut that heals within the peer timeout ends no channel, used or not") {
  for (const bool is_noticed : {true, false}) {
    sim::job run(1, 5, sim::cluster::ring(5));
    const sim::message_stream& stream = run.streams.emplace_back(run, 0, 2, 1s);
    run.world.run_for(sim::peer_timeout);
    run.unplug(run.links[1], is_noticed);
    run.unplug(run.links[4], is_noticed);
    run.world.run_for(sim::peer_timeout * 17 / 20);
    run.links[4].is_plugged = true;
    expect_progress(run, stream);
    check_outcome(run);
  }
}

TEST_CASE("a neighbour that opens circuits and receives nothing takes bounded memory") {
  // Rank 1 is asked to relay, and rank 2 is the target.
  for (const rank_id victim : {rank_id{1}, rank_id{2}}) {
    std::deque<std::vector<std::byte>> opens;
    sim::job run(1, 3, {{0, 1}, {1, 2}});
    sim::rank& sender = run.ranks[victim - 1U];
    sender.runs_router = false;
    for (std::uint32_t serial = 1; serial <= ur::detail::limits::eager_blocks + 1000; ++serial) {
      opens.push_back(cell({cell_kind::open, 0, {0, 2, serial}}, {0, 1, 2}));
      run.requests.emplace_back().submit(sender.channel(victim), kind::send, opens.back(),
                                         relay::cell_space);
      if (serial % 32 == 0) run.world.run_for(2ms);
    }
    run.world.run_for(100ms);
    CHECK_FALSE(run.requests.back().is_pending());
    CHECK(run.ranks[victim].router().cell_count() < 200);
  }
}

TEST_CASE("random cells are ignored or end their channel with a protocol error") {
  const std::uint64_t first = test::seed();
  for (std::uint64_t seed = first; seed < first + 40; ++seed) {
    INFO("USBRDMA_TEST_SEED=", seed);
    std::deque<std::vector<std::byte>> cells;
    sim::job run(seed, 4, {{0, 1}, {1, 2}, {2, 3}});
    run.ranks[0].router().connect(2);
    run.ranks[3].router().connect(0);
    run.world.run_for(20ms);
    run.ranks[0].runs_router = false;
    while (cells.size() < 50 && !run.ranks[1].has_lost(0)) {
      cells.push_back(random_cell(run.world.rng));
      run.requests.emplace_back().submit(run.ranks[0].channel(1), kind::send, cells.back(),
                                         relay::cell_space);
      run.world.run_for(2ms);
    }
    if (run.ranks[1].has_lost(0))
      CHECK(run.ranks[1].channel(0).failure() == ur::errc::protocol_error);
    CHECK_FALSE(run.ranks[2].has_lost(1));
    CHECK_FALSE(run.ranks[2].has_lost(3));
  }
}

TEST_CASE("a bad cell ends the channel that it came on, and no other") {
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
