// What holds for lists on any lane. The conformance suite moves them over each kind.
#include <usbrdma/channel/detail/overlap.hpp>

#include "channel/allocations.hpp"
#include "support/conformance_of_lists.hpp"

namespace {

template <class Buffers>
concept can_receive_into = requires(ur::channel& peer, Buffers& buffers) { peer.recv(buffers); };

static_assert(can_receive_into<std::vector<std::span<int>>>);
static_assert(can_receive_into<const std::array<std::span<int>, 2>>);
static_assert(!can_receive_into<std::vector<std::span<const int>>>);
static_assert(!can_receive_into<std::vector<std::vector<int>>>);
static_assert(!ur::detail::buffer_list<std::vector<std::array<int, 4>>&>);
static_assert(!ur::detail::extent_list<std::vector<ur::extent>>);

// An empty pair of braces still means the default tag or priority.
static_assert(requires(ur::channel& peer, std::span<int> data, ur::remote<int> far) {
  peer.recv(data, {});
  peer.probe({});
  peer.write(data, far, {});
  peer.read(data, far, {});
});

}  // namespace

TEST_CASE("the overlap finder agrees with a comparison of all pairs") {
  std::mt19937_64 random(test::seed());
  ur::detail::overlap_finder finder;
  for (int round = 0; round < 2000; ++round) {
    const std::uint64_t base = random() >> 2;
    const std::uint64_t shift = random() % 50;
    const std::uint64_t longest = round % 2 == 0 ? 8 : 150;
    std::vector<std::array<std::uint64_t, 2>> all(random() % 20);
    finder.clear();
    for (std::size_t i = 0; i < all.size(); ++i) {
      all[i] = {base + ((random() % (round % 3 == 0 ? 5000 : 600)) << shift),
                (1 + (random() % longest)) << shift};
      finder.add(all[i][0], all[i][1], i);
    }
    const auto overlap = [&](std::size_t i, std::size_t j) {
      return i < j && all[i][0] < all[j][0] + all[j][1] && all[j][0] < all[i][0] + all[i][1];
    };
    bool any = false;
    for (std::size_t i = 0; i < all.size() * all.size(); ++i)
      any |= overlap(i / all.size(), i % all.size());
    const auto found = finder.find();
    REQUIRE((found ? overlap(found->first, found->second) : !any));
  }
}

ASYNC_TEST("a bad list is refused before anything moves") {
  test::channel_pair ends = co_await test::connect_pair(ctx, test::one_tcp_lane());
  ur::region<std::uint32_t> far = ctx.allocate<std::uint32_t>(100);
  std::vector<std::uint32_t> near(50);
  test::fill(far, 1);
  test::fill(near, 2);
  const ur::grant<std::uint32_t> grant = ends.server.expose(far, ur::access::read_write);
  const ur::notice done{ur::tag{1}, 0};
  std::vector<ur::extent> list{{0, 90, 10}, {41, 0, 10}};
  const auto write = [&] { return ends.client.write(near, grant.remote(), list, done); };
  const auto read = [&] { return ends.client.read(near, grant.remote(), list, done); };
  co_await test::fails(write(), ur::errc::out_of_range,
                       "extent 1 has 10 elements at offset 41, and the local memory has only 50");
  list[1] = {10, SIZE_MAX, 2};
  co_await test::fails(read(), ur::errc::out_of_range, "the remote memory has only 100");
  list = {{0, 90, 10}, {0, 95, 0}, {10, 0, 10}, {20, 81, 10}};
  co_await test::fails(write(), ur::errc::invalid_argument,
                       "extents 0 and 3 overlap in the remote");
  list[3] = {9, 20, 1};
  co_await test::fails(read(), ur::errc::invalid_argument, "extents 0 and 3 overlap in the local");
  list.assign((1 << 20) + 1, {});
  co_await test::fails(write(), ur::errc::limit_exceeded, "1048577 extents");

  co_await ends.server.send_value(std::uint32_t{7});
  const std::array buffers{std::span(near).subspan(5, 5), std::span(near).first(6)};
  co_await test::fails(ends.client.recv(buffers), ur::errc::invalid_argument, "buffers 0 and 1");
  const auto kept = co_await ends.client.recv_value<std::uint32_t>();
  CHECK(kept == 7);

  // Only the target knows that this claims more than was granted.
  const ur::remote<std::uint32_t> forged(grant.remote().address(), grant.remote().key(), 200);
  list = {{0, 99, 2}};
  co_await test::fails(ends.client.write(near, forged, list, done), ur::errc::access_denied);
  CHECK(test::holds(far, 1));
  CHECK(test::holds(near, 2));

  // The longest list is allowed, sources may overlap, and no earlier notice has come.
  list.assign(1 << 20, {});
  list.front() = {0, 10, 5};
  list.back() = {1, 0, 5};
  const ur::notice last{ur::tag{2}, 0};
  co_await ends.client.write(near, grant.remote(), list, last);
  const ur::message_info first = co_await ends.server.probe(ur::any_tag);
  CHECK(first.label.value == 2);
  CHECK((far[11] == near[1] && far[0] == near[1]));
}

ASYNC_TEST("a notice follows a plain write or read, and an empty list") {
  test::channel_pair ends = co_await test::connect_pair(ctx, test::three_tcp_lanes());
  ur::region<std::uint32_t> far = ctx.allocate<std::uint32_t>(500'000);
  std::vector<std::uint32_t> near(far.size());
  test::fill(near, 1);
  const ur::grant<std::uint32_t> grant = ends.server.expose(far, ur::access::read_write);
  const auto take_notice = [&](std::uint32_t seed) -> ur::task<> {
    const double value = co_await ends.server.recv_value<double>();
    CHECK((value == 1.5 && test::holds(far, seed) && test::holds(near, seed)));
  };
  const ur::notice done{ur::tag{}, 1.5};
  co_await ur::when_all(ends.client.write(near, grant.remote(), done), take_notice(1));
  test::fill(far, 2);
  co_await ur::when_all(ends.client.read(near, grant.remote(), done), take_notice(2));
  const std::vector<ur::extent> none;
  co_await ur::when_all(ends.client.write(near, grant.remote(), none, done), take_notice(2));
}

ASYNC_TEST("a list costs no allocation for each extent, and holds up no later write") {
  test::channel_pair ends = co_await test::connect_pair(ctx, test::one_tcp_lane());
  std::mt19937_64 random(test::seed());
  const auto list = test::conformance::shuffled_blocks(16'384, 1024, random);
  ur::region<std::uint32_t> near = ctx.allocate<std::uint32_t>(list.size() * 1024);
  ur::region<std::uint32_t> far = ctx.allocate<std::uint32_t>(near.size() + 1);
  const ur::grant<std::uint32_t> grant = ends.server.expose(far, ur::access::write);
  const auto overtake = [&] {
    return ur::when_any(ends.client.write(near, grant.remote(), list),
                        ends.client.write(near.slice(0, 1), grant.remote().slice(near.size(), 1)));
  };
  co_await ctx.sleep(700ms);  // The first look for new lanes finishes the set-up.
  co_await overtake();
  const std::ptrdiff_t before = test::total_allocations();
  const auto finished = co_await overtake();
  const std::ptrdiff_t after = test::total_allocations();
  CHECK_FALSE(std::get<0>(finished));
  CHECK(after - before < 1000);  // The error's text, and perhaps a lane that has to rejoin.
}
