// On USB4 each post, poll and arm is a system call. These count them at each end, empty polls
// aside.

#include "verbs/channels.hpp"

namespace {

/// Runs `round` many times, and checks each end's calls for every one of the `units` in a round.
template <class Round>
ur::task<> check_calls(model::fabric& fabric, const char* what, double units, double most,
                       Round& round) {
  constexpr int rounds = 50;
  co_await round();
  const std::array before{fabric.calls(0).data_path(), fabric.calls(1).data_path()};
  for (int i = 0; i < rounds; ++i) co_await round();
  for (int host = 0; host < 2; ++host) {
    const auto calls = static_cast<double>(fabric.calls(host).data_path() - before.at(host));
    std::printf("%s, %s: %.2f verbs calls\n", what, host == 0 ? "initiator" : "target",
                calls / rounds / units);
    CHECK(calls / rounds / units <= most);
  }
}

}  // namespace

MODEL_TEST("small messages keep to their budget of verbs calls") {
  fabric.add_cable({});
  const test::meeting where = test::meeting_on(fabric);
  test::channel_ends ends = co_await test::channel_ends::open(ctx, where, 1);
  const std::array<std::byte, 64> message{};
  std::array<std::byte, 64> buffer{};
  const auto one_way = [&]() -> ur::task<> {
    co_await ur::when_all(ends.far.recv(buffer), ends.near.send(message));
  };
  const auto ping_pong = [&]() -> ur::task<> {
    co_await one_way();
    co_await ur::when_all(ends.near.recv(buffer), ends.far.send(message));
  };
  const auto burst = [&]() -> ur::task<> {
    std::vector<ur::task<>> all;
    all.reserve(64);
    for (int i = 0; i < 64; ++i) all.push_back(one_way());
    co_await ur::when_all(std::move(all));
  };
  co_await check_calls(fabric, "a 64 B message, one at a time", 1, 3, one_way);
  co_await check_calls(fabric, "a 64 B message in a ping-pong", 2, 3, ping_pong);
  co_await check_calls(fabric, "a 64 B message in a burst of 64", 64, 0.99, burst);
}

MODEL_TEST("bulk data keeps to its budget of verbs calls") {
  fabric.add_cable({});
  const test::meeting where = test::meeting_on(fabric);
  test::channel_ends ends = co_await test::channel_ends::open(ctx, where, 1);
  ur::region<std::byte> here = ctx.allocate<std::byte>(4 << 20);
  ur::region<std::byte> there = ctx.allocate<std::byte>(here.size());
  const std::vector<std::byte> plain(here.size());
  const ur::grant<std::byte> grant = ends.far.expose(there, ur::access::read_write);
  const auto send = [&]() -> ur::task<> {
    co_await ur::when_all(ends.far.recv(there), ends.near.send(here));
  };
  const auto send_plain = [&]() -> ur::task<> {
    co_await ur::when_all(ends.far.recv(there), ends.near.send(plain));
  };
  const auto write = [&]() -> ur::task<> { co_await ends.near.write(here, grant.remote()); };
  const auto read = [&]() -> ur::task<> { co_await ends.near.read(here, grant.remote()); };
  co_await check_calls(fabric, "a MiB sent from a region", 4, 16, send);
  co_await check_calls(fabric, "a MiB sent from plain memory", 4, 16, send_plain);
  co_await check_calls(fabric, "a MiB written", 4, 16, write);
  co_await check_calls(fabric, "a MiB read", 4, 16, read);
}
