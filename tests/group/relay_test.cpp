#include <thread>

#include <usbrdma/group/heap.hpp>

#include "group/cabled_hosts.hpp"
#include "verbs/rig.hpp"

void model::report(const std::string& fault) { FAIL_CHECK(fault); }

namespace {

using ur::detail::concat;
using words = std::vector<std::uint32_t>;

void skip_measuring(ur::join_options& options) { options.probe_time = 0ms; }

void lose_peers_soon(ur::join_options& options) {
  skip_measuring(options);
  options.channel.peer_timeout = 2s;
}

int rank_after(const ur::group& world, int steps) {
  return (world.rank() + world.size() + steps) % world.size();
}

/// Whether any rank has a link without a lane. It is a collective.
ur::task<bool> is_any_link_down(ur::group& world) {
  std::array<int, 1> down{};
  for (const int step : {-1, 1}) {
    const std::vector<ur::lane_info> lanes = world.peer(rank_after(world, step)).lanes();
    if (std::ranges::count(lanes, ur::lane_state::up, &ur::lane_info::state) == 0) down[0] = 1;
  }
  co_await world.all_reduce(down, ur::reduce::max);
  co_return down[0] != 0;
}

/// Each rank sends to the one `steps` further on.
ur::task<> pass_round(ur::group& world, int steps, std::size_t count) {
  const words out = test::pattern_of(world.rank(), count);
  words in(count);
  const int from = rank_after(world, -steps);
  co_await ur::when_all(world.peer(rank_after(world, steps)).send(out), world.peer(from).recv(in));
  test::demand(in == test::pattern_of(from, count), "a message is exact");
}

ur::task<> use_heap_across(ur::heap& shared, ur::group& world) {
  constexpr std::size_t count = 50'021;
  const ur::symmetric<std::uint32_t> block = co_await shared.allocate<std::uint32_t>(count);
  const ur::symmetric<std::uint64_t> counter = co_await shared.allocate<std::uint64_t>(1);
  const words out = test::pattern_of(world.rank(), count);
  words in(count);
  for (int steps = 1; steps <= 2; ++steps) {
    co_await shared.put(block, out, rank_after(world, steps));
    co_await shared.fetch_add(counter, 1, rank_after(world, steps));
    co_await shared.get(in, block, rank_after(world, steps));
    test::demand(in == out, "a get finds what was put");
    co_await shared.barrier();
    test::demand(std::ranges::equal(block, test::pattern_of(rank_after(world, -steps), count)),
                 "a put is exact");
    co_await shared.barrier();
  }
  test::demand(*counter.begin() == 2, "each atomic counts once");
}

ur::task<> work_once(ur::group& world, int kind) {
  constexpr std::size_t count = 40'009;
  const auto rank = static_cast<std::size_t>(world.rank());
  const auto size = static_cast<std::size_t>(world.size());
  const words blocks = test::pattern_of(world.rank(), size * count);
  words one = test::pattern_of(world.rank(), count);
  words all(size * count);
  if (kind == 0) co_await test::check_all_reduce(world, 300'007);
  if (kind == 1) {
    co_await world.reduce_scatter(blocks, one, ur::reduce::sum);
    test::demand(one == test::pattern_sum(world.size(), count, rank * count), "reduce_scatter");
  }
  if (kind == 2) co_await world.all_gather(one, all);
  if (kind == 3) co_await world.all_to_all(blocks, all);
  for (std::size_t from = 0; (kind == 2 || kind == 3) && from < size; ++from) {
    const words block =
        test::pattern_of(static_cast<int>(from), count, kind == 3 ? rank * count : 0);
    test::demand(std::equal(block.begin(), block.end(), all.data() + (from * count)), "a block");
  }
  if (kind == 4) {
    co_await world.broadcast(one, 1);
    test::demand(one == test::pattern_of(1, count), "broadcast");
  }
  for (int call = 0; kind == 5 && call < 20; ++call) co_await world.barrier();
  if (kind == 6) {
    ur::group copy = co_await world.split(0);
    co_await test::check_all_reduce(copy, 251);
    co_await copy.close();
  }
  if (kind == 7) {
    auto body = [&world](ur::heap& shared) { return use_heap_across(shared, world); };
    co_await ur::with_heap(world, body);
  }
  for (int steps = 1; kind == 8 && steps <= 2; ++steps) co_await pass_round(world, steps, 100'003);
}

/// Works until some link is down or, if not `down`, until all are up.
ur::task<> work_until(ur::group& world, int kind, bool down) {
  for (bool is_down = !down; is_down != down;) {
    co_await work_once(world, kind);
    is_down = co_await is_any_link_down(world);
  }
  co_await work_once(world, kind);
}

/// Cuts a cable during each of `kinds` of work, and plugs it in again.
void survive_on_ring(int size, const std::vector<int>& kinds, int variant) {
  test::cabled_hosts bed;
  if (!bed.make({"ring", concat(size)})) return;
  const auto work = [&kinds](ur::group& world, const test::rank_process& self) -> ur::task<> {
    for (const int kind : kinds) {
      self.report("whole");
      co_await work_until(world, kind, true);
      self.report("cut");
      co_await work_until(world, kind, false);
    }
  };
  bed.start_along(size, work, skip_measuring);
  for (const int kind : kinds) {
    const std::string cable = concat((kind + variant) % size);
    const char* fault = (kind + variant) % 2 == 0 ? "pull" : "mute";
    INFO("ring of ", size, ", work ", kind, ": ", std::string(fault), " ", cable);
    bed.expect("whole");
    bed.change({fault, cable});
    bed.expect("cut");
    bed.change({"plug", cable});
  }
  bed.expect("done");
}

}  // namespace

TEST_CASE("any cable of a ring can be pulled or muted during any work") {
  const auto variant = static_cast<int>(test::seed() % 1024);
  if (std::getenv("USBRDMA_TEST_RUNS") != nullptr) {
    for (int run = 0; run < 12; ++run)
      survive_on_ring(3 + (run / 2), {0, 1, 2, 3, 4, 5, 6, 7, 8}, variant + run);
    return;
  }
  survive_on_ring(4, {0, 7, 8}, variant);
  survive_on_ring(3, {1, 2, 3}, variant);
  survive_on_ring(5 + (variant % 4), {4, 5, 6}, variant);
}

TEST_CASE("collectives go round a link that is down, and take it again when it is back") {
  test::cabled_hosts bed;
  if (!bed.make({"ring", "4"})) return;
  constexpr std::size_t count = 1'000'000;
  const auto work = [](ur::group& world, const test::rank_process& self) -> ur::task<> {
    for (const bool down : {true, false}) {
      self.report("working");
      co_await work_until(world, 5, down);
      const auto sent = [&world] { return world.peer(rank_after(world, 1)).lanes()[0].bytes_sent; };
      const std::uint64_t before = sent();
      co_await test::check_all_reduce(world, count);
      co_await world.barrier();
      // A chain puts all the data on a link, a ring 3/4, and a relayed ring twice that.
      const double share = static_cast<double>(sent() - before) / (4 * count);
      const double expected = !down ? 0.75 : world.rank() == 0 ? 0 : 1;
      test::demand(std::abs(share - expected) < 0.1, "the share is " + std::to_string(share));
    }
  };
  bed.start_along(4, work, skip_measuring);
  for (const char* change : {"pull", "plug"}) {
    bed.expect("working");
    bed.change({change, "0"});
  }
  bed.expect("done");
}

TEST_CASE("a second cable may fail while the routes change for the first") {
  test::cabled_hosts bed;
  if (!bed.make({"ring", "4"})) return;
  bed.change({"add", "4", "0", "2"});
  const auto work = [](ur::group& world, const test::rank_process& self) {
    return test::reduce_until_told(world, self, 100'003);
  };
  bed.start_along(4, work, skip_measuring);
  bed.expect("running");
  for (const char* change : {"mute 0", "pull 2", "plug 0", "mute 4", "plug 2", "pull 1"})
    bed.change({change});
  const std::uint64_t before = bed.bytes_sent(1).at(0);
  CHECK(test::becomes_true([&] { return bed.bytes_sent(1).at(0) > before + 2'000'000; }));
  bed.ranks[0]->signal(SIGUSR1);
  bed.expect("done");
}

TEST_CASE("when a ring is cut in two, every rank names the cut") {
  test::cabled_hosts bed;
  if (!bed.make({"ring", "4"})) return;
  const auto work = [](ur::group& world, const test::rank_process& self) {
    return test::reduce_until_told(world, self, 100'003);
  };
  bed.start_along(4, work, lose_peers_soon);
  bed.expect("running");
  bed.change({"pull", "1"});
  bed.change({"mute", "3"});
  for (const auto& rank : bed.ranks) {
    const std::string what = rank->next_report();
    INFO(what);
    CHECK(
        what.ends_with("The job is cut between ranks 0 and 1 and ranks 2 and 3: check the links "
                       "from rank 0 to 3, 1 to 2"));
  }
}

TEST_CASE("a relay that computes loses no peer, and one that dies is gone round") {
  test::cabled_hosts bed;
  if (!bed.make({"ring", "4"})) return;
  const auto work = [](ur::group& world, const test::rank_process& self) -> ur::task<> {
    co_await pass_round(world, 2, 1000);
    co_await world.barrier();
    if (world.rank() % 2 == 1) std::this_thread::sleep_for(3s);
    co_await pass_round(world, 2, 1000);
    co_await world.barrier();
    if (world.rank() == 1) {
      for (const int neighbour : {0, 2}) co_await world.peer(neighbour).recv_value<int>();
      ::_exit(0);
    }
    if (world.rank() == 3) co_await world.peer(0).send_value(0);
    if (world.rank() == 0) co_await world.peer(3).recv_value<int>();
    if (world.rank() != 3) co_await world.peer(1).send_value(0);
    const auto lost = co_await ur::attempt(world.peer(1).recv_value<int>());
    test::demand(lost.code() == ur::errc::peer_lost, "the death is noticed, near and far");
    if (world.rank() != 3) co_await pass_round(world, 2, 100'003);
    self.report("survived");
    // Rank 3 would otherwise close before the others ask it to relay.
    if (world.rank() == 0) co_await world.peer(3).send_value(0);
    if (world.rank() == 3) co_await world.peer(0).recv_value<int>();
  };
  bed.start_along(4, work, lose_peers_soon);
  for (const std::size_t rank : {0U, 2U, 3U}) {
    CHECK(bed.ranks[rank]->next_report() == "survived");
    CHECK(bed.ranks[rank]->next_report() == "done");
  }
}

TEST_CASE("a rank that has closed relays until the ends of a chain have finished") {
  test::cabled_hosts bed;
  if (!bed.make({"chain", "3"})) return;
  const auto work = [](ur::group& world, const test::rank_process&) -> ur::task<> {
    const int far = 2 - world.rank();
    if (far != 1) {
      co_await world.peer(far).send_value(1);
      co_await world.peer(far).recv_value<int>();
    }
    co_await world.barrier();
    if (far == 1) co_return;
    const auto middle = co_await ur::attempt(world.peer(1).recv_value<int>());
    test::demand(middle.code() == ur::errc::closed, "the middle rank has closed");
    words message = test::pattern_of(world.rank(), 300'007);
    if (far == 2) co_await world.peer(far).send(message);
    if (far == 2) co_return;
    const ur::message_info found = co_await world.recv_any(message);
    test::demand(found.source == 0 && message == test::pattern_of(0, 300'007), "it is exact");
    const auto last = co_await ur::attempt(world.peer(far).recv_value<int>());
    test::demand(last.code() == ur::errc::closed, "the far rank has closed");
  };
  bed.start_along(3, work, skip_measuring);
  bed.expect("done");
}

TEST_CASE("a rank that has closed relays again when a pulled cable returns") {
  test::cabled_hosts bed;
  if (!bed.make({"chain", "3"})) return;
  const auto work = [](ur::group& world, const test::rank_process& self) -> ur::task<> {
    const int far = 2 - world.rank();
    if (far != 1) {
      co_await world.peer(far).send_value(1);
      co_await world.peer(far).recv_value<int>();
    }
    co_await world.barrier();
    if (far == 1) co_return;
    if (far == 2) {
      const auto middle = co_await ur::attempt(world.peer(1).recv_value<int>());
      test::demand(middle.code() == ur::errc::closed, "the middle rank has closed");
      self.report("closed");
      while (world.peer(1).lanes().at(0).state == ur::lane_state::up)
        co_await ur::detail::sleep(10ms);
      co_await ur::detail::sleep(400ms);
      self.report("down");
    }
    co_await world.peer(far).send_value(2);
    co_await world.peer(far).recv_value<int>();
  };
  bed.start_along(3, work, skip_measuring);
  REQUIRE(bed.ranks[0]->next_report() == "closed");
  bed.change({"pull", "0"});
  REQUIRE(bed.ranks[0]->next_report() == "down");
  bed.change({"plug", "0"});
  bed.expect("done");
}

TEST_CASE("a split of part of a ring relays after a member has destroyed the joined group") {
  test::cabled_hosts bed;
  if (!bed.make({"ring", "4"})) return;
  const auto work = [](ur::group& world, const test::rank_process&) -> ur::task<> {
    const int rank = world.rank();
    ur::group part = co_await world.split(rank / 3);
    co_await world.barrier();
    if (rank == 3) {
      co_await world.peer(0).send_value(0);
      const auto dropped = co_await ur::attempt(world.peer(0).wait_closed());
      test::demand(dropped.code() == ur::errc::peer_lost, "rank 0 has dropped the channel");
      co_await world.peer(2).recv_value<int>();
      co_return;
    }
    ur::group& kept = rank == 0 ? world : part;
    if (rank == 0) {
      co_await world.peer(3).recv_value<int>();
      world = std::move(part);
    }
    co_await ur::detail::sleep(500ms);
    co_await pass_round(kept, 1, 1000);
    co_await kept.peer(rank_after(kept, 1)).flush();
    co_await kept.barrier();
    if (rank == 2) co_await world.peer(3).send_value(0);
  };
  bed.start_along(4, work, skip_measuring);
  bed.expect("done");
}

TEST_CASE("what a rank relays for others does not make its close wait for one that computes") {
  test::cabled_hosts bed;
  if (!bed.make({"chain", "3"})) return;
  const auto work = [](ur::group& world, const test::rank_process& self) -> ur::task<> {
    co_await world.barrier();
    if (world.rank() == 1) co_await world.peer(2).send_value(0);
    if (world.rank() == 2) {
      co_await world.peer(1).recv_value<int>();
      co_await world.peer(1).send_value(0);
      self.report("computing");
      self.order();
    }
    if (world.rank() == 0) {
      co_await world.peer(1).recv_value<int>();
    }
    if (world.rank() == 1) {
      co_await world.peer(2).recv_value<int>();
      co_await world.peer(0).send_value(0);
    }
    // Rank 1 passes on to rank 2 the news that rank 0 has closed.
    if (world.rank() == 1) co_await world.peer(0).wait_closed();
  };
  bed.start_along(3, work, lose_peers_soon);
  REQUIRE(bed.ranks[2]->next_report() == "computing");
  CHECK(bed.ranks[0]->next_report() == "done");
  CHECK(bed.ranks[1]->next_report() == "done");
  bed.ranks[2]->give("close");
  CHECK(bed.ranks[2]->next_report() == "done");
}

TEST_CASE("a ring of USB4 cables relays over its verbs lanes") {
  model::fabric fabric;
  std::vector<ur::join_options> options = test::rank_options(3);
  for (int cable = 0; cable < 3; ++cable) {
    model::cable_plan plan;
    plan.a.host = cable;
    plan.b.host = (cable + 1) % 3;
    fabric.add_cable(plan);
  }
  for (int host = 0; ur::join_options & each : options) {
    skip_measuring(each);
    for (const std::string& device : fabric.devices_of(host++))
      each.channel.lanes += concat(each.channel.lanes.empty() ? "" : ",", "verbs:", device);
  }
  test::run([&](ur::context& ctx) -> ur::task<> {
    std::vector<ur::group> groups = co_await test::join_all(ctx, options);
    REQUIRE(groups[0].topology().link(0, 1).lanes.at(0).kind == ur::lane_kind::verbs);
    fabric.pull(0);
    auto work = [](ur::group& world) -> ur::task<> {
      co_await work_until(world, 8, true);
      co_await work_once(world, 7);
      co_await test::check_collectives(world, 40'009);
      co_await world.close();
    };
    co_await test::on_each(groups, work);
  });
}
