// Channels over verbs lanes that stay healthy.

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <thread>

#include "lanes/verbs/channels.hpp"
#include "support/process.hpp"

namespace {

using test::channel_ends;

/// Holds this thread to a memlock limit, which root otherwise escapes.
class unprivileged_memlock {
 public:
  explicit unprivileged_memlock(rlim_t bytes) {
    REQUIRE(::getrlimit(RLIMIT_MEMLOCK, &before_) == 0);
    const rlimit lowered{bytes, before_.rlim_max};
    REQUIRE(::setrlimit(RLIMIT_MEMLOCK, &lowered) == 0);
    set_exempt(false);
  }

  unprivileged_memlock(const unprivileged_memlock&) = delete;
  unprivileged_memlock& operator=(const unprivileged_memlock&) = delete;

  ~unprivileged_memlock() {
    set_exempt(true);
    CHECK(::setrlimit(RLIMIT_MEMLOCK, &before_) == 0);
  }

 private:
  static void set_exempt(bool exempt) {
    __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
    std::array<__user_cap_data_struct, 2> sets{};
    CHECK(::syscall(SYS_capget, &header, sets.data()) == 0);
    sets[0].effective = sets[0].permitted & ~(exempt ? 0U : 1U << CAP_IPC_LOCK);
    CHECK(::syscall(SYS_capset, &header, sets.data()) == 0);
  }

  rlimit before_{};
};

/// Sends far more than any buffer holds while the peer does the same, and receives only later.
ur::task<> flood_then_drain(ur::context& ctx, ur::channel& peer, bool& exact) {
  constexpr std::uint32_t count = 1500;
  const auto flood = [&]() -> ur::task<> {
    std::array<std::uint32_t, 500> message{};
    for (std::uint32_t i = 0; i < count; ++i) {
      message.front() = message.back() = i;
      co_await peer.send(message);
    }
  };
  const auto drain = [&]() -> ur::task<> {
    co_await ctx.sleep(100ms);
    std::array<std::uint32_t, 500> message{};
    exact = true;
    for (std::uint32_t i = 0; i < count; ++i) {
      co_await peer.recv(message);
      exact = exact && message.front() == i && message.back() == i;
    }
  };
  co_await ur::when_all(flood(), drain());
}

}  // namespace

