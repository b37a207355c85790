#include "protocol/sim/cabled_pair.hpp"
#include "support/test.hpp"

namespace sim {
namespace {

constexpr double ten_gigabits = 1250e6;
constexpr double two_gigabits = 250e6;
constexpr double one_gigabit = 125e6;

cable lan(std::size_t burst = 8 << 10) {
  cable made = cabled_pair::plain_cable(one_gigabit);
  made.burst = burst;
  return made;
}

cable wifi(double rate = 6e6) {
  cable made = cabled_pair::plain_cable(rate);
  made.latency = 3ms;
  made.jitter = 4ms;
  made.burst = 16 << 10;
  return made;
}

/// Host 0 moves `size` bytes again and again, with a pause before each time.
struct paused_traffic {
  std::size_t size = 0;
  duration pause = 5ms;
  request_params::kind what = request_params::kind::send;
  bool computes = false;  // Whether host 0's loop is away during the pauses.

  /// The seconds that each took, sorted.
  std::vector<double> run(cabled_pair& pair, std::size_t count) const {
    std::vector<double> times;
    while (times.size() < count) {
      if (computes) pair.hosts[0].go_away(pause);
      pair.world.run_for(pause + 30us);
      const operation& awaited = what == request_params::kind::send
                                     ? pair.transfer(0, size, priority::normal)
                                     : pair.reach(what, size);
      times.push_back(to_seconds(pair.finish(awaited)));
      pair.world.run_until([&] { return pair.hosts[0].pending() == 0; }, 1s, "a send");
    }
    std::ranges::sort(times);
    return times;
  }
};

/// Keeps `depth` messages of 4 MiB in flight until `count` have arrived. Returns bytes a second.
double stream_rate(cabled_pair& pair, std::size_t depth, std::size_t count) {
  constexpr std::size_t size = 4 << 20;
  const time_point start = pair.world.now;
  std::vector<const operation*> receives;
  for (std::size_t done = 0; done < count; ++done) {
    while (receives.size() < std::min(count, done + depth))
      receives.push_back(&pair.transfer(0, size, priority::bulk));
    pair.finish(*receives[done]);
  }
  return static_cast<double>(count * size) / to_seconds(pair.world.now - start);
}

void add_lane(cabled_pair& pair, const cable& added) {
  pair.plug_in(added);
  pair.world.run_for(100ms);
}

/// Only the first `lessons` times may be longer for the added lane, while nothing is known of it.
void check_no_slower(const paused_traffic& traffic, const cable& added, std::size_t lessons) {
  INFO(traffic.size, " bytes, kind ", static_cast<int>(traffic.what), ", beside ", added.rate,
       " B/s with a burst of ", added.burst);
  constexpr std::size_t count = 60;
  cabled_pair without({ten_gigabits, ten_gigabits});
  cabled_pair with({ten_gigabits, ten_gigabits});
  add_lane(with, added);
  const std::vector<double> before = traffic.run(without, count);
  const std::vector<double> after = traffic.run(with, count);
  CHECK(after[count / 2] <= 1.1 * before[count / 2]);
  CHECK(after[count - 1 - lessons] <= 1.1 * before.back());
}

TEST_CASE("a LAN or Wi-Fi beside fast cables does not slow messages that have pauses between") {
  for (const std::size_t size : {32U << 10, 128U << 10, 608'000U}) {
    for (const duration pause : {5ms, 100ms}) {
      check_no_slower({size, pause}, lan(), 1);
      check_no_slower({size, pause}, wifi(), 0);
    }
  }
}

TEST_CASE("nor does it slow writes and reads") {
  for (const auto what : {request_params::kind::write, request_params::kind::read}) {
    check_no_slower({256 << 10, 100ms, what}, lan(), 1);
    check_no_slower({256 << 10, 100ms, what}, wifi(), 0);
  }
}

TEST_CASE("a token bucket does not pass a slow lane off as a fast one for long") {
  for (const std::size_t burst : {32U << 10, 256U << 10}) {
    check_no_slower({608'000, 100ms}, lan(burst), 3);
    check_no_slower({2 << 20, 100ms}, lan(burst), 3);
  }
}

TEST_CASE("a slow lane that joins later is measured without any message waiting for it") {
  const paused_traffic traffic{608'000};
  cabled_pair pair({ten_gigabits, ten_gigabits});
  const double longest = traffic.run(pair, 20).back();
  add_lane(pair, lan());
  CHECK(traffic.run(pair, 20).back() <= 1.1 * longest);
  const lane_metrics& measured = pair.session(0, 3).metrics();
  CHECK(measured.outbound.rate() == doctest::Approx(one_gigabit).epsilon(0.2));
  CHECK(measured.bytes_sent < 4096);
  CHECK(pair.session(1, 3).metrics().bytes_received < 4096);
}

TEST_CASE("small messages leave a slow lane, although its round trip is the shortest") {
  cabled_pair pair({});
  cable near = lan();
  near.latency = 20us;
  add_lane(pair, near);
  add_lane(pair, cabled_pair::plain_cable(ten_gigabits));
  const paused_traffic traffic{24 << 10};
  traffic.run(pair, 2);
  CHECK(traffic.run(pair, 20).back() < 100e-6);
}

TEST_CASE("tiny transfers do not make a fast lane look slow") {
  cabled_pair pair({ten_gigabits, one_gigabit});
  const paused_traffic large{608'000};
  const double usual = large.run(pair, 10)[5];
  paused_traffic{64, 10us, request_params::kind::write}.run(pair, 500);
  CHECK(large.run(pair, 1).back() <= 1.1 * usual);
}

TEST_CASE("a lane that was left out is used once it is fast, and left out again once it is slow") {
  for (const auto what : {request_params::kind::send, request_params::kind::read}) {
    for (const bool computes : {false, true}) {
      INFO("kind ", static_cast<int>(what), ", computes: ", computes);
      const paused_traffic traffic{608'000, 100ms, what, computes};
      cabled_pair pair({ten_gigabits, 10e6});
      const double alone = traffic.run(pair, 30)[15];
      pair.cables[1].rate = ten_gigabits;
      traffic.run(pair, 25);
      CHECK(traffic.run(pair, 10).back() < 0.75 * alone);
      pair.cables[1].rate = one_gigabit;
      traffic.run(pair, 12);
      CHECK(traffic.run(pair, 10).back() < 1.15 * alone);
    }
  }
}

TEST_CASE("a slow lane adds its share to a stream") {
  const auto share_of = [](const cable& added, std::size_t depth) {
    cabled_pair pair({two_gigabits, two_gigabits});
    add_lane(pair, added);
    paused_traffic{128 << 10}.run(pair, 10);
    stream_rate(pair, depth, 2 * depth);
    return (stream_rate(pair, depth, 5 * depth) - (2 * two_gigabits)) / added.rate;
  };
  CHECK(share_of(lan(), 4) > 0.95);
  // The backlog has to last for many of Wi-Fi's round trips.
  CHECK(share_of(wifi(30e6), 16) > 0.7);
}

TEST_CASE("an urgent message stays off the Wi-Fi that a bulk transfer uses") {
  cabled_pair pair({two_gigabits});
  add_lane(pair, wifi(30e6));
  for (std::size_t i = 0; i < 8; ++i) pair.transfer(0, 8 << 20, priority::bulk);
  pair.world.run_for(50ms);
  duration longest{};
  for (std::size_t i = 0; i < 40; ++i) {
    longest = std::max(longest, pair.finish(pair.transfer(0, 128 << 10, priority::urgent)));
    pair.world.run_for(1ms);
    if (i == 0) longest = {};  // The first finds the queues long.
  }
  CHECK(pair.session(0, 2).metrics().bytes_sent > 1 << 20);
  CHECK(to_seconds(longest) < 3e-3);
}

TEST_CASE(
    "where the sender's CPU is the limit, equal lanes keep equal shares and a LAN gets none") {
  cabled_pair pair({});
  for (cable each :
       {lan(), cabled_pair::plain_cable(ten_gigabits), cabled_pair::plain_cable(ten_gigabits)}) {
    each.latency += 20us * static_cast<int>(pair.cables.size());
    add_lane(pair, each);
  }
  const auto sent = [&](std::uint32_t id) {
    return static_cast<double>(pair.session(0, id).metrics().bytes_sent);
  };
  // All the acknowledgements are there by the time that it looks.
  pair.hosts[0].send_rate = 400e6;
  const paused_traffic traffic{128 << 10, 5ms, request_params::kind::write};
  traffic.run(pair, 300);
  CHECK(sent(1) < 256 << 10);
  CHECK(sent(2) == doctest::Approx(sent(3)).epsilon(0.1));
}

TEST_CASE("a channel sends no probes while it is idle, or if it has one lane") {
  cabled_pair idle({ten_gigabits, one_gigabit});
  paused_traffic{64, 100ms}.run(idle, 30);
  CHECK(idle.session(0, 2).metrics().probes.count() == 0);
  cabled_pair lone({one_gigabit});
  paused_traffic{128 << 10}.run(lone, 30);
  CHECK(lone.session(0, 1).metrics().probes.count() == 0);
}

TEST_CASE("probes end with the traffic, however seldom the loop runs") {
  cabled_pair pair({ten_gigabits});
  add_lane(pair, wifi());
  paused_traffic{128 << 10, 200ms}.run(pair, 1);
  const unsigned before = pair.session(0, 2).metrics().probes.count();
  pair.hosts[0].compute_between_passes(3s, [] { return true; });
  pair.world.run_for(30s);
  CHECK(pair.session(0, 2).metrics().probes.count() <= before + 2);
}

TEST_CASE("small messages stay off Wi-Fi while bulk fills the cable") {
  cabled_pair pair({two_gigabits});
  cable near_wifi = wifi(1e6);
  near_wifi.latency = 700us;
  near_wifi.jitter = 200us;
  add_lane(pair, near_wifi);
  for (std::size_t i = 0; i < 8; ++i) pair.transfer(0, 8 << 20, priority::bulk);
  pair.world.run_for(50ms);
  const std::uint64_t before = pair.session(0, 2).metrics().bytes_sent;
  for (std::size_t i = 0; i < 20; ++i) pair.finish(pair.transfer(0, 8, priority::normal));
  // Fragments and probes are whole pages, and a segment is not.
  CHECK((pair.session(0, 2).metrics().bytes_sent - before) % 4096 == 0);
}

TEST_CASE("the best lane is probed again once it has slowed down") {
  cabled_pair pair({ten_gigabits, 2.5 * one_gigabit});
  const paused_traffic traffic{128 << 10, 100ms};
  traffic.run(pair, 20);
  pair.cables[0].rate = one_gigabit;
  traffic.run(pair, 80);
  const lane_metrics& slowed = pair.session(0, 1).metrics();
  CHECK(slowed.probes.capacity(slowed.outbound) < 2 * one_gigabit);
}

TEST_CASE("Wi-Fi is not pinged in every pause") {
  cabled_pair pair({ten_gigabits, ten_gigabits});
  add_lane(pair, wifi());
  const std::uint64_t before = pair.session(1, 3).arrived();
  paused_traffic{64, 20ms}.run(pair, 100);
  CHECK(pair.session(1, 3).arrived() - before < 40);
}

TEST_CASE("one message is spread evenly over equal lanes") {
  for (const std::size_t size : {64U << 10, 100'000U, 256U << 10, 608'000U, 1U << 20}) {
    INFO(size, " bytes");
    cabled_pair pair(std::vector(4, two_gigabits));
    paused_traffic{size, 100ms, request_params::kind::write}.run(pair, 3);
    const paused_traffic traffic{size, 10us, request_params::kind::write};
    traffic.run(pair, 20);
    // The cable's round trip is 50 us, and each of the three passes may start 20 us late.
    CHECK(traffic.run(pair, 40).back() < (1.03 * static_cast<double>(size) / 1e9) + 110e-6);
  }
}

}  // namespace
}  // namespace sim
