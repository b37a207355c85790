// Channels and raw queue pairs under the costs and faults of the USB4 driver.

#include <thread>

#include <usbrdma/lanes/device_monitor.hpp>

#include "lanes/verbs/channels.hpp"

namespace {

using test::channel_ends;

constexpr std::size_t mebibyte = 1 << 20;

std::uint64_t page_steps(const model::fabric& fabric) {
  return fabric.calls(0).page_steps + fabric.calls(1).page_steps;
}

/// The page steps for each of a send, a write and a read of the last MiB of two regions.
template <class Ends, class Expose>
ur::task<std::vector<double>> steps_at_far_end(ur::context& ctx, const model::fabric& fabric,
                                               Ends& near, Ends& far, std::size_t size,
                                               Expose expose) {
  ur::region<std::byte> here = ctx.allocate<std::byte>(size);
  ur::region<std::byte> there = ctx.allocate<std::byte>(size);
  const std::span<std::byte> ours = here.slice(size - mebibyte, mebibyte);
  const std::span<std::byte> theirs = there.slice(size - mebibyte, mebibyte);
  const auto opened = expose(there, theirs);
  const auto remote = opened.remote().slice(opened.remote().size() - mebibyte, mebibyte);
  std::vector<double> steps;
  for (std::uint64_t step = 0; step < 3; ++step) {
    co_await ctx.sleep(5ms);  // For keys to cross, if there are any.
    test::fill_noise(step == 2 ? theirs : ours, step);
    const std::uint64_t before = page_steps(fabric);
    if (step == 0) co_await ur::when_all(far.recv(theirs), near.send(ours));
    if (step == 1) co_await near.write(ours, remote);
    if (step == 2) co_await near.read(ours, remote);
    steps.push_back(static_cast<double>(page_steps(fabric) - before));
    CHECK(test::same_bytes(ours, theirs));
  }
  co_return steps;
}

void check_alike(const std::vector<double>& large, const std::vector<double>& small) {
  for (std::size_t step = 0; step < small.size(); ++step) CHECK(large[step] <= 1.25 * small[step]);
}

std::uint64_t recoveries(const ur::channel& end) {
  std::uint64_t total = 0;
  for (const ur::lane_info& lane : end.lanes()) total += lane.recoveries;
  return total;
}

/// The lanes that are up, each as "verbs:DEVICE-DEVICE".
std::string lanes_text(const ur::channel& end) {
  std::string text;
  for (const ur::lane_info& lane : end.lanes()) {
    if (lane.state != ur::lane_state::up) continue;
    text += lane.name.substr(0, lane.name.find('#')) + "-" + lane.peer_name + " ";
  }
  return text;
}

bool has_one_lane_a_rail(const model::fabric& fabric, int cable) {
  return fabric.rail_loads(cable, 0) == std::vector{1, 1} &&
         fabric.rail_loads(cable, 1) == std::vector{1, 1};
}

/// Two cables of two rails. Each joins the first controller of one host to the second of the other.
void add_crossed_cables(model::fabric& fabric) {
  for (const int cable : {0, 1}) {
    fabric.add_cable({.rails = 2,
                      .a = {.host = 0, .controller = cable},
                      .b = {.host = 1, .controller = 3 - cable},
                      .shared_unique_id = true});
  }
}

constexpr std::string_view crossed_lanes =
    "verbs:usb4_rdma0-usb4_rdma15 verbs:usb4_rdma1-usb4_rdma16 "
    "verbs:usb4_rdma5-usb4_rdma10 verbs:usb4_rdma6-usb4_rdma11 ";

}  // namespace

MODEL_TEST("on USB4 a channel's cost does not depend on the size of a region or the offset in it") {
  fabric.add_cable({});
  const test::meeting where = test::meeting_on(fabric);
  channel_ends ends = co_await channel_ends::open(ctx, where, 1);
  const auto whole = [&](ur::region<std::byte>& memory, std::span<std::byte> /*part*/) {
    return ends.far.expose(memory, ur::access::read_write);
  };
  const auto small = co_await steps_at_far_end(ctx, fabric, ends.near, ends.far, mebibyte, whole);
  co_await ends.await_lanes(1);
  const auto large =
      co_await steps_at_far_end(ctx, fabric, ends.near, ends.far, 256 * mebibyte, whole);
  check_alike(large, small);
}

