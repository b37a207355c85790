// `verbs::batch`: many requests, one call and one completion.

#include <numeric>

#include "channel/allocations.hpp"
#include "verbs/raw_ends.hpp"

using test::raw_ends;

DEVICES_TEST("a batch of any length runs in order, and can be posted again") {
  raw_ends ends(ctx, cables, {.send_depth = 8, .receive_depth = 3});
  co_await ends.connect();
  ur::region<int> there = ctx.allocate<int>(6000);
  const auto window = ends.far_device.expose(there, ur::access::read_write);
  std::vector<int> here(there.size());
  std::vector<int> back(there.size());
  ur::verbs::batch writes;
  ur::verbs::batch reads;
  co_await ends.near.post(writes);
  for (const std::size_t count : std::array<std::size_t, 3>{1, 6, 30}) {
    writes.clear();
    reads.clear();
    const std::size_t size = here.size() / count;
    for (std::size_t at = 0; at < here.size(); at += size) {
      const std::array halves{std::span(here).subspan(at, 1),
                              std::span(here).subspan(at + 1, size - 1)};
      writes.write(halves, window.remote().slice(at, size));
      reads.read(std::span(back).subspan(at, size), window.remote().slice(at, size));
    }
    writes.send(std::span(here).first(1), ur::verbs::immediate{1});
    writes.write(std::span(here).first(0), window.remote().slice(0, 0));
    const auto take_notice = [&]() -> ur::task<> {
      std::array<int, 1> notice{};
      co_await ends.far.recv(notice);
      CHECK(notice[0] == here[0]);
      CHECK(std::ranges::equal(there, here));
    };
    for (int round = 0; round < 2; ++round) {
      std::iota(here.begin(), here.end(), here.back() + 1);
      co_await ur::when_all(take_notice(), ends.near.post(writes));
      co_await ends.near.post(reads);
      CHECK(back == here);
    }
  }
}

DEVICES_TEST("a batch gives the result of each receive and each atomic") {
  raw_ends ends(ctx, cables);
  co_await ends.connect();
  ur::region<std::uint64_t> there = ctx.allocate<std::uint64_t>(1);
  const auto window = ends.far_device.expose(there, ur::access::read_write);
  const std::array<std::uint64_t, 1> five{5};
  std::array<std::array<std::uint64_t, 2>, 2> buffers{};
  std::array<ur::verbs::completion, 2> got{};
  std::array<std::uint64_t, 2> old{};
  ur::verbs::batch receives;
  receives.recv_any(buffers[0], got[0]);
  receives.recv_any(buffers[1], got[1]);
  test::throws([&] { receives.send(five); }, ur::errc::invalid_argument, "a batch of their own");
  ur::verbs::batch sends;
  sends.write(five, window.remote(), ur::verbs::immediate{3});
  const bool atomics = ends.near_device.info().atomics;
  if (atomics) {
    sends.fetch_add(window.remote(), 1, old[0]);
    sends.compare_swap(window.remote(), 6, 9, old[1]);
  }
  sends.send(five);
  co_await ur::when_all(ends.far.post(receives), ends.near.post(sends));
  CHECK((got[0].immediate == 3U && got[0].size == 0 && buffers[0][0] == 0));
  CHECK((got[1].size == 1 && buffers[1][0] == 5));
  CHECK(there[0] == (atomics ? 9 : 5));
  if (atomics) CHECK(old == std::array<std::uint64_t, 2>{5, 6});
}

DEVICES_TEST("a batch fails when any request does, though that one is not signalled") {
  raw_ends ends(ctx, cables);
  co_await ends.connect();
  ur::region<int> there = ctx.allocate<int>(1000);
  const auto window = ends.far_device.expose(there, ur::access::write);
  const auto read_only = ends.far_device.expose(there, ur::access::read);
  const std::vector<int> data(there.size(), 1);
  ur::verbs::batch work;
  work.write(data, window.remote());
  work.write(data, window.remote().slice(0, 1));
  co_await test::fails(ends.near.post(work), ur::errc::out_of_range,
                       "request 1 of the batch: write");
  co_await ends.exchange(1);
  CHECK(there[0] == 0);

  work.clear();
  for (int i = 0; i < 5; ++i) work.write(data, (i == 2 ? read_only : window).remote());
  const ur::errc code =
      ends.near_device.info().usb4 ? ur::errc::device_error : ur::errc::access_denied;
  co_await test::fails(ends.near.post(work), code, "request 2 of the batch: write");
  cables.expect_refused_access();
  co_await test::fails(ends.near.send(data), code);
  work.clear();
}

