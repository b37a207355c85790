#include "protocol/sim/cabled_pair.hpp"
#include "support/test.hpp"

namespace sim {
namespace {

constexpr std::size_t eight_mebibytes = 8 << 20;
constexpr duration computing = 50ms;

/// Makes the hosts whose bits are set in `who` compute between passes, out of step.
void keep_away(cabled_pair& pair, unsigned who) {
  for (host& each : pair.hosts) {
    if ((who >> each.side & 1U) != 0) each.compute_between_passes(computing, [] { return true; });
    pair.world.run_for(computing / 3);
  }
}

/// How many passes a write or a read takes, which starts in one.
double passes_for(cabled_pair& pair, request_params::kind what) {
  pair.world.run_until([&] { return !pair.hosts[0].is_away(); }, 1s, "a pass");
  const operation& started = pair.reach(what, eight_mebibytes);
  const duration time = pair.finish(started);
  CHECK((started.outcome == success));
  return to_seconds(time) / to_seconds(computing);
}

TEST_CASE("loops that compute between passes fill the lanes, and do not measure them as slow") {
  constexpr double rate = 1e9;
  for (const auto what : {request_params::kind::write, request_params::kind::read}) {
    for (const std::size_t lanes : {1U, 4U}) {
      for (const unsigned who : {1U, 2U, 3U}) {
        INFO("kind ", static_cast<int>(what), ", ", lanes, " lanes, away: ", who);
        cabled_pair pair(std::vector(lanes, rate));
        keep_away(pair, who);
        // On one cable a socket needs two passes to fill its buffers twice, and one for an answer.
        CHECK(passes_for(pair, what) < 5);
        CHECK(passes_for(pair, what) < (lanes == 1 ? 3.5 : 1.5));
        const lane_metrics& measured = pair.session(0, 1).metrics();
        CHECK(measured.outbound.rate() > rate / 2);
        CHECK(measured.latency.value() < 200us);
      }
    }
  }
}

TEST_CASE("a lane that is slow is found out although a loop is away") {
  for (const unsigned who : {1U, 2U}) {
    INFO("away: ", who);
    cabled_pair pair({1e9, 1e9, 4e6});
    keep_away(pair, who);
    CHECK(passes_for(pair, request_params::kind::write) < 8);
    CHECK(passes_for(pair, request_params::kind::write) < 2.5);
    CHECK(pair.session(0, 3).metrics().outbound.rate() < 20e6);
  }
}

TEST_CASE("queues are short again once the loops stay") {
  cabled_pair pair({250e6});
  pair.hosts[1].go_away(computing);
  passes_for(pair, request_params::kind::write);
  passes_for(pair, request_params::kind::write);
  const operation& last = pair.reach(request_params::kind::write, eight_mebibytes);
  pair.world.run_for(1ms);
  CHECK(pair.session(0, 1).metrics().outbound.in_flight() < 1 << 20);
  pair.finish(last);
}

TEST_CASE("a write that is cancelled while the peer computes ends promptly, and costs no lane") {
  cabled_pair pair({1e9, 1e9});
  passes_for(pair, request_params::kind::write);
  pair.hosts[1].go_away(200ms);
  operation& cancelled = pair.reach(request_params::kind::write, eight_mebibytes);
  pair.world.run_for(1ms);
  pair.hosts[0].cancel(cancelled);
  CHECK(pair.finish(cancelled) < limits::cancel_grace + (2 * tick_period));
  CHECK((cancelled.outcome == errc::cancelled));

  std::ranges::fill(cancelled.buffer, std::byte{7});
  pair.finish(pair.reach(request_params::kind::write, eight_mebibytes));
  pair.world.run_for(100ms);
  CHECK(std::ranges::count(pair.scratch, std::byte{7}) == std::ssize(pair.scratch));
}

TEST_CASE("a message that has no answer costs a ping only if there is a lane to fail over to") {
  for (const std::size_t lanes : {1U, 2U}) {
    cabled_pair pair(std::vector(lanes, 1e9));
    const auto packets = [&] {
      std::uint64_t count = 0;
      for (std::uint32_t id = 1; id <= lanes; ++id) count += pair.session(1, id).arrived();
      return count;
    };
    const std::uint64_t before = packets();
    pair.finish(pair.transfer(0, 64, priority::normal));
    pair.world.run_for(50ms);
    CHECK((packets() - before == 1) == (lanes == 1));
  }
}

TEST_CASE("however late its checks come, a silent peer is redialled once before it is lost") {
  using ur::detail::liveness;
  for (duration period = 10ms; period <= 90ms; period += 1ms) {
    ur::detail::time_point now{1h};
    liveness peer(1s, 62ms, now);
    int redials = 0;
    for (auto verdict = liveness::verdict::alive; verdict != liveness::verdict::silent;) {
      verdict = peer.check(now += period, true);
      redials += verdict == liveness::verdict::redial ? 1 : 0;
    }
    CHECK(redials == 1);
  }
}

}  // namespace
}  // namespace sim
