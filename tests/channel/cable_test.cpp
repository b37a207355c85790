#include <barrier>
#include <numeric>

#include <usbrdma/io/addresses.hpp>

#include "channel/traffic.hpp"

namespace {

/// What each cable sends while the traffic makes some rounds.
std::vector<std::uint64_t> sent_during(const test::hosts& bed, const test::traffic& run,
                                       std::uint32_t rounds = 5) {
  const std::vector<std::uint64_t> before = bed.bytes_sent(0);
  REQUIRE(run.flows(rounds));
  std::vector<std::uint64_t> sent = bed.bytes_sent(0);
  for (std::size_t i = 0; i < sent.size(); ++i) sent[i] -= before.at(i);
  return sent;
}

constexpr std::uint64_t real_traffic = 200'000;  // Far more than pings and heartbeats.

bool comes_to_carry(const test::hosts& bed, const test::traffic& run, std::size_t cable) {
  return test::becomes_true([&] { return sent_during(bed, run).at(cable) > real_traffic; });
}

test::meeting with_peer_timeout(std::chrono::milliseconds timeout) {
  test::meeting place("10.88.0.2:7471", "");
  place.client.peer_timeout = place.server.peer_timeout = timeout;
  return place;
}

}  // namespace

TEST_CASE("one address finds every cable, and a faster cable carries more") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 50mbit/32kb 200mbit/32kb 50mbit/32kb");
  test::traffic run(bed);
  REQUIRE(run.flows(1));
  // A pause of the machine upsets the measured rates for a while.
  CHECK(test::becomes_true([&] {
    const std::vector<std::uint64_t> sent = sent_during(bed, run);
    return std::ranges::min(sent) > real_traffic && sent[1] > std::max(sent[0], sent[2]) * 3 / 2;
  }));
  CHECK(run.lanes().size() == 3);
  CHECK(run.lane("tcp:cable1").peer_name == "cable1");
  CHECK(test::becomes_true(
      [&] { return run.lane("tcp:cable1").bytes_sent > run.lane("tcp:cable0").bytes_sent; }));
  run.finish();
}

TEST_CASE("only the lanes that both sides allow carry data") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 1gbit 1gbit 1gbit");
  test::meeting place("10.88.0.2:7471", "");
  place.client.lanes = "tcp:cable1, tcp:cable0";
  place.server.lanes = "tcp:cable1,tcp:cable2";
  test::traffic run(bed, place);
  const std::vector<std::uint64_t> sent = sent_during(bed, run);
  CHECK((sent[0] < real_traffic && sent[1] > real_traffic && sent[2] < real_traffic));
  CHECK(run.lanes().size() == 1);
  run.finish();
}

TEST_CASE("a listener that is bound to one address offers no other") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 1gbit 1gbit");
  test::traffic run(bed, {"10.88.1.2:7471", ""}, "10.88.1.2:7471");
  const std::vector<std::uint64_t> sent = sent_during(bed, run);
  CHECK((sent[0] < real_traffic && sent[1] > real_traffic));
  run.finish();
}

TEST_CASE("cables with only link-local addresses, or unequal MTUs, carry data") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 300mbit 300mbit 300mbit");
  bed("mtu 0 1 1500");
  for (const std::string host : {"0", "1"}) {
    for (const std::string cable : {"1", "2"}) {
      bed("exec " + host + " ip address flush dev cable" + cable);
      bed("exec " + host + " ip address add fe80::" + cable + ":" + host + "/64 nodad dev cable" +
          cable);
    }
  }
  test::traffic run(bed);
  for (const std::size_t cable : {0U, 1U, 2U}) CHECK(comes_to_carry(bed, run, cable));
  CHECK(run.lanes().size() == 3);
  CHECK(run.lane("tcp:cable2").peer_name == "cable2");
  run.finish();
}

TEST_CASE("any cable can be pulled or muted, the first included, and rejoins") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 500mbit 500mbit");
  test::traffic run(bed);
  for (const std::string fault : {"pull 0", "mute 1", "mute 0 1", "mute 1 0", "pull 1"}) {
    CAPTURE(fault);
    const std::string cable = fault.substr(5, 1);
    REQUIRE(run.flows());
    const std::uint64_t recoveries = run.lane("tcp:cable" + cable).recoveries;
    bed(fault);
    CHECK(run.lane_becomes("tcp:cable" + cable, ur::lane_state::down));
    REQUIRE(run.flows());
    bed("plug " + cable);
    CHECK(comes_to_carry(bed, run, std::stoul(cable)));
    CHECK(run.lane("tcp:cable" + cable).recoveries > recoveries);
  }
  run.finish();
  for (const auto* side : {&run.client, &run.server}) {
    CHECK(std::ranges::count(side->events, ur::lane_state::down, &ur::lane_info::state) >= 5);
    CHECK(std::ranges::count(side->events, ur::lane_state::up, &ur::lane_info::state) >= 5);
  }
}

