#pragma once

#include <array>
#include <memory>

#include "support/conformance_fixture.hpp"
#include "support/conformance_of_lists.hpp"

// What every kind of lane must do. A test case calls `test::conformance::check_all`.
namespace test::conformance {

inline ur::task<> messages_of_every_size(fixture& f) {
  words out = f.make(f.large, 0);
  words in = f.make(f.large + 1, 0);
  std::vector<std::uint32_t> plain_out(f.large);
  std::vector<std::uint32_t> plain_in(f.large + 1);
  std::uint32_t seed = 0;
  constexpr std::size_t eager = ur::detail::limits::eager_message / 4;
  const std::array<std::size_t, 8> counts{0, 1, 63, 1013, eager, eager + 1, 40'009, f.large};
  for (const std::size_t count : counts) {
    for (unsigned plain = 0; plain < 4; ++plain) {
      const auto from = ((plain & 1U) != 0 ? std::span(plain_out) : std::span(out)).first(count);
      const auto to = (plain & 2U) != 0 ? std::span(plain_in) : std::span(in);
      fill(from, ++seed);
      to[count] = 77;
      const auto both = co_await ur::when_all(f.client.send(from), f.server.recv(to));
      CAPTURE(count);
      CAPTURE(plain);
      CHECK(std::get<1>(both) == count);
      CHECK(holds(to.first(count), seed));
      CHECK(to[count] == 77);
    }
  }
}

inline ur::task<> tags_keep_their_order(fixture& f) {
  constexpr std::uint32_t count = 60;
  const auto size_of = [](std::uint32_t i) { return std::size_t{i % 3 == 0 ? 20'000U : 5U} + i; };
  const auto send_one = [&](std::uint32_t i) -> ur::task<> {
    std::vector<std::uint32_t> message(size_of(i));
    fill(message, i);
    co_await f.client.send(message, ur::tag{i % 2}, static_cast<ur::priority>(i % 5 % 3));
  };
  const auto receive = [&]() -> ur::task<> {
    words in = f.make(30'000, 0);
    for (const std::uint32_t parity : {1U, 0U}) {
      for (std::uint32_t i = parity; i < count; i += 2) {
        const std::size_t announced = co_await f.server.probe<std::uint32_t>(ur::tag{parity});
        const std::size_t size = co_await f.server.recv(in, ur::tag{parity});
        CHECK(announced == size_of(i));
        CHECK((size == size_of(i) && holds(in.slice(0, size), i)));
      }
    }
  };
  std::vector<ur::task<>> all;
  for (std::uint32_t i = 0; i < count; ++i) all.push_back(send_one(i));
  all.push_back(receive());
  co_await ur::when_all(std::move(all));
}

inline ur::task<> mistakes_leave_it_usable(fixture& f) {
  for (const std::size_t count : {std::size_t{100}, std::size_t{50'000}}) {
    const std::vector<float> floats(count, 1.5F);
    std::vector<float> short_buffer(count - 1);
    std::vector<std::int32_t> integers(count);
    std::vector<std::byte> raw(count * sizeof(float));
    co_await ur::when_all(f.client.send(floats),
                          fails(f.server.recv(short_buffer), ur::errc::message_too_long, "client"));
    co_await ur::when_all(
        f.client.send(floats),
        fails(f.server.recv(integers), ur::errc::type_mismatch, "float32, not int32"));
    const auto both = co_await ur::when_all(f.client.send(floats), f.server.recv(raw));
    CHECK(std::get<1>(both) == raw.size());
    CHECK(std::ranges::equal(raw, std::as_bytes(std::span(floats))));
    co_await ur::when_all(f.client.send(std::span(raw).first(7)),
                          fails(f.server.recv(integers), ur::errc::type_mismatch, "7 bytes"));
  }
}

inline ur::task<> writes_and_reads(fixture& f) {
  words shared = f.make(f.large + 2, 1);
  ur::grant<std::uint32_t> grant = f.server.expose(shared, ur::access::read_write);
  co_await f.server.send_value(grant.remote());
  const auto far = co_await f.client.recv_value<ur::remote<std::uint32_t>>();
  words region = f.make(f.large, 0);
  std::vector<std::uint32_t> plain(f.large);
  std::uint32_t seed = 1;
  const std::array<std::size_t, 4> counts{0, 1, 9001, f.large};
  for (const std::size_t count : counts) {
    for (const bool is_plain : {false, true}) {
      const auto local = (is_plain ? std::span(plain) : std::span(region)).first(count);
      fill(local, ++seed);
      shared[0] = shared[count + 1] = 77;
      co_await f.client.write(local, far.slice(1, count));
      CAPTURE(count);
      CHECK(holds(shared.slice(1, count), seed));
      CHECK((shared[0] == 77 && shared[count + 1] == 77));
      fill(shared.slice(1, count), ++seed);
      co_await f.client.read(local, far.slice(1, count));
      CHECK(holds(local, seed));
    }
  }
  co_await grant.revoke();
}

inline ur::task<> access_needs_a_grant(fixture& f) {
  using far_words = ur::remote<std::uint32_t>;
  words shared = f.make(2000, 1);
  words local = f.make(1000, 2);
  auto readable = f.server.expose(shared.slice(0, 1000), ur::access::read);
  auto writable = f.server.expose(shared.slice(1000, 1000), ur::access::write);
  co_await f.server.send_value(readable.remote());
  const auto far = co_await f.client.recv_value<far_words>();
  co_await fails(f.client.write(local, far), ur::errc::access_denied, "server");
  co_await fails(f.client.read(local, writable.remote()), ur::errc::access_denied);
  co_await fails(f.client.read(local, far_words(far.address() + 4, far.key(), 1000)),
                 ur::errc::access_denied);
  co_await fails(f.client.read(local, far_words(far.address(), far.key() + 9, 1000)),
                 ur::errc::access_denied);
  throws([&] { return f.client.read(local, far.slice(0, 999)); }, ur::errc::out_of_range);
  co_await f.client.read(local, far);
  CHECK(holds(local, 1));
  co_await readable.revoke();
  co_await writable.revoke();
  co_await fails(f.client.read(local, far), ur::errc::access_denied);
  co_await fails(f.client.write(local, writable.remote()), ur::errc::access_denied);
  CHECK(holds(shared, 1));
}

inline ur::task<> a_region_takes_its_grants_along(fixture& f) {
  words local = f.make(f.large, 2);
  std::vector<std::uint32_t> memory(f.large);
  words shared = f.ctx.adopt(memory);
  const auto grant = f.server.expose(shared, ur::access::write);
  co_await f.server.send_value(grant.remote());
  const auto far = co_await f.client.recv_value<ur::remote<std::uint32_t>>();
  const auto write_on = [&]() -> ur::task<> {
    for (;;) co_await f.client.write(local, far);
  };
  const auto destroy = [&]() -> ur::task<> {
    co_await f.ctx.sleep(3ms);
    shared = {};
    fill(memory, 3);
  };
  co_await ur::when_all(fails(write_on(), ur::errc::access_denied), destroy());
  CHECK(holds(memory, 3));
}

inline ur::task<> a_sent_buffer_is_free_at_once(fixture& f) {
  words out = f.make(f.large, 0);
  words in = f.make(f.large, 0);
  const std::array<std::size_t, 3> counts{16, 8000, f.large};
  for (const std::size_t count : counts) {
    const auto send = [&]() -> ur::task<> {
      fill(out.slice(0, count), 5);
      co_await f.client.send(out.slice(0, count));
      fill(out.slice(0, count), 6);
    };
    co_await ur::when_all(send(), f.server.recv(in));
    CHECK(holds(in.slice(0, count), 5));
  }
}

inline ur::task<> both_ends_run_far_ahead(fixture& f) {
  constexpr std::uint32_t count = 400;  // Of 8 KB, which is more than all the credit.
  const auto send = [&](ur::channel& peer, std::uint32_t& sent) -> ur::task<> {
    std::vector<std::uint32_t> message(2000);
    for (; sent < count; ++sent) {
      fill(message, sent);
      co_await peer.send(message);
    }
  };
  const auto receive = [&](ur::channel& peer, const std::uint32_t& sent) -> ur::task<> {
    co_await eventually(f.ctx, [&] { return sent >= 200; });
    co_await f.ctx.sleep(50ms);
    CHECK(sent < count);
    std::vector<std::uint32_t> message(2000);
    bool intact = true;
    for (std::uint32_t i = 0; i < count; ++i) {
      co_await peer.recv(message);
      intact &= holds(message, i);
    }
    CHECK(intact);
  };
  std::array<std::uint32_t, 2> sent{};
  co_await ur::when_all(send(f.client, sent[0]), send(f.server, sent[1]),
                        receive(f.server, sent[0]), receive(f.client, sent[1]));
}

inline ur::task<> a_cancelled_receive_consumes_nothing(fixture& f) {
  const words out = f.make(f.large, 7);
  words first = f.make(f.large, 0);
  words second = f.make(f.large, 0);
  for (const auto limit : {0us, 30us, 300us, 2000us}) {
    const auto receive = [&]() -> ur::task<> {
      co_await f.server.probe();
      const auto tried = co_await ur::attempt(ur::with_timeout(f.server.recv(first), limit));
      if (tried) CHECK(holds(first, 7));
      if (tried) co_return;
      CHECK(tried.code() == ur::errc::timed_out);
      fill(first, 8);
      fill(second, 0);
      co_await f.server.recv(second);
      CHECK((holds(second, 7) && holds(first, 8)));
    };
    co_await ur::when_all(f.client.send(out), receive());
  }
}

inline ur::task<> a_cancelled_send_is_whole_or_never(fixture& f) {
  words out = f.make(f.large, 0);
  words in = f.make(f.large, 0);
  for (const auto limit : {0us, 100us, 500us, 3000us}) {
    bool delivered = false;
    const auto send = [&]() -> ur::task<> {
      fill(out, 9);
      const ur::result<> sent = co_await ur::attempt(ur::with_timeout(f.client.send(out), limit));
      delivered = sent.has_value();
      fill(out, 10);
      co_await f.client.send(out.slice(0, 1));
    };
    const auto receive = [&]() -> ur::task<bool> {
      std::size_t count = co_await f.server.recv(in);
      const bool whole = count == f.large;
      if (whole) CHECK(holds(in, 9));
      if (whole) count = co_await f.server.recv(in);
      CHECK(count == 1);
      co_return whole;
    };
    const auto both = co_await ur::when_all(send(), receive());
    CHECK((std::get<1>(both) || !delivered));
  }
}

inline ur::task<> nothing_lands_after_a_cancelled_write_or_read(fixture& f) {
  words shared = f.make(f.large, 0);
  words local = f.make(f.large, 0);
  auto grant = f.server.expose(shared, ur::access::read_write);
  co_await f.server.send_value(grant.remote());
  const auto far = co_await f.client.recv_value<ur::remote<std::uint32_t>>();
  for (const auto limit : {0us, 200us}) {
    const ur::result<> written =
        co_await ur::attempt(ur::with_timeout(f.client.write(local, far), limit));
    fill(shared, 11);
    const ur::result<> read =
        co_await ur::attempt(ur::with_timeout(f.client.read(local, far), limit));
    fill(local, 12);
    CHECK((written || written.code() == ur::errc::timed_out));
    CHECK((read || read.code() == ur::errc::timed_out));
    co_await ur::when_all(f.client.send_value(1), f.server.recv_value<int>(), f.ctx.sleep(20ms));
    CHECK((holds(shared, 11) && holds(local, 12)));
  }
  co_await grant.revoke();
}

inline ur::task<> broken_lanes_lose_nothing(fixture& f) {
  words out = f.make(f.large, 0);
  words in = f.make(f.large, 0);
  words shared = f.make(f.large, 0);
  auto grant = f.server.expose(shared, ur::access::read_write);
  const std::ptrdiff_t working = lanes_up(f.client);
  const auto traffic = [&](std::uint32_t seed) -> ur::task<> {
    fill(out, seed);
    const auto all = co_await ur::when_all(
        f.client.send(out), f.server.recv(in), f.client.write(out, grant.remote()),
        f.server.send_value(seed), f.client.recv_value<std::uint32_t>());
    CHECK((holds(in, seed) && holds(shared, seed) && std::get<4>(all) == seed));
    fill(in, 0);
    co_await f.client.read(in, grant.remote());
    CHECK(holds(in, seed));
  };
  // The first two rounds break one lane, and the others all that work.
  const auto sabotage = [&](std::uint32_t round) -> ur::task<> {
    for (std::uint32_t pass = 0; pass <= round; ++pass) co_await f.ctx.sleep(0ms);
    ur::channel& end = round % 2 == 0 ? f.client : f.server;
    for (const ur::lane_info& lane : end.lanes()) {
      if (lane.state == ur::lane_state::up) break_lane(end, lane.name);
      if (lane.state == ur::lane_state::up && round < 2) break;
    }
  };
  const auto healed = [&](const ur::channel& end) {
    return lanes_up(end) == working &&
           std::ranges::count(end.lanes(), ur::lane_state::down, &ur::lane_info::state) == 0;
  };
  for (std::uint32_t round = 0; round < 4; ++round) {
    co_await ur::when_all(traffic(round + 1), sabotage(round));
    co_await eventually(f.ctx, [&] { return healed(f.client) && healed(f.server); });
  }
  CHECK(std::ranges::any_of(f.client.lanes(),
                            [](const ur::lane_info& lane) { return lane.recoveries > 0; }));
  co_await grant.revoke();
}

inline ur::task<> close_delivers_and_then_says_closed(fixture& f) {
  words unmatched = f.make(f.large, 1);
  words buffer = f.make(4, 0);
  const auto close = [&]() -> ur::task<> {
    co_await f.client.send_value(41, ur::tag{1});
    co_await f.client.flush();
    co_await f.client.send_value(42, ur::tag{1});
    co_await f.client.close();
  };
  co_await ur::when_all(fails(f.client.recv(buffer), ur::errc::cancelled),
                        fails(f.client.send(unmatched, ur::tag{2}), ur::errc::cancelled),
                        fails(f.server.recv_value<int>(ur::tag{3}), ur::errc::closed, "client"),
                        close());
  const auto delivered = co_await ur::when_all(f.server.recv_value<int>(ur::tag{1}),
                                               f.server.recv_value<int>(ur::tag{1}));
  CHECK((delivered == std::tuple(41, 42)));
  co_await fails(f.server.recv_value<int>(ur::tag{1}), ur::errc::closed);
  co_await fails(f.server.send_value(1), ur::errc::closed);
  co_await fails(f.client.send_value(1), ur::errc::closed);
  co_await f.server.close();
}

inline ur::task<> a_reset_is_a_lost_peer(fixture& f) {
  const words out = f.make(f.large, 1);
  words in = f.make(f.large, 0);
  const auto forever = [&](ur::channel& peer) -> ur::task<> {
    for (;;) {
      if (&peer == &f.client) co_await peer.send(out);
      if (&peer == &f.server) co_await peer.recv(in);
    }
  };
  const auto reset = [&]() -> ur::task<> {
    co_await f.ctx.sleep(2ms);
    f.server.reset();
    fill(in, 2);
  };
  co_await ur::when_all(fails(forever(f.client), ur::errc::peer_lost, "server"),
                        ur::attempt(forever(f.server)), reset());
  CHECK(holds(in, 2));
  co_await fails(f.client.send_value(1), ur::errc::peer_lost);
}

/// Runs each check, as a subcase, on a fresh channel whose working lanes must all be of `kind`.
/// `prepare` is called first, on its context.
inline void check_all(const meeting& place, ur::lane_kind kind, std::size_t large = 700'001,
                      void (*prepare)(ur::context&) = nullptr) {
  static const std::array<std::pair<const char*, ur::task<> (*)(fixture&)>, 17> checks{{
      {"messages of every size arrive intact, in regions and in plain memory",
       messages_of_every_size},
      {"messages of one tag match in order, and another tag does not block them",
       tags_keep_their_order},
      {"a short buffer or a wrong type fails only that receive", mistakes_leave_it_usable},
      {"writes and reads move exactly their range", writes_and_reads},
      {"access needs a grant, with the right and within its bounds", access_needs_a_grant},
      {"destroying a region fences its grants", a_region_takes_its_grants_along},
      {"a buffer may be overwritten the moment its send returns", a_sent_buffer_is_free_at_once},
      {"senders that run far ahead of sleeping receivers are slowed, and lose nothing",
       both_ends_run_far_ahead},
      {"a cancelled receive consumes nothing", a_cancelled_receive_consumes_nothing},
      {"a cancelled send arrives whole or never", a_cancelled_send_is_whole_or_never},
      {"nothing lands after a cancelled write or read",
       nothing_lands_after_a_cancelled_write_or_read},
      {"lanes that break under traffic lose nothing, and rejoin", broken_lanes_lose_nothing},
      {"extents land in their places before their notice, also when a lane breaks",
       extents_land_before_their_notice},
      {"nothing lands after a cancelled list of extents, and no notice comes",
       cancelled_extents_stop},
      {"a message arrives intact however each side splits it", any_split_of_a_message_works},
      {"close cancels what is pending, delivers what was sent, and then says closed",
       close_delivers_and_then_says_closed},
      {"a reset in mid-transfer is a lost peer", a_reset_is_a_lost_peer},
  }};
  for (const auto& check : checks) {
    SUBCASE(check.first) {
      run([&](ur::context& ctx) -> ur::task<> {
        if (prepare != nullptr) prepare(ctx);
        channel_pair ends = co_await connect_pair(ctx, place);
        REQUIRE(lanes_up(ends.client) > 0);
        for (const ur::lane_info& lane : ends.client.lanes())
          REQUIRE((lane.state != ur::lane_state::up || lane.kind == kind));
        fixture prepared{ctx, ends.client, ends.server, large};
        co_await must_assert(check.second(prepared));
      });
    }
  }
}

}  // namespace test::conformance