RIG_TEST("one channel moves messages, writes and reads over two cables at once") {
  const test::meeting where = test::meeting_on(cables);
  channel_ends ends = co_await channel_ends::open(ctx, where, 2);
  const std::array before{cables.carried(0), cables.carried(1)};
  // A lane whose first fragment was late counts as slow, and gets no share until its next probe.
  for (int round = 0; round < 10; ++round) {
    co_await ends.move_every_way(2 << 20);
    if (std::ranges::all_of(ends.near.lanes(),
                            [](const auto& lane) { return lane.bytes_sent > 100'000; }))
      break;
  }
  CHECK(cables.carried(0) - before[0] > 100'000);
  CHECK(cables.carried(1) - before[1] > 100'000);
  co_await ends.close();
}

TEST_CASE("two USB4 cables get one queue pair for each rail, and every rail carries data") {
  model::fabric fabric({.rails = 2});
  fabric.add_cable({.rails = 2});
  test::run([&](ur::context& ctx) -> ur::task<> {
    const test::meeting where = test::meeting_on(fabric);
    channel_ends ends = co_await channel_ends::open(ctx, where, 4);
    co_await ends.stream_until([&] {
      return std::ranges::all_of(ends.near.lanes(),
                                 [](const auto& lane) { return lane.bytes_sent > 100'000; });
    });
    for (int cable = 0; cable < 2; ++cable) {
      CHECK(fabric.rail_loads(cable, 0) == std::vector{1, 1});
      CHECK(fabric.rail_loads(cable, 1) == std::vector{1, 1});
      CHECK(fabric.open_contexts(cable) == 2);
      CHECK(fabric.carried(cable).total() > 200'000);
    }
    co_await ends.close();
  });
}

MODEL_TEST("ports that a subnet pairs are not also tried against the other cable's") {
  fabric.add_cable({.kind = model::family::roce});
  fabric.add_cable({.kind = model::family::roce});
  fabric.hold(0);
  fabric.hold(1);
  const auto release = [&]() -> ur::task<> {
    co_await test::eventually(ctx, [&] { return fabric.calls(1).post_send >= 2; });
    co_await ctx.sleep(60ms);
    fabric.plug(0);
    fabric.plug(1);
  };
  const test::meeting where = test::meeting_on(fabric);
  co_await ur::when_all(channel_ends::open(ctx, where, 2), release());
  CHECK(fabric.calls(0).queue_pairs == 2);
}

MODEL_TEST("memory that was adopted as const can still be received and read into") {
  fabric.add_cable({.kind = model::family::roce});
  const test::meeting where = test::meeting_on(fabric);
  channel_ends ends = co_await channel_ends::open(ctx, where, 1);
  ur::region<std::byte> source = ctx.allocate<std::byte>(200'000);
  std::vector<std::byte> target(source.size());
  const auto adopted = ctx.adopt(std::as_const(target));
  ur::grant<std::byte> grant = ends.near.expose(source, ur::access::read);
  test::fill_noise(source, 1);
  co_await ur::when_all(ends.near.send(source), ends.far.recv(target));
  CHECK(test::same_bytes(source, target));
  test::fill_noise(source, 2);
  co_await ends.far.read(target, grant.remote());
  CHECK(test::same_bytes(source, target));
  co_await ends.close();
}

// Scenario 20, which the conformance suite also has.
MODEL_TEST("a peer whose loop is away is never sent more than it has receives for") {
  fabric.add_cable({});
  const test::meeting where = test::meeting_on(fabric);
  ur::listener door = ur::listen(ctx, where.address, where.server);
  const std::string address = door.addresses().at(0);
  std::array<bool, 2> exact{};
  const std::jthread sleeper([&] {
    ur::context own;
    ur::channel peer = own.run(ur::connect(own, address, where.client));
    std::this_thread::sleep_for(200ms);
    own.run(flood_then_drain(own, peer, exact[0]));
    own.run(peer.send_value(exact[0]));
    own.run(peer.close());
  });
  ur::channel peer = co_await door.accept();
  co_await flood_then_drain(ctx, peer, exact[1]);
  const bool exact_there = co_await peer.recv_value<bool>();
  CHECK((exact_there && exact[1]));
  co_await test::fails(peer.recv_value<bool>(), ur::errc::closed);
}

// Scenario 18.
TEST_CASE("a channel uses what a device has, and splits what is over its largest message") {
  constexpr std::size_t size = 17 << 20;
  for (const auto offers :
       {model::features::all, model::features::no_read, model::features::send_only}) {
    const model::fabric fabric({.kind = model::family::roce, .offers = offers});
    test::run([&](ur::context& ctx) -> ur::task<> {
      const test::meeting where = test::meeting_on(fabric);
      channel_ends ends = co_await channel_ends::open(ctx, where, 1);
      co_await ends.move_every_way(size);
      // Large regions are staged until they are registered, but these are registered at once.
      const model::traffic before = fabric.carried(0);
      co_await ends.move_every_way(1 << 20);
      const model::traffic after = fabric.carried(0);
      CHECK((after.read - before.read >= 1 << 20) == (offers == model::features::all));
      CHECK((after.written - before.written >= 2 << 20) == (offers != model::features::send_only));
      co_await ends.close();
    });
    CHECK(fabric.carried(0).total() >= 3 * size);
  }
}

// Scenario 18.
MODEL_TEST("a channel that may use only a device in Apple mode is refused, with the reason") {
  fabric.add_cable({.apple_mode = true});
  const test::meeting where = test::meeting_on(fabric);
  const auto outcome = co_await ur::attempt(channel_ends::open(ctx, where, 1));
  REQUIRE(outcome.code() == ur::errc::no_lane);
  CHECK(std::string(outcome.error().what()).find("Apple mode") != std::string::npos);
}

// Scenario 15.
MODEL_TEST("four rails move a gigabyte under a memlock limit of 8 MiB") {
  fabric.add_cable({.rails = 4});
  fabric.limit_memlock(8 << 20);
  test::log_capture log;
  const test::meeting where = test::meeting_on(fabric);
  channel_ends ends = co_await channel_ends::open(ctx, where, 4);
  CHECK(fabric.rail_loads(0, 0) == std::vector{1, 1, 1, 1});
  ur::region<std::byte> source = ctx.allocate<std::byte>(64 << 20);
  ur::region<std::byte> target = ctx.allocate<std::byte>(source.size() - 16);
  test::fill_noise(source, 1);
  for (std::size_t round = 0; round < 16; ++round) {
    const std::span<const std::byte> part = source.slice(round, target.size());
    co_await ur::when_all(ends.near.send(part), ends.far.recv(target));
    CHECK(test::same_bytes(part, target));
  }
  for (const ur::lane_info& lane : ends.near.lanes()) CHECK(lane.bytes_sent > 0);
  CHECK(log.count("the memlock limit is 8 MiB") == 1);
  CHECK(fabric.peak_pinned_bytes(0) < (5 << 20));
  co_await ends.close();
}

// Scenario 15.
MODEL_TEST("a channel works through the smallest pool, and without one says what it needs") {
  fabric.add_cable({.rails = 4});
  fabric.limit_memlock(32 << 10);
  const test::log_capture quiet;
  const test::meeting where = test::meeting_on(fabric);
  co_await test::fails(channel_ends::open(ctx, where, 1), ur::errc::no_lane,
                       "needs 48 KiB more of locked memory, and the memlock limit of 32 KiB");

  fabric.limit_memlock(64 << 10);
  channel_ends ends = co_await channel_ends::open(ctx, where, 1);
  co_await ends.move_every_way(2 << 20);
  co_await ends.close();
}

// Scenario 15.
GUEST_TEST("the kernel's memlock limit of 8 MiB leaves soft-RoCE lanes working") {
  const unprivileged_memlock limit(8 << 20);
  test::log_capture log;
  const test::meeting where = test::meeting_on(cables);
  channel_ends ends = co_await channel_ends::open(ctx, where, 2);
  ur::region<std::byte> memory = ctx.allocate<std::byte>(9 << 20);
  const std::span<std::byte> source = memory.slice(0, 1'500'000);
  const std::span<std::byte> target = memory.slice(source.size(), source.size());
  test::fill_noise(source, 1);
  co_await channel_ends::pass(ends.near, ends.far, source, target);
  CHECK(test::same_bytes(source, target));
  co_await test::eventually(
      ctx, [&] { return log.has("cannot register 9 MiB: the memlock limit is 8 MiB"); });
  co_await ends.close();
}

// Scenario 15.
GUEST_TEST("the kernel's memlock limit of 64 KiB is stated, with what a lane needs") {
  const unprivileged_memlock limit(64 << 10);  // For both ends together.
  const test::meeting where = test::meeting_on("verbs:rxe0", "verbs:rxe1");
  co_await test::fails(channel_ends::open(ctx, where, 1), ur::errc::no_lane,
                       "needs 48 KiB more of locked memory, and the memlock limit of 64 KiB");
}

// Scenario 16. CI also runs all the model's tests on epoll.
TEST_CASE("soft-RoCE lanes wake a loop that sleeps in epoll" * doctest::test_suite("soft-roce")) {
  ur::context_options options;
  options.backend = ur::io_backend::epoll;
  options.spin = 0us;
  const auto body = [](ur::context& ctx) -> ur::task<> {
    const test::meeting where = test::meeting_on("verbs:rxe0", "verbs:rxe1");
    channel_ends ends = co_await channel_ends::open(ctx, where, 1);
    co_await ends.move_every_way(100'000);
    co_await ends.close();
  };
  test::run(body, options);
}

// Scenario 8. Linux gives the row of a deleted address to the next one, so the rows then differ.
GUEST_TEST("soft-RoCE ports connect by link-local GIDs alone, and by GIDs in different rows") {
  const test::meeting where = test::meeting_on("verbs:rxe0", "verbs:rxe1");
  for (const bool link_local : {true, false}) {
    test::shell(link_local ? "ip address delete 10.77.0.1/24 dev l0a"
                           : "ip address add fd00::1/64 dev l0a nodad && "
                             "ip address add 10.77.0.1/24 dev l0a");
    co_await ctx.sleep(150ms);  // For the last survey to go stale.
    channel_ends ends = co_await channel_ends::open(ctx, where, 1);
    const ur::verbs::device_info near = ur::verbs::device(ctx, "rxe0").info();
    CHECK(near.gid.starts_with(link_local ? "fe80::" : "::ffff:"));
    CHECK(near.gid_index != ur::verbs::device(ctx, "rxe1").info().gid_index);
    co_await channel_ends::pass(ends.near, ends.far, {}, {});
    co_await ends.close();
  }
  test::shell("ip address delete fd00::1/64 dev l0a && guest-cable plug 0");
}

// Scenario 9.
GUEST_TEST("soft-RoCE ports with unequal MTUs use the smaller") {
  test::shell("ip link set l0b mtu 1500");
  const test::meeting where = test::meeting_on("verbs:rxe0", "verbs:rxe1");
  channel_ends ends = co_await channel_ends::open(ctx, where, 1);
  CHECK(ur::verbs::device(ctx, "rxe1").info().mtu == 1024);
  co_await ends.move_every_way(100'000);
  co_await ends.close();
  test::shell("ip link set l0b mtu 9000");
}

GUEST_TEST("a forked child has no descriptor of a device") {
  const test::meeting where = test::meeting_on(cables);
  channel_ends ends = co_await channel_ends::open(ctx, where, 2);
  REQUIRE_FALSE(cables.is_unused());
  test::child_process child([&] {
    if (!cables.is_unused()) throw std::runtime_error("the child has a device open");
  });
  CHECK(child.wait() == 0);
  co_await ends.move_every_way(100'000);
  co_await ends.close();
}

// Scenario 14.
RIG_TEST("opening and closing channels leaves no descriptor, queue pair or pinned page") {
  const test::meeting where =
      test::meeting_on("verbs:" + cables.device(0, 0), "verbs:" + cables.device(0, 1));
  ur::listener door = ur::listen(ctx, where.address, where.server);
  const std::string address = door.addresses().at(0);
  ur::region<std::byte> memory = ctx.allocate<std::byte>(100'000);
  const auto cycle = [&]() -> ur::task<> {
    auto both = co_await ur::when_all(ur::connect(ctx, address, where.client), door.accept());
    co_await ur::when_all(std::get<0>(both).send(memory.slice(0, 50'000)),
                          std::get<1>(both).recv(memory.slice(50'000, 50'000)));
    co_await ur::when_all(std::get<0>(both).close(), std::get<1>(both).close());
  };
  co_await cycle();
  co_await test::eventually(ctx, [&] { return cables.is_unused(); });
  const std::ptrdiff_t descriptors = test::open_descriptors();
  const int cycles = cables.is_model() ? 1000 : 4;
  for (int i = 0; i < cycles; ++i) co_await cycle();
  co_await test::eventually(
      ctx, [&] { return cables.is_unused() && test::open_descriptors() <= descriptors; });
}