TEST_CASE("a cable that flaps leaves the healthy one undisturbed") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 500mbit 500mbit");
  // The usual queue can overflow, and a lane that waits for TCP to send again counts as silent.
  for (const std::string host : {"0", "1"})
    bed("exec " + host +
        " tc qdisc replace dev cable0 root tbf rate 500mbit burst 256kb limit 64mb");
  test::traffic run(bed);
  REQUIRE(run.flows());
  for (int flap = 0; flap < 8; ++flap) {
    bed("pull 1");
    bed("plug 1");
  }
  CHECK(comes_to_carry(bed, run, 1));
  CHECK(run.lane("tcp:cable0").recoveries == 0);
  run.finish();
}

TEST_CASE("if every cable goes and one returns in time, the channel carries on") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 500mbit 500mbit");
  test::traffic run(bed, test::patient_meeting());
  REQUIRE(run.flows());
  bed("mute 0");
  bed("pull 1");
  CHECK(run.lane_becomes("tcp:cable0", ur::lane_state::down));
  bed("plug 1");
  CHECK(run.flows());
  run.finish();
}

TEST_CASE("a long peer timeout outlasts a long outage") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 500mbit");
  test::traffic run(bed, with_peer_timeout(40s));
  REQUIRE(run.flows());
  bed("mute 0");
  std::this_thread::sleep_for(18s);
  bed("plug 0");
  CHECK(run.flows());
  run.finish();
}

TEST_CASE("a link-local cable that is replugged while both loops are away rejoins") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 500mbit");
  // As with a real cable, the interfaces return with their old name and a new index.
  const auto add_cable = [&](const std::string& number) {
    bed("add " + number + " 0 1 500mbit");
    for (const std::string host : {"0", "1"}) {
      const std::string ip = "exec " + host + " ip ";
      bed(ip + "link set cable" + number + " down");
      bed(ip + "link set cable" + number + " name usb addrgenmode none");
      bed(ip + "address flush dev usb");
      bed(ip + "link set usb up");
      bed(ip + "address add fe80::1:" + host + "/64 nodad dev usb");
    }
  };
  add_cable("1");
  std::atomic<bool> listening = false;
  std::atomic<int> ready = 0;
  std::barrier away(3);
  const auto stay_away_then_wait = [&](ur::context& ctx, ur::channel& peer) -> ur::task<> {
    co_await test::eventually(ctx, [&] { return peer.lanes().size() == 2; });
    // A loop that leaves first could keep the other from finishing its handshakes.
    ++ready;
    co_await test::eventually(ctx, [&] { return ready == 2; });
    away.arrive_and_wait();
    away.arrive_and_wait();
    co_await test::eventually(ctx, [&] { return peer.lanes().at(1).recoveries > 0; });
    co_await ur::when_all(peer.send_value(0), peer.recv_value<int>());
    co_await peer.close();
  };
  const std::jthread server([&] {
    bed.enter(1);
    test::run([&](ur::context& ctx) -> ur::task<> {
      ur::listener listener = ur::listen(ctx, "0.0.0.0:7471");
      listening = true;
      ur::channel peer = co_await listener.accept();
      co_await stay_away_then_wait(ctx, peer);
    });
  });
  REQUIRE(test::becomes_true([&] { return listening.load(); }));
  const std::jthread client([&] {
    bed.enter(0);
    test::run([&](ur::context& ctx) -> ur::task<> {
      ur::channel peer = co_await ur::connect(ctx, "10.88.0.2:7471");
      co_await stay_away_then_wait(ctx, peer);
    });
  });
  away.arrive_and_wait();
  bed("exec 0 ip link delete usb");
  add_cable("2");
  away.arrive_and_wait();
}

TEST_CASE("a cable that is added later joins, and deleting the last one is a clean error") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 500mbit");
  test::traffic run(bed, with_peer_timeout(2s));
  REQUIRE(run.flows());
  bed("add 1 0 1 500mbit");
  CHECK(comes_to_carry(bed, run, 1));
  bed("delete 0");
  CHECK(run.flows());
  bed("delete 1");
  REQUIRE(run.both_end());
  REQUIRE((run.client.failure && run.server.failure));
  CHECK(run.client.failure->code() == ur::errc::peer_lost);
  CHECK(run.server.failure->code() == ur::errc::peer_lost);
  CHECK(std::string(run.client.failure->what()).find("server (10.88.0.2:7471)") !=
        std::string::npos);
}

