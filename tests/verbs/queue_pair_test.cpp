#include <numeric>

#include "memory/udmabuf.hpp"
#include "verbs/raw_ends.hpp"

namespace {

using test::raw_ends;

/// Writes into a dma-buf through a window, and receives into it as a region.
ur::task<> fill_dma_buf(ur::context& ctx, raw_ends& ends) {
  co_await ends.connect();
  const shm_test::exported_buffer exported(8192);
  ur::region<std::uint32_t> imported = ctx.import_dma_buf<std::uint32_t>(exported.handle.get());
  const auto window = ends.far_device.expose(imported.slice(1500, 1), ur::access::write);
  const std::array<std::uint32_t, 1> value{77};
  co_await ends.near.write(value, window.remote());
  co_await ur::when_all(ends.far.recv(imported.slice(3, 1)), ends.near.send(value));
  CHECK(exported.device_view()[1500] == 77);
  CHECK(exported.device_view()[3] == 77);
}

}  // namespace

RIG_TEST("a queue pair carries messages of any size across the cable") {
  raw_ends ends(ctx, cables);
  co_await ends.connect();
  const std::uint64_t before = cables.carried(0);
  const std::array<std::size_t, 5> sizes{0, 1, 4048, 4097, 300'000};
  for (const std::size_t size : sizes) co_await ends.exchange(size);
  CHECK(cables.carried(0) - before >= 300'000);
}

RIG_TEST("a queue pair writes to a window and reads it back") {
  raw_ends ends(ctx, cables);
  co_await ends.connect();
  ur::region<int> there = ctx.allocate<int>(10'000);
  const ur::verbs::window<int> window = ends.far_device.expose(there, ur::access::read_write);
  const ur::remote<int> target = window.remote();
  ur::region<int> here = ctx.allocate<int>(5000);
  std::iota(here.begin(), here.end(), 1);

  co_await ends.near.write(here, target.slice(100, 5000));
  co_await ends.near.write(here.slice(0, 0), target.slice(0, 0));
  CHECK(std::ranges::equal(there.slice(100, 5000), here));
  CHECK(there[99] + there[5100] == 0);
  std::vector<int> back(3);
  co_await ends.near.read(back, target.slice(99, 3));
  CHECK(back == std::vector{0, 1, 2});
}

RIG_TEST("operations beyond a queue pair's depth wait their turn") {
  raw_ends ends(ctx, cables, {.send_depth = 2});
  co_await ends.connect();
  ur::region<int> there = ctx.allocate<int>(50);
  const ur::verbs::window<int> window = ends.far_device.expose(there, ur::access::write);
  ur::region<int> here = ctx.allocate<int>(50);
  std::iota(here.begin(), here.end(), 1);
  std::vector<decltype(ends.near.write(here, window.remote()))> writes;
  writes.reserve(here.size());
  for (std::size_t i = 0; i < here.size(); ++i) {
    writes.push_back(ends.near.write(here.slice(i, 1), window.remote().slice(i, 1)));
  }
  co_await ur::when_all(std::move(writes));
  CHECK(std::ranges::equal(there, here));
}

RIG_TEST("a receive that times out fails its queue pair and every operation on it") {
  raw_ends ends(ctx, cables);
  co_await ends.connect();
  std::array<int, 1> first{};
  std::array<int, 1> second{};
  co_await ur::when_all(
      test::fails(ur::with_timeout(ends.far.recv(first), 10ms), ur::errc::timed_out, "recv"),
      test::fails(ends.far.recv(second), ur::errc::device_error, "a recv was stopped"));
  co_await test::fails(ends.far.send(first), ur::errc::device_error, "a recv was stopped");
  const std::array<int, 1> late{7};
  co_await test::fails(ends.near.send(late), ur::errc::peer_lost, "does not answer");
  CHECK(first[0] + second[0] == 0);
}

RIG_TEST("destroying a queue pair cancels what is pending") {
  raw_ends ends(ctx, cables);
  co_await ends.connect();
  std::array<int, 1> buffer{};
  const auto destroy = [&]() -> ur::task<> {
    const ur::verbs::queue_pair last = std::move(ends.far);
    co_return;
  };
  co_await ur::when_all(test::fails(ends.far.recv(buffer), ur::errc::cancelled), destroy());
}

MODEL_TEST("a mistake in a call leaves a queue pair usable") {
  fabric.add_cable({.offers = model::features::no_read});
  raw_ends ends(ctx, fabric);
  std::array<int, 4> small{};
  co_await test::fails(ends.near.send(small), ur::errc::invalid_argument, "not connected");
  ur::verbs::endpoint odd = ends.far.local();
  odd.mtu = 1500;
  co_await test::fails(ends.near.connect(odd), ur::errc::invalid_argument, "mtu");
  co_await ends.connect();

  co_await test::fails(ends.connect(), ur::errc::invalid_argument, "only once");
  const ur::region<char> huge = ctx.allocate<char>((16 << 20) + 1);
  co_await test::fails(ends.near.send(huge), ur::errc::message_too_long, "limit is 16 MiB");
  const ur::remote<int> far(4096, 1, 4);
  co_await test::fails(ends.near.write(small, far.slice(0, 3)), ur::errc::out_of_range);
  co_await test::fails(ends.near.read(small, far), ur::errc::not_supported, "usb4_rdma0: read");
  const std::array<char, 3> ragged{};
  co_await ur::when_all(test::fails(ends.far.recv(small), ur::errc::type_mismatch, "3 bytes"),
                        ends.near.send(ragged));
  test::throws([&] { return ur::verbs::queue_pair(ends.near_device, 1025); },
               ur::errc::invalid_argument, "1 to 1024");
  co_await ends.exchange(100);
}

MODEL_TEST("a message that does not fit fails both queue pairs") {
  fabric.add_cable({});
  raw_ends ends(ctx, fabric);
  co_await ends.connect();
  std::array<int, 1> small{};
  const std::array<int, 2> large{};
  co_await ur::when_all(test::fails(ends.far.recv(small), ur::errc::message_too_long),
                        test::fails(ends.near.send(large), ur::errc::device_error));
}

MODEL_TEST("queue pairs agree on the smaller MTU, and connect over InfiniBand") {
  fabric.add_cable({.kind = model::family::roce, .b = {.host = 1, .mtu = IBV_MTU_1024}});
  raw_ends roce(ctx, fabric);
  co_await roce.connect();
  co_await roce.exchange(10'000);
  fabric.add_cable({.kind = model::family::infiniband});
  raw_ends infiniband(ctx, fabric);
  co_await infiniband.connect();
  co_await infiniband.exchange(10'000);
}

MODEL_TEST("a queue pair registers memory once, however often it is used") {
  fabric.add_cable({});
  raw_ends ends(ctx, fabric);
  co_await ends.connect();
  ur::region<int> memory = ctx.allocate<int>(100);
  std::vector<int> plain(100);
  for (std::size_t i = 0; i < 20; ++i) {
    co_await ur::when_all(ends.far.recv(plain), ends.near.send(memory.slice(i, 50)));
  }
  CHECK(fabric.calls(0).registrations == 1);
  CHECK(fabric.calls(1).registrations == 1);
}

MODEL_TEST("a queue pair moves a region that takes most of the memlock limit") {
  fabric.limit_memlock(8 << 20);
  for (const model::family kind : std::array{model::family::roce, model::family::usb4}) {
    fabric.add_cable({.kind = kind});
    raw_ends ends(ctx, fabric);
    co_await ends.connect();
    ur::region<std::byte> here = ctx.allocate<std::byte>(5 << 20);
    ur::region<std::byte> there = ctx.allocate<std::byte>(here.size());
    const auto window = ends.far_device.expose(there, ur::access::write);
    for (std::uint64_t round = 0; round < 3; ++round) {
      test::fill_noise(here, round);
      co_await ends.near.write(here, window.remote());
      CHECK(test::same_bytes(here, there));
    }
  }
}

MODEL_TEST("a queue pair sleeps without polling, and outlasts a lost wake-up") {
  fabric.add_cable({});
  raw_ends ends(ctx, fabric);
  co_await ends.connect();
  std::array<int, 1> buffer{};
  const auto send_later = [&]() -> ur::task<> {
    const std::uint64_t arms = fabric.calls(1).arm;
    co_await test::eventually(ctx, [&] { return fabric.calls(1).arm > arms; });
    const std::uint64_t polls = fabric.calls(1).empty_poll;
    co_await ctx.sleep(20ms);
    CHECK(fabric.calls(1).empty_poll - polls < 5);
    const std::array<int, 1> message{};
    co_await ends.near.send(message);
  };
  co_await ur::when_all(ends.far.recv(buffer), send_later());
  CHECK(fabric.calls(1).get_event == 1);

  fabric.suppress_notifications(1);
  co_await ur::when_all(ends.far.recv(buffer), send_later());
  CHECK(fabric.suppressed_notifications() >= 1);
}

GUEST_TEST("a dma-buf that soft-RoCE cannot register is copied into, and cannot be exposed") {
  raw_ends ends(ctx, cables);
  co_await ends.connect();
  const shm_test::exported_buffer exported(8192);
  ur::region<std::uint32_t> imported = ctx.import_dma_buf<std::uint32_t>(exported.handle.get());
  test::throws([&] { return ends.far_device.expose(imported, ur::access::write); },
               ur::errc::not_supported, "rxe1: cannot register a dma-buf");
  const std::array<std::uint32_t, 1> value{77};
  co_await ur::when_all(ends.far.recv(imported.slice(3, 1)), ends.near.send(value));
  CHECK(exported.device_view()[3] == 77);
}

// In the guest for the sake of /dev/udmabuf.
TEST_CASE("a dma-buf is registered by its descriptor where the device can, else by its mapping" *
          doctest::test_suite("soft-roce")) {
  for (const bool can : {true, false}) {
    model::fabric fabric({.dma_buf = can});
    test::run([&](ur::context& ctx) -> ur::task<> {
      raw_ends ends(ctx, fabric);
      co_await fill_dma_buf(ctx, ends);
    });
    CHECK(fabric.calls(1).registrations == 2);
    CHECK(fabric.calls(1).dma_buf_registrations == (can ? 2 : 0));
  }
}
