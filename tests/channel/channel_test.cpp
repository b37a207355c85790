#include <sys/mman.h>

#include "channel/allocations.hpp"
#include "support/channels.hpp"

namespace {

template <class Buffer>
concept can_send =
    requires(ur::channel peer, Buffer&& buffer) { peer.send(std::forward<Buffer>(buffer)); };

template <class T>
concept can_send_value = requires(ur::channel peer, const T& value) { peer.send_value(value); };

template <class Buffer>
concept can_recv = requires(ur::channel peer, Buffer& buffer) { peer.recv(buffer); };

template <class Local, class Far>
concept can_write = requires(ur::channel peer, std::span<Local> local, ur::remote<Far> far) {
  peer.write(local, far);
};

static_assert(can_send<const std::vector<float>&> && can_send<std::span<float>>);
static_assert(!can_send<std::vector<float>> && !can_send<std::vector<std::string>&>);
static_assert(can_send_value<std::array<int, 2>> && can_send_value<ur::remote<float>>);
static_assert(!can_send_value<const char*> && !can_send_value<std::string_view> &&
              !can_send_value<std::span<float>> && !can_send_value<std::string>);
static_assert(can_recv<std::array<int, 2>> && !can_recv<const std::vector<float>>);
static_assert(can_write<const float, float> && !can_write<int, float> &&
              !can_write<float, const float>);

/// A huge range that takes little memory: all but its two ends is the same few pages again and
/// again.
ur::detail::mapping hollow_memory(std::size_t size, std::size_t real_end) {
  const auto map = [](void* at, std::size_t length, int flags, int file) {
    void* result = ::mmap(at, length, PROT_READ | PROT_WRITE, flags, file, 0);
    REQUIRE(result != MAP_FAILED);
    return static_cast<std::byte*>(result);
  };
  std::byte* whole = map(nullptr, size, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1);
  const ur::detail::descriptor filler(::memfd_create("filler", MFD_CLOEXEC));
  REQUIRE(::ftruncate(filler.get(), static_cast<off_t>(real_end)) == 0);
  for (std::size_t at = real_end; at + real_end < size; at += real_end) {
    map(whole + at, real_end, MAP_SHARED | MAP_FIXED | MAP_POPULATE, filler.get());
  }
  return ur::detail::mapping({whole, size});
}

}  // namespace

ASYNC_TEST("a message can be larger than 4 GiB") {
  constexpr std::size_t end = std::size_t{8} << 20;
  constexpr std::size_t size = (std::size_t{4} << 30) + end;
  const ur::detail::mapping from = hollow_memory(size, end);
  const ur::detail::mapping to = hollow_memory(size, end);
  const auto words = [](const ur::detail::mapping& memory) {
    return std::span(reinterpret_cast<std::uint32_t*>(memory.pages().data()), size / 4);
  };
  test::fill(words(from).first(end / 4), 1);
  test::fill(words(from).last(end / 4), 2);
  test::channel_pair ends = co_await test::connect_pair(ctx, test::three_tcp_lanes());
  const auto both =
      co_await ur::when_all(ends.client.send(from.pages()), ends.server.recv(to.pages()));
  CHECK(std::get<1>(both) == size);
  CHECK((test::holds(words(to).first(end / 4), 1) && test::holds(words(to).last(end / 4), 2)));
}

