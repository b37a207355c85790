#include <usbrdma/io/detail/loop/spin_policy.hpp>

#include "support/test.hpp"

namespace {

using ur::detail::duration;

/// Makes the calls that a loop makes, on a clock of its own.
struct simulated_waits {
  enum class end { by_peer, by_timer, preempted };

  /// Returns how long the loop spins in a wait of `length`.
  duration wait(duration length, end how = end::by_peer) {
    const ur::detail::time_point start = now;
    duration spun = std::min(length, policy.base());
    while (spun < length && policy.worth_spinning(start, start + spun)) {
      if (how == end::preempted && spun >= length / 2) policy.on_preemption(start + spun);
      spun += 10us;
    }
    now += length;
    policy.on_wait_end(start, now, how != end::by_timer);
    now += 300us;
    return spun;
  }

  /// The share of `count` such waits that it spins for.
  double share_spun(int count, duration length, end how = end::by_peer) {
    duration spun{};
    for (int i = 0; i < count; ++i) spun += wait(length, how);
    return ur::detail::to_seconds(spun) / ur::detail::to_seconds(count * length);
  }

  ur::detail::spin_policy policy{50us, true};
  ur::detail::time_point now{1h};
};

}  // namespace

TEST_CASE("a loop spins through waits like its recent ones, also after the pause between tokens") {
  simulated_waits loop;
  CHECK(loop.wait(1ms) == 50us);
  for (int token = 0; token < 20; ++token) {
    int slept = 0;
    for (int round = 0; round < 90; ++round) {
      const duration length = round % 3 == 0 ? 1ms : 100us;
      slept += loop.wait(length) < length ? 1 : 0;
    }
    CHECK(slept <= 1);
    CHECK(loop.wait(20ms) <= ur::detail::spin_policy::longest_spin);
  }
}

TEST_CASE("a loop soon stops spinning when waits are long or end by a timer") {
  simulated_waits loop;
  loop.share_spun(100, 2ms);
  CHECK(loop.wait(5s) <= ur::detail::spin_policy::longest_spin);
  loop.share_spun(15, 100ms);
  CHECK(loop.wait(100ms) == 50us);

  loop.share_spun(100, 2ms);
  CHECK(loop.share_spun(200, 1ms, simulated_waits::end::by_timer) < 0.1);
}

TEST_CASE("a loop hardly spins while it loses its processor, and does again afterwards") {
  simulated_waits loop;
  CHECK(loop.share_spun(2000, 2ms, simulated_waits::end::preempted) < 0.05);
  loop.share_spun(500, 2ms);
  CHECK(loop.share_spun(100, 2ms) == 1);
}

TEST_CASE("a spin that does not adapt is obeyed") {
  simulated_waits loop{{20us, false}};
  loop.share_spun(100, 200us);
  CHECK(loop.wait(200us) == 20us);
}
