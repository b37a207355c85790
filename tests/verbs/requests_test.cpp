// Immediate data, lists of buffers, atomics, inline data and UC on a raw queue pair.

#include "verbs/raw_ends.hpp"

namespace {

using test::raw_ends;
using ur::verbs::completion;
using ur::verbs::immediate;

}  // namespace

DEVICES_TEST("a WRITE with immediate data is never taken for a message") {
  raw_ends ends(ctx, cables);
  co_await ends.connect();
  ur::region<int> there = ctx.allocate<int>(2);
  const auto window = ends.far_device.expose(there, ur::access::write);
  const std::array message{1, 2};
  const std::array written{3, 4};
  std::array<int, 2> buffer{};
  co_await ur::when_all(ends.far.recv(buffer), ends.near.send(message));

  // The receive gets the staging buffer that still holds the message.
  buffer = {};
  co_await ur::when_all(test::fails(ends.far.recv(buffer), ur::errc::type_mismatch, "recv_any"),
                        ends.near.write(written, window.remote(), immediate{9}));
  CHECK(buffer == std::array{0, 0});
  CHECK(std::ranges::equal(there, written));

  const auto done = co_await ur::when_all(
      ends.far.recv_any(buffer), ends.near.write(message, window.remote(), immediate{0x01020304}));
  const completion& got = std::get<0>(done);
  CHECK(got.what == completion::kind::write);
  CHECK(got.size == 0);
  CHECK(got.immediate == 0x01020304U);
  CHECK(got.bytes_written.value_or(0) == (ends.far_device.info().usb4 ? 0 : 8));
  CHECK(buffer == std::array{0, 0});
  CHECK(std::ranges::equal(there, message));
}

DEVICES_TEST("a receive says what arrived, on RC and on UC, and may be posted before connect") {
  for (const auto type :
       std::array{ur::verbs::queue_pair_type::rc, ur::verbs::queue_pair_type::uc}) {
    raw_ends ends(ctx, cables, {.type = type});
    CHECK(ends.near.native_handle()->qp_type ==
          (type == ur::verbs::queue_pair_type::rc ? IBV_QPT_RC : IBV_QPT_UC));
    ur::region<int> there = ctx.allocate<int>(1);
    const auto window = ends.far_device.expose(there, ur::access::write);
    const std::vector<int> message(3000, 5);
    // It is too large to be registered at once.
    ur::region<int> first = ctx.allocate<int>(1 << 19);
    std::vector<int> second(3000);
    const auto talk = [&]() -> ur::task<> {
      co_await ends.connect();
      co_await ends.near.send(message, immediate{0});
      co_await ends.near.send(message);
      co_await ends.near.write(there.slice(0, 0), window.remote().slice(0, 0), immediate{7});
    };
    const auto done = co_await ur::when_all(ends.far.recv_any(first), ends.far.recv_any(second),
                                            ends.far.recv_any(), talk());
    CHECK(std::get<0>(done).what == completion::kind::send);
    CHECK(std::get<0>(done).size == 3000);
    CHECK(std::get<0>(done).immediate == 0U);
    CHECK(std::ranges::equal(first.slice(0, 3000), message));
    CHECK_FALSE(std::get<1>(done).immediate.has_value());
    CHECK(second == message);
    CHECK(std::get<2>(done).what == completion::kind::write);
    CHECK(std::get<2>(done).immediate == 7U);
  }
}

DEVICES_TEST("a receive that is stopped before its queue pair connects fails it") {
  raw_ends ends(ctx, cables);
  co_await test::fails(ur::with_timeout(ends.far.recv_any(), 1ms), ur::errc::timed_out, "recv_any");
  co_await test::fails(ends.far.connect(ends.near.local()), ur::errc::device_error, "was stopped");
  CHECK(ends.far.native_handle() == nullptr);
}