MODEL_TEST("on USB4 a raw queue pair's cost does not depend on the offset in a local region") {
  fabric.add_cable({});
  ur::verbs::device near_device(ctx, "usb4_rdma0");
  ur::verbs::device far_device(ctx, "usb4_rdma5");
  ur::verbs::queue_pair near(near_device);
  ur::verbs::queue_pair far(far_device);
  co_await near.connect(far.local());
  co_await far.connect(near.local());
  const auto last = [&](ur::region<std::byte>& /*memory*/, std::span<std::byte> part) {
    return far_device.expose(part, ur::access::read_write);
  };
  const auto small = co_await steps_at_far_end(ctx, fabric, near, far, mebibyte, last);
  const auto large = co_await steps_at_far_end(ctx, fabric, near, far, 256 * mebibyte, last);
  check_alike(large, small);

  test::log_capture log;
  ur::region<std::byte> memory = ctx.allocate<std::byte>(16 * mebibyte);
  const auto window = far_device.expose(memory, ur::access::read);
  CHECK(log.has("Expose slices of about 1 MiB"));
}

MODEL_TEST("thousands of regions keep a raw queue pair within the registrations that USB4 has") {
  fabric.add_cable({});
  ur::verbs::device near_device(ctx, "usb4_rdma0");
  ur::verbs::device far_device(ctx, "usb4_rdma5");
  ur::verbs::queue_pair near(near_device, 8);
  ur::verbs::queue_pair far(far_device);
  co_await near.connect(far.local());
  co_await far.connect(near.local());
  ur::region<int> there = ctx.allocate<int>(2000);
  const auto window = far_device.expose(there, ur::access::write);
  std::vector<ur::region<int>> sources(there.size());
  std::vector<decltype(near.write(there, window.remote()))> writes;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    sources[i] = ctx.allocate<int>(1);
    sources[i][0] = static_cast<int>(i);
    writes.push_back(near.write(sources[i], window.remote().slice(i, 1)));
  }
  co_await ur::when_all(std::move(writes));
  CHECK(there[1999] == 1999);
  CHECK(fabric.calls(0).peak_registrations < 512);
}