TEST_CASE("one packet in a hundred may be lost") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 500mbit 500mbit");
  for (const std::string host : {"0", "1"}) {
    bed("exec " + host +
        " nft 'add table inet loss; add chain inet loss in { type filter hook input priority 0; };"
        "add rule inet loss in numgen inc mod 100 0 counter drop'");
  }
  test::traffic run(bed);
  CHECK(test::becomes_true(
      [&] { return std::ranges::min(sent_during(bed, run, 15)) > real_traffic; }));
  CHECK(bed("exec 1 nft list table inet loss").find("packets 0 ") == std::string::npos);
  run.finish();
}

TEST_CASE("with 4 KiB socket buffers and 64 senders, frames never interleave") {
  if (!test::hosts::available()) return;
  const test::hosts bed("hosts 1");
  bed("exec 0 sh -c 'for way in r w; do echo 4096 4096 4096 >/proc/sys/net/ipv4/tcp_${way}mem; "
      "done'");
  bed("exec 0 ip link set lo mtu 1500");
  static constexpr auto size_of = [](std::uint32_t sender, std::uint32_t round) {
    return (sender * 131) + (round * 3001);
  };
  static constexpr auto send = [](ur::channel& peer, std::uint32_t sender) -> ur::task<> {
    for (std::uint32_t round = 0; round < 3; ++round) {
      std::vector<std::uint32_t> message(size_of(sender, round));
      test::fill(message, sender + round);
      co_await peer.send(message, ur::tag{sender});
    }
  };
  static constexpr auto receive = [](ur::channel& peer, std::uint32_t sender) -> ur::task<> {
    for (std::uint32_t round = 0; round < 3; ++round) {
      std::vector<std::uint32_t> message(size_of(sender, round));
      co_await peer.recv(message, ur::tag{sender});
      CHECK(test::holds(message, sender + round));
    }
  };
  const std::jthread inside([&] {
    bed.enter(0);
    test::run([](ur::context& ctx) -> ur::task<> {
      test::channel_pair ends = co_await test::connect_pair(ctx, test::one_tcp_lane());
      std::vector<ur::task<>> all;
      for (std::uint32_t sender = 0; sender < 64; ++sender) {
        all.push_back(send(ends.client, sender));
        all.push_back(receive(ends.server, sender));
      }
      co_await ur::when_all(std::move(all));

      const auto reset = [&]() -> ur::task<> {
        co_await ctx.sleep(0ms);
        ends.server.reset();
      };
      co_await ur::when_all(test::fails(send(ends.client, 63), ur::errc::peer_lost), reset());
    });
  });
}

TEST_CASE("bytes that a muted cable held back never overwrite newer ones") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 100mbit/32kb");
  constexpr std::size_t count = 1'000'000;
  std::atomic<bool> listening = false;
  const std::jthread target([&] {
    bed.enter(1);
    test::run([&](ur::context& ctx) -> ur::task<> {
      ur::listener listener = ur::listen(ctx, "0.0.0.0:7471");
      listening = true;
      ur::channel peer = co_await listener.accept();
      auto shared = ctx.allocate<std::uint32_t>(count);
      test::fill(shared, 1);
      const auto grant = peer.expose(shared, ur::access::read_write);
      co_await peer.send_value(grant.remote());
      co_await test::fails(peer.recv_value<int>(), ur::errc::closed);
      CHECK(test::holds(shared, 4));
    });
  });
  REQUIRE(test::becomes_true([&] { return listening.load(); }));
  const std::jthread initiator([&] {
    bed.enter(0);
    test::run([&](ur::context& ctx) -> ur::task<> {
      ur::channel peer = co_await ur::connect(ctx, "10.88.0.2:7471");
      const auto far = co_await peer.recv_value<ur::remote<std::uint32_t>>();
      auto local = ctx.allocate<std::uint32_t>(count);
      bed("mute 0 0");
      co_await test::fails(ur::with_timeout(peer.read(local, far), 30ms), ur::errc::timed_out,
                           "read from");
      test::fill(local, 2);
      bed("plug 0");
      std::array<std::uint32_t, 1> first{};
      co_await peer.read(first, far);
      CHECK((test::holds(first, 1) && test::holds(local, 2)));

      bed("mute 0 1");
      co_await test::fails(ur::with_timeout(peer.write(local, far), 30ms), ur::errc::timed_out,
                           "write to");
      test::fill(local, 4);
      bed("plug 0");
      co_await peer.write(local, far);
      co_await ctx.sleep(500ms);
      co_await peer.close();
    });
  });
}

TEST_CASE("local_addresses lists each cable's address with its prefix, and not the loopback's") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up open open");
  std::vector<ur::local_address> found;
  std::jthread([&] {
    bed.enter(1);
    found = ur::local_addresses();
  }).join();
  std::erase_if(found, [](const ur::local_address& each) { return each.host.size() != 4; });
  REQUIRE(found.size() == 2);
  CHECK(found[0].interface == "cable0");
  CHECK((found[0].host == std::vector<std::uint8_t>{10, 88, 0, 2}));
  CHECK(found[0].prefix == 30);
}