ASYNC_TEST("after warm-up, no operation allocates") {
  test::channel_pair ends = co_await test::connect_pair(ctx, test::three_tcp_lanes());
  auto out = ctx.allocate<float>(300'000);
  auto in = ctx.allocate<float>(300'000);
  const auto grant = ends.server.expose(in, ur::access::read_write);
  const auto rounds = [&](int count) -> ur::task<> {
    for (int round = 0; round < count; ++round) {
      co_await ends.client.send(out.slice(0, 1000), ur::tag{round});
      co_await ends.client.flush();
      co_await ur::with_timeout(ends.server.recv(in, ur::tag{round}), 1h);
      co_await ur::when_all(ends.server.recv_value<int>(), ends.client.send_value(round));
      co_await ur::when_all(ends.client.send(out), ends.server.recv(in));
      co_await ends.client.write(out, grant.remote());
      co_await ends.client.read(out, grant.remote());
    }
  };
  co_await rounds(20);
  co_await ctx.sleep(700ms);  // The first look for new lanes finishes the set-up.
  // A pause of the machine starts liveness queries, which allocate. The tries are so few that a
  // vector that grows with each round would double in all of them.
  std::ptrdiff_t made = -1;
  for (int tries = 0; tries < 3 && made != 0; ++tries) {
    const std::ptrdiff_t before = test::total_allocations();
    co_await rounds(200);
    co_await ctx.sleep(700ms);  // Long enough for heartbeats and another look for new lanes.
    made = test::total_allocations() - before;
  }
  CHECK(made == 0);
}

ASYNC_TEST("an unread tag blocks no other, even beyond all credit") {
  test::channel_pair ends = co_await test::connect_pair(ctx, test::three_tcp_lanes());
  constexpr int flood = ur::detail::limits::eager_blocks + ur::detail::limits::offers + 500;
  const std::vector<int> large(50'000, 3);
  std::vector<int> buffer(large.size());
  int in_order = 0;
  const auto body = [&](ur::scope& senders) -> ur::task<> {
    for (int i = 0; i < flood; ++i) senders.spawn(ends.client.send_value(i, ur::tag{1}));
    co_await ur::when_all(ends.client.send(large, ur::tag{2}),
                          ends.server.recv(buffer, ur::tag{2}));
    co_await ur::when_all(ends.server.recv_value<int>(ur::tag{3}),
                          ends.client.send_value(1, ur::tag{3}));
    for (int i = 0; i < flood; ++i) {
      const int value = co_await ends.server.recv_value<int>(ur::tag{1});
      in_order += value == i ? 1 : 0;
    }
  };
  co_await ur::with_scope(body);
  CHECK((buffer == large));
  CHECK(in_order == flood);
}

ASYNC_TEST("urgent and small messages overtake a large one") {
  test::channel_pair ends = co_await test::connect_pair(ctx, test::one_tcp_lane());
  const auto out = ctx.allocate<std::byte>(std::size_t{64} << 20);
  auto in = ctx.allocate<std::byte>(out.size());
  std::vector<std::byte> other(1 << 20);
  std::string order;
  const auto transfer = [&](char name, std::span<std::byte> buffer,
                            ur::priority urgency) -> ur::task<> {
    co_await ur::when_all(ends.client.send(out.slice(0, buffer.size()), ur::tag{name}, urgency),
                          ends.server.recv(buffer, ur::tag{name}));
    order += name;
  };
  const std::span<std::byte> spare = other;
  co_await ur::when_all(transfer('L', in, ur::priority::normal),
                        transfer('n', spare.first(400'000), ur::priority::normal),
                        transfer('u', spare.last(400'000), ur::priority::urgent),
                        transfer('s', spare.subspan(500'000, 64), ur::priority::normal));
  CHECK(order == "sunL");
  CHECK(ends.client.lanes().front().recoveries == 0);
}

ASYNC_TEST("spaces keep equal tags apart, and share the channel's life") {
  test::channel_pair ends = co_await test::connect_pair(ctx, test::one_tcp_lane());
  ur::channel near = ur::detail::in_space(ends.client, 5);
  ur::channel far = ur::detail::in_space(ends.server, 5);
  co_await ends.client.send_value(1);
  {
    const ur::channel dropped = std::move(ends.client);
  }
  co_await near.send_value(2);
  const auto values = co_await ur::when_all(far.recv_value<int>(), ends.server.recv_value<int>());
  CHECK((values == std::tuple(2, 1)));
}

ASYNC_TEST("only a region can be exposed, and a remote from another channel names nothing") {
  test::channel_pair first = co_await test::connect_pair(ctx, test::one_tcp_lane());
  test::channel_pair second = co_await test::connect_pair(ctx, test::one_tcp_lane());
  std::vector<int> plain(10);
  auto memory = ctx.allocate<int>(10);
  test::throws([&] { return first.server.expose(plain, ur::access::read); },
               ur::errc::invalid_argument, "adopt");
  test::throws([&] { return first.server.expose(std::as_const(memory), ur::access::write); },
               ur::errc::invalid_argument, "const");
  const auto grant = first.server.expose(memory, ur::access::read);
  const auto decoy = second.server.expose(memory, ur::access::read);
  co_await test::fails(second.client.read(plain, grant.remote()), ur::errc::access_denied);
}

ASYNC_TEST("a grant goes with its own region, where adopted regions overlap") {
  test::channel_pair ends = co_await test::connect_pair(ctx, test::one_tcp_lane());
  std::array<int, 4> memory{};
  const std::array data{1, 2, 3, 4};
  ur::region<int> first = ctx.adopt(memory);
  ur::region<int> second = ctx.adopt(memory);
  const ur::grant<int> grant = ends.server.expose(first, ur::access::write);
  second = {};
  co_await ends.client.write(data, grant.remote());
  CHECK(memory == data);
  first = {};
  co_await test::fails(ends.client.write(data, grant.remote()), ur::errc::access_denied);
}

ASYNC_TEST("an exception may unwind through channels, grants and listeners with work in flight") {
  const auto doomed = [&]() -> ur::task<> {
    const ur::listener listening = ur::listen(ctx, "127.0.0.1:0");
    test::channel_pair ends = co_await test::connect_pair(ctx, test::three_tcp_lanes());
    auto memory = ctx.allocate<int>(4'000'000);
    const auto grant = ends.server.expose(memory, ur::access::read_write);
    std::vector<int> local(memory.size());
    const auto body = [&](ur::scope& work) -> ur::task<> {
      work.spawn(ends.client.write(local, grant.remote()));
      work.spawn(ends.client.recv_value<int>());
      co_await ctx.sleep(0ms);
      throw ur::error(ur::errc::not_supported, "the application's own");
    };
    co_await ur::with_scope(body);
  };
  co_await test::fails(doomed(), ur::errc::not_supported, "own");
}

ASYNC_TEST("destroying a channel cancels what waits on it") {
  std::optional<test::channel_pair> ends = co_await test::connect_pair(ctx, test::one_tcp_lane());
  const auto destroy = [&]() -> ur::task<> {
    co_await ctx.sleep(1ms);
    ends.reset();
  };
  co_await ur::when_all(test::fails(ends->client.recv_value<int>(), ur::errc::cancelled, "server"),
                        destroy());
}