// Not on the model, which allocates for every request.
GUEST_TEST("after warm-up, refilling and posting a batch allocates nothing") {
  raw_ends ends(ctx, cables);
  co_await ends.connect();
  ur::region<std::uint64_t> there = ctx.allocate<std::uint64_t>(1000);
  const auto window = ends.far_device.expose(there, ur::access::read_write);
  std::vector<std::uint64_t> here(1000);
  const std::array halves{std::span(here).first(500), std::span(here).last(500)};
  ur::verbs::batch work;
  std::ptrdiff_t warm = 0;
  for (int round = 0; round < 10; ++round) {
    if (round == 2) warm = test::total_allocations();
    work.clear();
    for (int i = 0; i < 4; ++i) work.write(halves, window.remote());
    co_await ends.near.post(work);
    co_await ends.near.fetch_add(window.remote().slice(0, 1), 1);
    co_await ends.near.read(halves, window.remote());
  }
  CHECK(test::total_allocations() == warm);
  CHECK(halves[0][0] == 10);
}

MODEL_TEST("a batch costs one call, and on a card one completion") {
  for (const model::family kind : std::array{model::family::roce, model::family::usb4}) {
    fabric.add_cable({.kind = kind});
    if (kind == model::family::usb4) fabric.reorder_completions(0.3, test::seed());
    raw_ends ends(ctx, fabric);
    co_await ends.connect();
    ur::region<int> memory = ctx.allocate<int>(2000);
    const auto window = ends.far_device.expose(memory, ur::access::write);
    ur::verbs::batch work;
    for (int i = 0; i < 128; ++i)
      work.write(memory.slice(0, 1000), window.remote().slice(1000, 1000));
    const model::call_counts before = fabric.calls(0);
    for (int round = 0; round < 3; ++round) co_await ends.near.post(work);
    CHECK(fabric.calls(0).post_send - before.post_send == 3);
    CHECK(fabric.calls(0).completions - before.completions ==
          (kind == model::family::roce ? 3 : 384));
  }
}

MODEL_TEST("a batch of receives takes the slots that are free, though it needs more") {
  fabric.add_cable({});
  raw_ends ends(ctx, fabric, {.receive_depth = 4});
  co_await ends.connect();
  std::array<std::array<int, 1>, 5> buffers{};
  std::array<ur::verbs::completion, 5> got{};
  std::array<ur::verbs::batch, 2> receives;
  for (std::size_t i = 0; i < buffers.size(); ++i) receives.at(i / 3).recv_any(buffers[i], got[i]);
  const std::uint64_t before = fabric.calls(1).post_recv;
  const auto send_all = [&]() -> ur::task<> {
    co_await ctx.sleep(1ms);
    CHECK(fabric.calls(1).post_recv - before == 2);
    for (std::array<int, 1> value{1}; value[0] <= 5; ++value[0]) co_await ends.near.send(value);
  };
  co_await ur::when_all(ends.far.post(receives[0]), ends.far.post(receives[1]), send_all());
  CHECK((buffers[3][0] == 4 && buffers[4][0] == 5));
}

MODEL_TEST("once a batch is stopped or refused half way, the device no longer has its buffers") {
  for (const model::family kind : std::array{model::family::roce, model::family::usb4}) {
    const int cable = fabric.add_cable({.kind = kind});
    ur::region<int> there = ctx.allocate<int>(1);
    there[0] = 7;
    ur::region<int> here = ctx.allocate<int>(20);
    raw_ends ends(ctx, fabric, {.send_depth = 8, .timeout = 60s});
    co_await ends.connect();
    const auto window = ends.far_device.expose(there, ur::access::read_write);
    ur::verbs::batch work;
    for (std::size_t i = 0; i < here.size(); ++i) work.read(here.slice(i, 1), window.remote());
    const auto change = [&]() -> ur::task<> {
      test::throws([&] { work.clear(); }, ur::errc::invalid_argument, "until its post has ended");
      co_return;
    };
    fabric.hold(cable);
    co_await test::fails(ur::with_timeout(ur::when_all(ends.near.post(work), change()), 5ms),
                         ur::errc::timed_out);
    fabric.plug(cable);
    CHECK(std::ranges::count(here, 0) == 20);
    CHECK(fabric.live().queue_pairs == 1);
    work.clear();
  }

  fabric.add_cable({.kind = model::family::roce, .offers = model::features::no_read});
  raw_ends ends(ctx, fabric);
  co_await ends.connect();
  ur::region<int> memory = ctx.allocate<int>(1000);
  const auto window = ends.far_device.expose(memory, ur::access::read_write);
  ur::verbs::batch work;
  work.write(memory, window.remote());
  work.read(memory, window.remote());
  co_await test::fails(ends.near.post(work), ur::errc::not_supported,
                       "request 1 of the batch: read");
  CHECK(fabric.live().queue_pairs == 1);
}

MODEL_TEST("a batch that cannot be staged posts nothing, and leaves its queue pair usable") {
  fabric.limit_memlock(64 << 10);
  fabric.add_cable({});
  raw_ends ends(ctx, fabric, {.send_depth = 3});
  co_await ends.connect();
  const std::vector<std::byte> data(32 << 10);
  ur::verbs::batch work;
  for (int i = 0; i < 3; ++i) work.send(data);
  for (int i = 0; i < 2; ++i) {
    co_await test::fails(ends.near.post(work), ur::errc::limit_exceeded, "memlock");
  }
  CHECK(fabric.calls(0).post_send == 0);
  co_await ends.exchange(20'000);
}
