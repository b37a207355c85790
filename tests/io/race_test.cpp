#include <usbrdma/io/detail/net/race.hpp>

#include <vector>

#include "support/test.hpp"

namespace {

enum address_behaviour : std::uint16_t { answers, silent, refuses, wrong_key };

/// Stands in for a peer's addresses. The port says how each behaves, and nothing is sent.
struct scripted_peer {
  ur::task<std::size_t> connect(std::uint16_t what) {
    const std::size_t position = started++;
    co_await ur::detail::sleep(what == silent ? 3'600'000ms : 1ms);
    if (what == refuses) throw ur::error(ur::errc::connection_refused, std::to_string(position));
    if (what == wrong_key) throw ur::error(ur::errc::authentication_failed, "wrong key");
    co_return position;
  }

  /// Yields the position of the address that won.
  template <class... Behaviour>
  ur::task<std::size_t> race(ur::detail::duration delay, Behaviour... each) {
    return ur::detail::race_addresses(
        {ur::detail::socket_address({}, each)...}, delay,
        [this](const ur::detail::socket_address& to) { return connect(to.port()); },
        [](const ur::error& failure) { return failure.code() == ur::errc::authentication_failed; });
  }

  std::size_t started = 0;
};

}  // namespace

ASYNC_TEST("the next address is tried at once after a failure, and after a delay after silence") {
  scripted_peer refusing;
  std::size_t winner = co_await refusing.race(1h, refuses, answers, answers);
  CHECK(winner == 1);
  CHECK(refusing.started == 2);
  scripted_peer mute;
  winner = co_await mute.race(5ms, silent, answers);
  CHECK(winner == 1);
}

ASYNC_TEST("a race of addresses fails with its first failure, a final one, or its time limit") {
  scripted_peer peer;
  co_await test::fails(peer.race(1h, refuses, refuses), ur::errc::connection_refused, "0");
  co_await test::fails(peer.race(1ms, refuses, silent, wrong_key), ur::errc::authentication_failed);
  co_await test::fails(ur::with_timeout(peer.race(1h, refuses, silent, answers), 50ms),
                       ur::errc::timed_out);
}
