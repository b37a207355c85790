#include <poll.h>

#include <usbrdma/channel/detail/setup/mtu_search.hpp>

#include "channel/faults.hpp"
#include "channel/wiring.hpp"

namespace {

/// Drops, with no ICMP error, the packets that reach `host` and match `rule`.
void drop_at(const test::hosts& bed, int host, const std::string& rule) {
  bed(ur::detail::concat("exec ", host,
                         " nft 'add table inet hole; add chain inet hole in { type filter hook "
                         "input priority 0; }; add rule inet hole in ",
                         rule, " drop'"));
}

/// The kernel starts to count a connection's bytes with the first rule that asks for them. It may
/// never count those of a connection that sends while that rule is being added.
void count_bytes_at(const test::hosts& bed, int host) {
  drop_at(bed, host, "ct bytes gt 1000000000000");
}

/// A virtual cable would carry many packets as one.
void send_packets_singly(const test::hosts& bed) {
  for (const int host : {0, 1}) test::ip(bed, host, "link set cable0 gso_max_segs 1");
}

test::meeting impatient_meeting() { return test::with_peer_timeout({"10.88.0.2:7471", ""}, 3s); }

void check_names_mtu(const test::traffic::end& side, ur::errc code) {
  REQUIRE(side.failure);
  const std::string what = side.failure->what();
  INFO(what);
  CHECK(side.failure->code() == code);
  CHECK(what.find("Check the MTU") != std::string::npos);
}

/// Answers each introduction with itself, and computes for a while after so many `answers`.
void echo_with_a_pause(const std::stop_token& stop, int listening, int answers) {
  std::vector<ur::detail::descriptor> callers;
  std::vector<pollfd> watched{{listening, POLLIN, 0}};
  std::array<char, 16384> bytes{};
  while (!stop.stop_requested()) {
    if (::poll(watched.data(), watched.size(), 20) <= 0) continue;
    while (ur::detail::descriptor caller = ur::detail::try_accept(listening))
      watched.push_back({callers.emplace_back(std::move(caller)).get(), POLLIN, 0});
    for (pollfd& each : std::span(watched).subspan(1)) {
      if (each.revents == 0) continue;
      const ssize_t size = ::recv(each.fd, bytes.data(), bytes.size(), 0);
      if (size <= 0 || ::send(each.fd, bytes.data(), size, MSG_NOSIGNAL) != size) each.fd = -1;
      if (size > 0 && --answers == 0) std::this_thread::sleep_for(600ms);
    }
  }
}

/// The size that a search from host 0 finds against that peer on host 1. Zero is the full size.
unsigned size_found(const test::hosts& bed, int answers_before_pause = 1) {
  unsigned mtu = 0;
  std::jthread([&] {
    const ur::detail::tcp_way way{{}, {}, ur::detail::look_up({"10.88.0.2", 7471}, true).at(0)};
    bed.enter(1);
    const ur::detail::descriptor listening = ur::detail::listen_at(way.to);
    const std::jthread peer(echo_with_a_pause, listening.get(), answers_before_pause);
    bed.enter(0);
    test::run([&](ur::context& ctx) -> ur::task<> {
      test::channel_pair ends = co_await test::connect_pair(ctx, test::one_tcp_lane());
      ur::detail::mtu_search search(*ur::detail::internal::state(ends.client), way, way.to.port());
      const auto outcome = co_await ur::attempt(ur::with_timeout(search.run(mtu), 10s));
      CHECK(outcome.has_value());
    });
  }).join();
  return mtu;
}

}  // namespace

TEST_CASE("where large packets vanish in either direction, the largest usual size is found") {
  if (!test::hosts::available()) return;
  for (const auto& [host, most, used] : {std::tuple(1, 1500, 1500), std::tuple(0, 1492, 1400)}) {
    CAPTURE(host);
    const test::hosts bed("up 500mbit");
    send_packets_singly(bed);
    drop_at(bed, host, "meta length gt " + std::to_string(most));
    test::log_capture logged;
    test::traffic run(bed);
    CHECK(run.flows(2));
    CHECK(run.lane("tcp:cable0").recoveries == 0);
    run.finish();
    CHECK(logged.count(ur::detail::concat("using packets of ", used, " bytes")) == 1);
  }
}

TEST_CASE("a lane whose large packets start to vanish rejoins with smaller ones") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 500mbit");
  send_packets_singly(bed);
  test::traffic run(bed, test::patient_meeting());
  REQUIRE(run.flows(1));
  test::log_capture logged;
  drop_at(bed, 0, "meta length gt 1300");
  CHECK(run.flows());
  CHECK(logged.count("using packets of 1280 bytes") == 1);
  CHECK(run.lanes().size() == 1);
  run.finish();
}

TEST_CASE("neither a peer that computes nor a lost SYN misleads the search for a size") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 500mbit");
  send_packets_singly(bed);
  drop_at(bed, 1, "meta length gt 1500");
  CHECK(size_found(bed) == 1500);
  // The first SYN that asks for the smallest packets.
  drop_at(bed, 1, "tcp option maxseg size 536 quota until 100 bytes");
  CHECK(size_found(bed) == 1500);
}

TEST_CASE("a lost packet is not taken for too small an MTU") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 500mbit");
  // The first full packet of each connection is lost, which takes TCP 200 ms to mend.
  send_packets_singly(bed);
  drop_at(bed, 1, "ct original packets 3 meta length 9000");
  test::log_capture logged;
  test::traffic run(bed);
  CHECK(run.flows(1));
  run.finish();
  CHECK(logged.count("using packets") == 0);
  // The peer answers two probes and four smaller sizes, and is busy when the packet comes again.
  CHECK(size_found(bed, 6) == 0);
}

TEST_CASE("where no size passes, the error names the MTU") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 500mbit");
  send_packets_singly(bed);
  {
    test::traffic run(bed, impatient_meeting());
    REQUIRE(run.flows(1));
    for (const int host : {0, 1}) drop_at(bed, host, "meta length gt 300");
    REQUIRE(run.both_end());
    check_names_mtu(run.client, ur::errc::peer_lost);
  }
  test::meeting place = impatient_meeting();
  place.client.connect_timeout = 2s;
  const test::traffic run(bed, place);
  REQUIRE(test::becomes_true([&] { return run.client.over.load(); }));
  check_names_mtu(run.client, ur::errc::timed_out);
}

TEST_CASE("lanes that connect but deliver nothing do not keep a peer alive") {
  if (!test::hosts::available()) return;
  for (const std::string layout : {"up 500mbit", "up 500mbit 500mbit"}) {
    CAPTURE(layout);
    const test::hosts bed(layout);
    for (const int host : {0, 1}) count_bytes_at(bed, host);
    test::traffic run(bed, impatient_meeting());
    REQUIRE(run.flows(1));
    // Enough for a handshake and some pings, and for no more than one full packet.
    drop_at(bed, 1, "ct original bytes gt 12000");
    drop_at(bed, 0, "ct reply bytes gt 12000");
    REQUIRE(run.both_end());
    REQUIRE((run.client.failure && run.server.failure));
    CHECK(run.client.failure->code() == ur::errc::peer_lost);
    CHECK(run.server.failure->code() == ur::errc::peer_lost);
    const std::string both =
        ur::detail::concat(run.client.failure->what(), run.server.failure->what());
    INFO(both);
    // On a loaded machine a handshake may be resent beyond the limit, and then no lane connects.
    CHECK((both.find("deliver no data. Check the MTU") != std::string::npos ||
           both.find("no lane to it could carry data") != std::string::npos ||
           both.find("nothing was heard") != std::string::npos));
  }
}
