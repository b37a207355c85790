#include <usbrdma/channel/detail/heartbeat/absence_warning.hpp>

#include "protocol/rig.hpp"
#include "support/test.hpp"

namespace rig {
namespace {

/// Lets a second pass in which only the peer's heartbeat thread is heard.
void hear_only_heartbeat(scripted_peer& peer) {
  peer.protocol.heard_heartbeat(peer.now + 1s);
  peer.pass_time(1s);
}

TEST_CASE("a peer whose loop is away is named after the timeout, and whenever that has doubled") {
  scripted_peer peer;
  const port& lane = peer.add_lane(false);
  peer.pass_time(1s);
  absence_warning warning(10s);
  std::vector<std::string> lines;
  ur::set_log_sink([&](ur::log_level, std::string_view line) { lines.emplace_back(line); });
  const auto warnings_during = [&](int seconds) {
    std::vector<int> times;
    for (int second = 1; second <= seconds; ++second) {
      const std::size_t before = lines.size();
      hear_only_heartbeat(peer);
      warning.check(peer.protocol, "box-b");
      if (lines.size() > before) times.push_back(second);
    }
    return times;
  };
  CHECK(warnings_during(30).empty());  // Nothing waits for it.
  peer.submit(request_params::kind::recv, 8);
  for (int round = 0; round < 2; ++round) {
    peer.send_packet(lane, {.kind = packet_kind::ack});
    CHECK(warnings_during(100) == std::vector{10, 20, 40, 80});
  }
  ur::set_log_sink({});
  CHECK(lines.at(1).starts_with(
      "still waiting for box-b: its process lives, but has not run its loop for 20 s"));
}

TEST_CASE("with no lane, a peer is lost though it computes at times, but not while it computes") {
  using ur::detail::liveness;
  for (const int period : {1, 5}) {
    ur::detail::time_point now;
    liveness peer(10s, 625ms, now);
    int second = 1;
    for (; second < 1000; ++second) {
      now += 1s;
      second % period == 0 ? peer.heard_heartbeat(now) : peer.heard(now);
      if (peer.check(now, false) == liveness::verdict::laneless) break;
    }
    CHECK(second == (period == 1 ? 1000 : 24));
  }
}

TEST_CASE("an extended close outlasts the timeout only while a message is unacknowledged") {
  for (const bool has_message : {true, false}) {
    scripted_peer peer;
    peer.add_lane(false);
    if (has_message) peer.submit(request_params::kind::send, 8);
    peer.protocol.extend_close_while_unflushed();
    const operation& close = peer.submit(request_params::kind::close, 0);
    for (int second = 0; second < 60; ++second) hear_only_heartbeat(peer);
    CHECK(close.finished != has_message);
    for (int second = 0; second < 11; ++second) peer.pass_time(1s);
    CHECK((close.outcome == (has_message ? errc::peer_lost : errc::timed_out)));
  }
}

}  // namespace
}  // namespace rig
