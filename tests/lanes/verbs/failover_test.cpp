// Channels over verbs lanes that fail.

#include "lanes/verbs/channels.hpp"

namespace {

using test::channel_ends;

ur::task<> await_state(channel_ends& ends, std::string lane, ur::lane_state state) {
  co_await test::eventually(*ends.ctx,
                            [&] { return test::lane_named(ends.near, lane).state == state; });
}

/// Waits, while others keep the channel busy, until `cable` has carried more than probes.
ur::task<> await_traffic(ur::context& ctx, const test::rig& cables, int cable) {
  const std::uint64_t before = cables.carried(cable);
  co_await test::eventually(ctx, [&] { return cables.carried(cable) - before > 200'000; });
}

std::uint64_t bytes_by_tcp(const ur::channel& end) {
  std::uint64_t total = 0;
  for (const ur::lane_info& lane : end.lanes()) {
    if (lane.kind == ur::lane_kind::tcp) total += lane.bytes_sent + lane.bytes_received;
  }
  return total;
}

/// A verbs lane on cable 0 and a TCP lane: in the guest on cable 1, and with the model on loopback.
test::meeting verbs_and_tcp(const test::rig& cables) {
  const bool guest = !cables.is_model();
  test::meeting where =
      test::meeting_on("verbs:" + cables.device(0, 0) + (guest ? ",tcp:l1a" : ",tcp"),
                       "verbs:" + cables.device(0, 1) + (guest ? ",tcp:l1b" : ",tcp"));
  if (guest) where.address = "10.77.1.2:0";
  return where;
}

/// Lets a read and a write time out while `hold` keeps their packets back, fills their targets
/// anew, and lets the packets through. The target of a write is safe once its own end has failed.
template <class Hold, class Release>
ur::task<> outlive_late_packets(channel_ends& ends, Hold hold, Release release) {
  ur::context& ctx = *ends.ctx;
  ur::region<std::byte> here = ctx.allocate<std::byte>(100'000);
  ur::region<std::byte> there = ctx.allocate<std::byte>(here.size());
  ur::grant<std::byte> grant = ends.far.expose(there, ur::access::read_write);
  co_await ends.far.send_value(grant.remote());
  const auto remote = co_await ends.near.recv_value<ur::remote<std::byte>>();
  co_await ends.near.read(here, remote);
  for (int writing = 0; writing < 2; ++writing) {
    test::fill_noise(here, 1);
    test::fill_noise(there, 2);
    hold();
    if (writing == 1) {
      co_await test::fails(ur::with_timeout(ends.near.write(here, remote), 5ms),
                           ur::errc::timed_out);
      co_await test::eventually(ctx, [&] { return test::lanes_up(ends.far) == 0; });
    } else {
      co_await test::fails(ur::with_timeout(ends.near.read(here, remote), 5ms),
                           ur::errc::timed_out);
    }
    const std::span<std::byte> target = writing == 1 ? there : here;
    test::fill_noise(target, 3);
    release();
    co_await ends.await_lanes(1);
    co_await ends.stream(ends.near, ends.far);
    const std::vector<std::byte> expected = test::noise(target.size(), 3);
    CHECK(test::same_bytes(target, expected));
  }
}

}  // namespace

RIG_TEST("a verbs lane and a TCP lane share a channel, which fails over from each to the other") {
  const test::meeting where = verbs_and_tcp(cables);
  channel_ends ends = co_await channel_ends::open(ctx, where, 2);
  const std::string lane = "verbs:" + cables.device(0, 0);
  const std::uint64_t before = cables.carried(1);
  const auto faults = [&]() -> ur::task<> {
    co_await await_traffic(ctx, cables, 0);
    co_await test::eventually(ctx, [&] {
      return cables.is_model() ? bytes_by_tcp(ends.near) > 100'000
                               : cables.carried(1) - before > 100'000;
    });
    cables.pull(0);
    co_await await_state(ends, lane, ur::lane_state::down);
    const std::uint64_t streams = ends.salt;
    co_await test::eventually(ctx, [&] { return ends.salt > streams + 2; });
    cables.plug(0);
    co_await await_state(ends, lane, ur::lane_state::up);
    if (!cables.is_model()) cables.pull(1);
    co_await await_traffic(ctx, cables, 0);
  };
  co_await ends.stream_during(faults());
  CHECK(test::lane_named(ends.near, lane).recoveries >= 1);
  co_await ends.move_every_way(200'000);
  co_await ends.close();
}

// Scenario 5.
RIG_TEST("a deleted device is let go of, and deleting the last gives a clean error") {
  test::meeting where = test::meeting_on(cables);
  where.client.peer_timeout = where.server.peer_timeout = 2s;
  channel_ends ends = co_await channel_ends::open(ctx, where, 2);
  const auto remove = [&](int cable) -> ur::task<> {
    co_await await_traffic(ctx, cables, cable);
    cables.remove(cable);
    co_await test::eventually(ctx, [&] { return cables.is_gone(cable); });
  };
  co_await ends.stream_during(remove(0));
  co_await ur::when_all(test::fails(ends.stream_until([] { return false; }), ur::errc::peer_lost),
                        remove(1));
  cables.restore(0);
  cables.restore(1);
}

// Scenario 6.
MODEL_TEST("a lane whose GID moves carries data again, after few tries, and disturbs no other") {
  fabric.add_cable({.kind = model::family::roce, .a = {.gids = {{{"::ffff:10.99.0.1"}}}}});
  fabric.add_cable({});
  const test::meeting where = test::meeting_on(fabric);
  channel_ends ends = co_await channel_ends::open(ctx, where, 2);
  const std::vector<model::gid_row> moved{{""}, {"::ffff:10.7.0.1"}, {"::ffff:10.99.0.1"}};
  const auto flap = [&]() -> ur::task<> {
    fabric.mute(0);
    co_await await_state(ends, "verbs:card0", ur::lane_state::down);
    const std::uint64_t made = fabric.calls(0).queue_pairs;
    const auto start = std::chrono::steady_clock::now();
    co_await ctx.sleep(700ms);
    CHECK(fabric.calls(0).queue_pairs - made <= (std::chrono::steady_clock::now() - start) / 100ms);
    fabric.set_gids(0, 0, moved);
    fabric.plug(0);
    const std::uint64_t before = fabric.carried(0).total();
    co_await test::eventually(ctx, [&] { return fabric.carried(0).total() - before > 500'000; });
  };
  co_await ends.stream_during(flap());
  CHECK(test::lane_named(ends.near, "verbs:usb4_rdma10").recoveries == 0);
  co_await ends.close();
}

// Scenario 6.
GUEST_TEST("a soft-RoCE lane whose GID moves carries data again") {
  const test::meeting where = test::meeting_on(cables);
  channel_ends ends = co_await channel_ends::open(ctx, where, 2);
  const auto flap = [&]() -> ur::task<> {
    cables.pull(0);
    co_await await_state(ends, "verbs:rxe0", ur::lane_state::down);
    // Another address takes the old one's row.
    test::shell(
        "ip address delete 10.77.0.1/24 dev l0a && ip address add 10.78.0.1/24 dev l0a &&"
        "ip address add 10.77.0.1/24 dev l0a");
    cables.plug(0);
    co_await await_traffic(ctx, cables, 0);
    CHECK(ur::verbs::device(ctx, "rxe0").info().gid == "::ffff:10.78.0.1");
  };
  co_await ends.stream_during(flap());
  co_await ends.close();
  test::shell("ip address delete 10.78.0.1/24 dev l0a");
}

// Scenario 13.
TEST_CASE("whichever set-up call fails, a channel opens or gives that as the cause") {
  model::fabric fabric{model::cable_plan()};
  const test::log_capture quiet;
  const test::meeting where = test::meeting_on(fabric);
  int refusals = 0;
  const auto try_once = [&](ur::context& ctx) -> ur::task<> {
    auto outcome = co_await ur::attempt(channel_ends::open(ctx, where, 1));
    fabric.fail_setup_call(0, 0);
    fabric.fail_setup_call(1, 0);
    if (outcome) co_return co_await outcome.value().move_every_way(50'000);
    ++refusals;
    const std::string what = outcome.error().what();
    INFO(what);
    CHECK(what.find("Input/output error") != std::string::npos);
  };
  for (int host = 0; host < 2; ++host) {
    for (std::uint64_t nth = 1; nth == 1 || fabric.struck(); ++nth) {
      fabric.fail_setup_call(host, nth);
      test::run(try_once);  // A fresh context, which remembers no survey.
    }
  }
  CHECK(refusals >= 20);
}

MODEL_TEST("a WRITE that the target refuses is not taken for data that arrived") {
  fabric.add_cable({.kind = model::family::roce});
  const test::log_capture quiet;
  const test::meeting where = test::meeting_on(fabric);
  channel_ends ends = co_await channel_ends::open(ctx, where, 1);
  ur::region<std::byte> source = ctx.allocate<std::byte>(1 << 20);
  ur::region<std::byte> target = ctx.allocate<std::byte>(source.size());
  test::fill_noise(source, 1);
  // The receive uses the key of the later region, which ends while the transfer runs.
  ur::region<std::byte> overlapping = ctx.adopt(target);
  const std::uint64_t before = fabric.calls(1).registrations;
  const auto deregister = [&]() -> ur::task<> {
    while (fabric.calls(1).registrations == before) co_await ctx.sleep(0ms);
    overlapping = {};
    fabric.plug(0);
  };
  const auto receive = [&]() -> ur::task<> {
    co_await ends.far.probe();
    fabric.hold(0);  // So that the sender learns the key only when it has ended.
    co_await ur::when_all(ends.far.recv(target), deregister());
  };
  co_await ur::when_all(ends.near.send(source), receive());
  CHECK(test::same_bytes(source, target));
  CHECK_FALSE(fabric.take_breaches().empty());
}

// Scenario 19.
MODEL_TEST("whichever completion fails, the data is exact") {
  fabric.add_cable({.kind = model::family::roce});
  fabric.add_cable({});
  const test::log_capture quiet;
  const test::meeting where = test::meeting_on(fabric);
  std::uint64_t nth = 0;
  do {
    channel_ends ends = co_await channel_ends::open(ctx, where, 2);
    fabric.fail_completion(++nth);
    co_await ends.move_every_way(600'000);
  } while (fabric.struck());
  CHECK(nth > 10);
}

// Scenario 21.
TEST_CASE("a channel outlasts lost wake-ups") {
  model::fabric fabric{model::cable_plan()};
  ur::context_options sleepy;
  sleepy.spin = 0us;
  const auto body = [&](ur::context& ctx) -> ur::task<> {
    const test::meeting where = test::meeting_on(fabric);
    channel_ends ends = co_await channel_ends::open(ctx, where, 1);
    fabric.suppress_notifications(300);
    for (int i = 0; fabric.suppressed_notifications() < 5; ++i) {
      REQUIRE(i < 10'000);
      co_await ctx.sleep(50us);  // So that the lanes are asleep.
      co_await ends.near.send_value(i);
      const int received = co_await ends.far.recv_value<int>();
      REQUIRE(received == i);
    }
    co_await ends.close();
  };
  test::run(body, sleepy);
}

// Scenario 21.
MODEL_TEST("a channel outlasts the loss of one frame in a hundred") {
  fabric.add_cable({.rails = 2});
  fabric.add_cable({.kind = model::family::roce});
  const test::log_capture quiet;
  const test::meeting where = test::meeting_on(fabric);
  channel_ends ends = co_await channel_ends::open(ctx, where, 3);
  fabric.lose_frames(0.01, test::seed());
  while (fabric.rail_credits(0, 0).front() > 760) co_await ends.move_every_way(600'000);
}

// Scenario 21.
GUEST_TEST("soft-RoCE lanes outlast the loss of one packet in a hundred") {
  const test::meeting where = test::meeting_on(cables);
  channel_ends ends = co_await channel_ends::open(ctx, where, 2);
  test::shell("for end in l0a l0b l1a l1b; do tc qdisc add dev $end root netem loss 1%; done");
  do {
    co_await ends.move_every_way(400'000);
  } while (!test::succeeds("tc -s qdisc show | grep -q 'dropped [1-9]'"));
  test::shell("for end in l0a l0b l1a l1b; do tc qdisc delete dev $end root; done");
}

// Scenario 22.
MODEL_TEST("packets that a cable held back do not touch a buffer after a timeout") {
  for (const model::family kind : std::array{model::family::usb4, model::family::roce}) {
    const int cable = fabric.add_cable({.kind = kind});
    const test::meeting where = test::meeting_on("verbs:" + fabric.devices_of(0).back(),
                                                 "verbs:" + fabric.devices_of(1).back());
    co_await ctx.sleep(150ms);  // For the last survey to go stale.
    channel_ends ends = co_await channel_ends::open(ctx, where, 1);
    co_await outlive_late_packets(ends, [&] { fabric.hold(cable); }, [&] { fabric.plug(cable); });
  }
}

// Scenario 22.
GUEST_TEST("packets that soft-RoCE delivers late do not touch a buffer after a timeout") {
  const test::meeting where = test::meeting_on("verbs:rxe0", "verbs:rxe1");
  channel_ends ends = co_await channel_ends::open(ctx, where, 1);
  test::shell("tc qdisc add dev l0a root netem");
  co_await outlive_late_packets(
      ends, [] { test::shell("tc qdisc change dev l0a root netem delay 1s"); },
      [] { test::shell("tc qdisc change dev l0a root netem delay 0s"); });
  test::shell("tc qdisc delete dev l0a root");
}