DEVICES_TEST("lists of buffers are gathered and scattered, whatever memory each is in") {
  std::mt19937_64 random(test::seed());
  raw_ends ends(ctx, cables);
  co_await ends.connect();
  constexpr std::size_t stride = 6000;
  ur::region<std::byte> registered = ctx.allocate<std::byte>(7 * stride);
  std::vector<std::byte> plain(registered.size());
  ur::region<std::byte> there = ctx.allocate<std::byte>(3 * stride);
  const auto window = ends.far_device.expose(there, ur::access::read_write);
  const auto piece = [&](std::size_t place, std::size_t size) {
    const auto memory = random() % 2 == 0 ? std::span(plain) : std::span<std::byte>(registered);
    return memory.subspan(place * stride, size);
  };
  const auto joined = [](const auto& list) {
    std::vector<std::byte> all;
    for (const auto& each : list) all.insert(all.end(), each.begin(), each.end());
    return all;
  };
  for (int round = 0; round < 30; ++round) {
    const std::size_t most = round % 2 == 0 ? 3 : stride / 2;
    const std::array sizes{random() % most, random() % most, random() % most};
    const std::size_t total = sizes[0] + sizes[1] + sizes[2];
    const std::array<std::span<const std::byte>, 3> from{piece(2, sizes[0]), piece(0, sizes[1]),
                                                         piece(1, sizes[2])};
    std::vector to{piece(5, sizes[2]), piece(3, sizes[0]), piece(4, sizes[1] + 9), piece(6, 9)};
    test::fill_noise(registered, random());
    test::fill_noise(plain, random());
    std::vector<std::byte> expected = joined(to);
    std::ranges::copy(joined(from), expected.begin());
    const auto done = co_await ur::when_all(ends.far.recv(to), ends.near.send(from));
    CHECK(std::get<0>(done) == total);
    CHECK(test::same_bytes(joined(to), expected));

    test::fill_noise(registered, random());
    test::fill_noise(plain, random());
    to = {to[0], to[1], to[2].first(sizes[1])};
    co_await ends.near.write(from, window.remote().slice(0, total));
    co_await ends.near.read(to, window.remote().slice(0, total));
    CHECK(test::same_bytes(there.slice(0, total), joined(from)));
    CHECK(test::same_bytes(joined(to), joined(from)));
  }
}

DEVICES_TEST("atomics return the old value, or are refused by a device without them") {
  raw_ends ends(ctx, cables);
  co_await ends.connect();
  ur::region<std::uint64_t> there = ctx.allocate<std::uint64_t>(2);
  const auto window = ends.far_device.expose(there, ur::access::read_write);
  const ur::remote<std::uint64_t> counter = window.remote().slice(1, 1);
  const ur::verbs::device_info info = ends.near_device.info();
  REQUIRE(info.atomics == !info.usb4);
  if (!info.atomics) {
    co_await test::fails(ends.near.fetch_add(counter, 1), ur::errc::not_supported, "no atomics");
    co_await ends.exchange(10);
    co_return;
  }
  const ur::remote<std::uint64_t> odd(counter.address() - 4, counter.key(), 1);
  co_await test::fails(ends.near.fetch_add(odd, 1), ur::errc::invalid_argument, "aligned");
  co_await test::fails(ends.near.compare_swap(window.remote(), 0, 1), ur::errc::out_of_range);

  constexpr std::uint64_t large = 0x0102'0304'0506'0708;
  const auto old = co_await ur::when_all(
      ends.near.fetch_add(counter, large), ends.near.compare_swap(counter, 1, 2),
      ends.near.compare_swap(counter, large, 40), ends.near.fetch_add(counter, 2));
  CHECK(old == std::tuple<std::uint64_t, std::uint64_t, std::uint64_t, std::uint64_t>(0, large,
                                                                                      large, 40));
  CHECK(there[0] == 0);
  CHECK(there[1] == 42);

  const auto write_only = ends.far_device.expose(there.slice(0, 1), ur::access::write);
  co_await test::fails(ends.near.fetch_add(write_only.remote(), 1), ur::errc::access_denied);
  cables.expect_refused_access();
  CHECK(there[0] == 0);
}