MODEL_TEST("on USB4 no region is registered, so no key to one exists") {
  fabric.add_cable({});
  const test::meeting where = test::meeting_on(fabric);
  channel_ends ends = co_await channel_ends::open(ctx, where, 1);
  const std::uint64_t before = fabric.calls(1).registrations;
  co_await ends.move_every_way(300'000);
  CHECK(fabric.calls(1).registrations == before);
}

MODEL_TEST("reads on USB4 lose no lane when one frame in a thousand is lost") {
  fabric.add_cable({.rails = 2});
  const test::meeting where = test::meeting_on(fabric);
  channel_ends ends = co_await channel_ends::open(ctx, where, 2);
  ur::region<std::byte> there = ctx.allocate<std::byte>(4 * mebibyte);
  ur::region<std::byte> here = ctx.allocate<std::byte>(there.size());
  test::fill_noise(there, 1);
  ur::grant<std::byte> grant = ends.far.expose(there, ur::access::read);
  fabric.lose_frames(0.001, test::seed());
  const auto frames_lost = [&] {
    const std::vector<int> credits = fabric.rail_credits(0, 1);
    return (2 * 768) - credits[0] - credits[1];
  };
  while (frames_lost() < 30) co_await ends.near.read(here, grant.remote());
  CHECK(test::same_bytes(here, there));
  CHECK(test::lanes_up(ends.near) == 2);
  CHECK(recoveries(ends.near) == 0);
}

// Half of the frames that are lost here are the first of their message.
MODEL_TEST("messages of two frames lose no USB4 lane when frames are lost") {
  fabric.add_cable({});
  const test::meeting where = test::meeting_on(fabric);
  channel_ends ends = co_await channel_ends::open(ctx, where, 1);
  const std::vector<std::byte> sent = test::noise(6000, 1);
  std::vector<std::byte> received(sent.size());
  fabric.lose_frames(0.005, test::seed());
  while (fabric.rail_credits(0, 0).front() > 768 - 20) {
    co_await channel_ends::pass(ends.near, ends.far, sent, received);
  }
  CHECK(test::same_bytes(sent, received));
  CHECK(recoveries(ends.near) == 0);
}

TEST_CASE("completions in any order lose no lane and no byte") {
  for (const model::family kind : {model::family::usb4, model::family::roce}) {
    model::fabric fabric({.kind = kind});
    fabric.reorder_completions(0.05, test::seed());
    test::run([&](ur::context& ctx) -> ur::task<> {
      const test::meeting where = test::meeting_on(fabric);
      channel_ends ends = co_await channel_ends::open(ctx, where, 1);
      for (int round = 0; round < 4; ++round) {
        co_await ends.move_every_way(3 * mebibyte);
        co_await ends.stream_until([] { return true; });
      }
      CHECK(recoveries(ends.near) == 0);
    });
  }
}

MODEL_TEST("rails that appear one by one, in another order at each end, get one lane each") {
  fabric.add_cable({.rails = 2});
  fabric.add_cable({.rails = 2});
  const test::meeting where = test::meeting_on(fabric);
  fabric.set_rail(1, 0, 0, false);
  fabric.set_rail(1, 1, 1, false);
  channel_ends ends = co_await channel_ends::open(ctx, where, 2);
  fabric.set_rail(1, 0, 0, true);
  co_await ctx.sleep(1s);
  fabric.set_rail(1, 1, 1, true);
  co_await ends.await_lanes(4);
  co_await ctx.sleep(1s);
  CHECK(has_one_lane_a_rail(fabric, 1));
  CHECK(lanes_text(ends.near) ==
        "verbs:usb4_rdma0-usb4_rdma5 verbs:usb4_rdma1-usb4_rdma6 "
        "verbs:usb4_rdma10-usb4_rdma15 verbs:usb4_rdma11-usb4_rdma16 ");
}

MODEL_TEST("a device that appears just before the loop goes away for seconds is still noticed") {
  fabric.add_cable({});
  ur::detail::device_monitor& monitor =
      ur::detail::loop_of(ctx).service<ur::detail::device_monitor>();
  const std::uint64_t before = monitor.generation();
  co_await ctx.sleep(100ms);
  std::this_thread::sleep_for(3100ms);
  co_await ctx.sleep(1ms);
  CHECK(monitor.generation() != before);
}

MODEL_TEST("a lane that is redialled returns to the rail that it left") {
  fabric.add_cable({.rails = 2});
  const test::log_capture quiet;
  const test::meeting where = test::meeting_on(fabric);
  channel_ends ends = co_await channel_ends::open(ctx, where, 2);
  for (std::uint64_t round = 1; round <= 4; ++round) {
    test::break_lane(ends.near, round % 2 == 0 ? "verbs:usb4_rdma0" : "verbs:usb4_rdma1");
    co_await test::eventually(ctx, [&] { return recoveries(ends.far) == round; });
    co_await ends.await_lanes(2);
    CHECK(has_one_lane_a_rail(fabric, 0));
  }
}

MODEL_TEST("crossed cables whose controllers share a unique_id lose only their own lanes") {
  add_crossed_cables(fabric);
  const test::log_capture quiet;
  const test::meeting where = test::meeting_on(fabric);
  channel_ends ends = co_await channel_ends::open(ctx, where, 4);
  CHECK(lanes_text(ends.near) == crossed_lanes);
  const auto replug = [&]() -> ur::task<> {
    // The last rail goes first, and the other takes posts and queue pairs a while longer.
    fabric.mute(0);
    for (const int host : {0, 1}) fabric.set_rail(0, host, 1, false);
    co_await ctx.sleep(700ms);
    fabric.remove(0);
    co_await test::eventually(ctx, [&] { return fabric.open_contexts(0) == 0; });
    co_await ctx.sleep(1500ms);
    fabric.plug(0);
    co_await ctx.sleep(1s);
    for (const int host : {0, 1}) fabric.set_rail(0, host, 1, true);
    co_await ends.await_lanes(4);
  };
  co_await ends.stream_during(replug());
  CHECK(lanes_text(ends.near) == crossed_lanes);
  CHECK(test::lane_named(ends.near, "verbs:usb4_rdma5").recoveries == 0);
  CHECK(test::lane_named(ends.near, "verbs:usb4_rdma6").recoveries == 0);
  CHECK((has_one_lane_a_rail(fabric, 0) && has_one_lane_a_rail(fabric, 1)));
}

MODEL_TEST("cables that nothing told apart are paired rightly after one has been replugged") {
  // The two hosts find their first controllers first, and these are on different cables.
  add_crossed_cables(fabric);
  fabric.rediscover(0, 1);
  const test::log_capture quiet;
  const test::meeting where = test::meeting_on(fabric);
  channel_ends ends = co_await channel_ends::open(ctx, where, 4);
  REQUIRE(lanes_text(ends.near) != crossed_lanes);
  const auto replug = [&]() -> ur::task<> {
    fabric.pull(0);
    co_await test::eventually(ctx,
                              [&] { return lanes_text(ends.near) == crossed_lanes.substr(58); });
    fabric.plug(0);
    co_await test::eventually(ctx, [&] { return lanes_text(ends.near) == crossed_lanes; });
  };
  co_await ends.stream_during(replug());
  co_await test::eventually(
      ctx, [&] { return has_one_lane_a_rail(fabric, 0) && has_one_lane_a_rail(fabric, 1); });
}

MODEL_TEST("a wedged cable gets one warning, and carries data again after a replug") {
  fabric.add_cable({.rails = 2, .a = {.host = 0, .controller = 10}});
  fabric.add_cable({.rails = 2});
  test::log_capture log;
  const test::meeting where = test::meeting_on(fabric);
  channel_ends ends = co_await channel_ends::open(ctx, where, 4);
  const auto wedge = [&]() -> ur::task<> {
    fabric.mute(0);
    fabric.leak_credits(0);
    co_await ends.await_lanes(2);
    fabric.plug(0);
    co_await test::eventually(ctx, [&] { return log.has("cannot be used"); });
    co_await ctx.sleep(2s);
    fabric.pull(0);
    fabric.plug(0);
    co_await ends.await_lanes(4);
  };
  co_await ends.stream_during(wedge());
  CHECK(log.count("cannot be used") == 1);
  CHECK(log.has("replug the cable"));
}

MODEL_TEST("a cable without GIDs gets one warning, although another cable works") {
  const std::vector<model::gid_row> none;
  fabric.add_cable({});
  fabric.add_cable({.rails = 2, .a = {.host = 0, .gids = none, .controller = 11}});
  test::log_capture log;
  const test::meeting where = test::meeting_on(fabric);
  for (int channel = 0; channel < 2; ++channel) co_await channel_ends::open(ctx, where, 1);
  CHECK(log.has("usb4_rdma55 cannot be used: the GID table is empty"));
  CHECK(log.count("cannot be used") == 1);
}

MODEL_TEST("a cable for which the driver has made no device gets one warning") {
  fabric.add_cable({});
  fabric.add_cable({.a = {.host = 0, .controller = 12}});
  fabric.set_rail(1, 0, 0, false);
  test::log_capture log;
  const test::meeting where = test::meeting_on(fabric);
  for (int channel = 0; channel < 2; ++channel) co_await channel_ends::open(ctx, where, 1);
  CHECK(log.has("usb4_rdma60 cannot be used: its cable is plugged in"));
  CHECK(log.count("cannot be used") == 1);
}

MODEL_TEST("many channels on USB4 stay within the registrations that the driver reports") {
  fabric.add_cable({.rails = 2});
  const test::meeting where = test::meeting_on(fabric);
  std::vector<channel_ends> channels;
  for (int i = 0; i < 15; ++i) {
    channel_ends opened = co_await channel_ends::open(ctx, where, 2);
    channels.push_back(std::move(opened));
  }
  co_await channels.back().move_every_way(mebibyte);
  CHECK(fabric.live().registrations < 1024);
}