MODEL_TEST("a request that the queue pair cannot take is refused before it is posted") {
  fabric.add_cable({.kind = model::family::roce});
  raw_ends ends(ctx, fabric, {.receive_sges = 2});
  raw_ends unreliable(ctx, fabric, {.type = ur::verbs::queue_pair_type::uc});
  raw_ends no_reads(ctx, fabric, {.max_reads = 0});
  co_await ur::when_all(ends.connect(), unreliable.connect(), no_reads.connect());
  std::array<std::uint64_t, 5> values{};
  std::vector<std::span<std::uint64_t>> list;
  for (std::uint64_t& each : values) list.emplace_back(&each, 1);
  const ur::remote<std::uint64_t> far(4096, 1, 1);
  constexpr ur::errc invalid = ur::errc::invalid_argument;

  co_await test::fails(ends.near.send(list), invalid,
                       "5 buffers, but the queue pair's send_sges is 4");
  co_await test::fails(ends.near.recv(std::span(list).first(3)), invalid, "receive_sges is 2");
  co_await test::fails(ends.near.read(std::span(list).first(4), far), invalid, "a READ is 3");
  co_await test::fails(ends.near.write(std::span(list).first(2), far), ur::errc::out_of_range);
  list[1] = values;
  co_await test::fails(ends.near.recv(std::span(list).first(2)), invalid, "0 and 1 overlap");
  co_await test::fails(unreliable.near.read(list[0], far), ur::errc::not_supported, "UC");
  co_await test::fails(unreliable.near.fetch_add(far, 1), ur::errc::not_supported, "UC");
  co_await test::fails(no_reads.near.read(list[0], far), ur::errc::not_supported, "max_reads");
  CHECK(fabric.calls(0).post_send + fabric.calls(0).post_recv == 0);
  co_await ur::when_all(ends.exchange(10), unreliable.exchange(10));
}

MODEL_TEST("a small send goes inline, and registers nothing") {
  fabric.add_cable({.kind = model::family::roce});
  raw_ends ends(ctx, fabric, {.max_inline = 100});
  co_await ends.connect();
  co_await ends.exchange(100);
  CHECK(fabric.calls(0).inline_sends == 1);
  CHECK(fabric.calls(0).registrations == 0);
  co_await ends.exchange(101);
  CHECK(fabric.calls(0).inline_sends == 1);
}

MODEL_TEST("a UC receive does not wait for its region to be registered") {
  fabric.add_cable({.kind = model::family::roce});
  raw_ends ends(ctx, fabric, {.type = ur::verbs::queue_pair_type::uc});
  co_await ends.connect();
  const std::array message{7};
  co_await ends.near.send(message);  // It finds no receive, and is dropped.
  ur::region<int> large = ctx.allocate<int>(1 << 19);
  co_await ur::with_timeout(ur::when_all(ends.far.recv(large), ends.near.send(message)), 10s);
  CHECK(large[0] == 7);
}

MODEL_TEST("a completion that is not the request's own fails the queue pair") {
  fabric.add_cable({.kind = model::family::roce});
  ur::region<int> there = ctx.allocate<int>(1);
  std::array<int, 1> buffer{};
  for (const bool foreign : std::array{false, true}) {
    raw_ends ends(ctx, fabric);
    co_await ends.connect();
    const auto window = ends.far_device.expose(there, ur::access::read);
    if (foreign) {
      ibv_send_wr request{};
      request.opcode = IBV_WR_SEND;
      request.send_flags = IBV_SEND_SIGNALED;
      ibv_send_wr* refused = nullptr;
      const auto post = [&]() -> ur::task<> {
        CHECK(ibv_post_send(ends.near.native_handle(), &request, &refused) == 0);
        co_return;
      };
      co_await ur::when_all(ends.far.recv_any(), post());
    } else {
      fabric.misreport_completion(1);
    }
    const auto outcome = co_await ur::attempt(
        ur::when_all(ends.near.read(buffer, window.remote()), ends.near.recv_any()));
    REQUIRE(outcome.code() == ur::errc::device_error);
    const std::string_view what = outcome.error().what();
    CHECK(what.find(foreign ? "did not post" : "read: a completion has opcode") != what.npos);
  }
}
