#include <linux/capability.h>
#include <sys/syscall.h>

#include "channel/wiring.hpp"

namespace {

/// Two ports on each of hosts 0 and 1, all on 192.0.2.0/24 and on a switch in host 2.
void put_on_one_switch(const test::hosts& bed, bool with_ipv6) {
  test::set_on_both(bed, "ipv4.conf.all.rp_filter=2");
  test::ip(bed, 2, "link add switch up type bridge");
  for (const int host : {0, 1}) {
    for (const int port : {0, 1}) {
      using ur::detail::concat;
      const std::string name = concat("eth", port);
      test::ip(bed, 2,
               concat("link add port", host, port, " up master switch type veth peer name ", name,
                      " netns ", bed.name_of(host)));
      const std::string scoped = concat("address add fe80::1", host, port, "/64 nodad dev ", name);
      test::ip(bed, host,
               concat("link set ", name, " addrgenmode none; address add 192.0.2.1", host, port,
                      "/24 dev ", name, "; link set ", name, " up; ", with_ipv6 ? scoped : ""));
    }
  }
}

/// Takes from the calling thread, and those that it starts, the right to bind a socket twice.
void drop_net_raw() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> sets{};
  CHECK(::syscall(SYS_capget, &header, sets.data()) == 0);
  sets[0].effective &= ~(1U << CAP_NET_RAW);
  CHECK(::syscall(SYS_capset, &header, sets.data()) == 0);
}

/// How many TCP connections host 0 has tried to make.
std::string connections_tried(const test::hosts& bed) {
  return bed("exec 0 awk '/^Tcp: [0-9]/ { print $6 }' /proc/net/snmp");
}

/// Whether host 0 comes to make no connection for longer than the longest pause of a likely route.
bool stops_dialling(const test::hosts& bed) {
  const auto stays_still = [&] {
    const std::string before = connections_tried(bed);
    std::this_thread::sleep_for(1500ms);
    return connections_tried(bed) == before;
  };
  return test::becomes_true(stays_still, 20s);
}

}  // namespace

TEST_CASE("cables need no subnet of their own, and no IPv6") {
  if (!test::hosts::available()) return;
  // The addresses of hosts 0 and 1 on one cable, and then on the other, which is the one dialled.
  using addressing = std::array<std::string, 4>;
  for (const addressing& each : {
           addressing{"192.0.2.10/24", "192.0.2.11/24", "192.0.2.14/24", "192.0.2.15/24"},
           addressing{"192.0.2.1/24", "192.0.2.2/24", "192.0.2.1/24", "192.0.2.2/24"},
           addressing{"169.254.1.1/16", "169.254.1.2/16", "169.254.2.1/16", "169.254.2.2/16"},
           addressing{"10.9.0.1 peer 10.9.0.2/32", "10.9.0.2 peer 10.9.0.1/32",
                      "10.9.1.1 peer 10.9.1.2/32", "10.9.1.2 peer 10.9.1.1/32"},
       }) {
    CAPTURE(each[2]);
    const test::hosts bed("hosts 2");
    test::set_on_both(bed, "ipv4.conf.all.rp_filter=2");
    test::plug_in(bed, {"usb0", each[0]}, {"usb0", each[1]});
    test::plug_in(bed, {"usb1", each[2]}, {"usb1", each[3]});
    test::traffic run(bed, {each[3].substr(0, each[3].find_first_of("/ ")) + ":7471", ""});
    CHECK(test::comes_to_join(run, "usb0", "usb0"));
    CHECK(test::comes_to_join(run, "usb1", "usb1"));
    CHECK(test::becomes_true([&] { return test::lanes_up(run) == 2; }));
    run.finish();
  }
}

TEST_CASE("cables on one subnet may be listed in different orders, come late, and be pulled") {
  if (!test::hosts::available()) return;
  const test::hosts bed("hosts 2");
  test::set_on_both(bed, "ipv4.conf.all.rp_filter=2");
  test::plug_in(bed, {"usb0", "192.0.2.10/24"}, {"usb0", "192.0.2.11/24"});
  // A port that leads elsewhere, and that the next cable's near end would be paired with first.
  test::ip(
      bed, 1,
      test::add_veth("other", "away") + "; link set other up; address add 192.0.2.13/24 dev other");
  test::traffic run(bed, {"192.0.2.11:7471", ""});
  REQUIRE(run.flows(1));
  test::plug_in(bed, {"usb1", "192.0.2.14/24"}, {"usb1", "192.0.2.15/24"});
  CHECK(test::comes_to_join(run, "usb1", "usb1"));
  test::ip(bed, 0, "link set usb0 down");
  CHECK(run.flows());
  test::ip(bed, 0, "link set usb0 up");
  CHECK(test::comes_to_join(run, "usb0", "usb0"));
  run.finish();
}

TEST_CASE("link-local cables need no privilege") {
  if (!test::hosts::available()) return;
  const test::hosts bed("hosts 2");
  test::set_on_both(bed, "ipv4.conf.all.rp_filter=2");
  test::plug_in(bed, {"usb0", "169.254.1.1/16"}, {"usb0", "169.254.1.2/16"});
  test::plug_in(bed, {"usb1", "169.254.2.1/16"}, {"usb1", "169.254.2.2/16"});
  test::plug_in(bed, {"usb2", "fe80::a/64 nodad"}, {"usb2", "fe80::b/64 nodad"});
  std::optional<test::traffic> run;
  std::jthread([&] {
    drop_net_raw();
    run.emplace(bed, test::meeting("169.254.1.2:7471", ""));
  }).join();
  for (const char* name : {"usb0", "usb1", "usb2"}) CHECK(test::comes_to_join(*run, name, name));
  run->finish();
}

TEST_CASE("two ports on one switch are both used, with IPv6 or with arp_ignore") {
  if (!test::hosts::available()) return;
  for (const bool with_ipv6 : {true, false}) {
    CAPTURE(with_ipv6);
    const test::hosts bed("hosts 3");
    if (!with_ipv6) test::set_on_both(bed, "ipv4.conf.all.arp_ignore=1");
    put_on_one_switch(bed, with_ipv6);
    test::traffic run(bed, {"192.0.2.110:7471", ""});
    CHECK(test::comes_to_join(run, "eth0", "eth0"));
    CHECK(test::comes_to_join(run, "eth1", "eth1"));
    CHECK(run.lanes().size() == 2);
    run.finish();
  }
}

TEST_CASE("a caller from beyond a router reaches a port that has no default route") {
  if (!test::hosts::available()) return;
  const test::hosts bed("hosts 3");
  test::set_on_both(bed, "ipv4.conf.all.arp_ignore=1");
  test::set_on_both(bed, "ipv4.conf.all.arp_announce=2");
  put_on_one_switch(bed, false);
  test::ip(
      bed, 0,
      "address add 198.51.100.7/32 dev lo; route add 192.0.2.111/32 dev eth1 src 198.51.100.7");
  test::ip(bed, 1, "route add default via 192.0.2.100 dev eth0");
  test::traffic run(bed, {"192.0.2.111:7471", ""});
  CHECK(run.flows());
  CHECK(test::comes_to_join(run, "eth1", "eth1"));
  run.finish();
}

TEST_CASE("where only arp_ignore can help, a lane stays up, with one warning and no redialling") {
  if (!test::hosts::available()) return;
  const test::hosts bed("hosts 3");
  put_on_one_switch(bed, false);
  // The channel is opened over another cable, which then goes.
  bed("add 0 0 1 100mbit");
  test::log_capture logged;
  test::traffic run(bed, test::patient_meeting());
  CHECK(test::becomes_true([&] { return logged.count("arp_ignore=1") > 0; }));
  REQUIRE(run.flows(1));  // The warning comes during `connect`, which needs that cable to the end.
  bed("delete 0");
  CHECK(run.flows());
  CHECK(stops_dialling(bed));
  CHECK(run.flows());
  run.finish();
  CHECK(logged.count("arp_ignore=1") == 1);
}

TEST_CASE("where only rp_filter can help, there is one warning and no redialling") {
  if (!test::hosts::available()) return;
  const test::hosts bed("hosts 2");
  test::set_on_both(bed, "ipv4.conf.default.rp_filter=1");
  test::plug_in(bed, {"usb0", "192.0.2.10/24"}, {"usb0", "192.0.2.11/24"});
  test::plug_in(bed, {"usb1", "192.0.2.14/24"}, {"usb1", "192.0.2.15/24"});
  test::log_capture logged;
  test::traffic run(bed, {"192.0.2.11:7471", ""});
  CHECK(test::becomes_true([&] { return logged.count("rp_filter=2") > 0; }));
  CHECK(stops_dialling(bed));
  run.finish();
  CHECK(logged.count("usb1 cannot be used") == 1);
}

TEST_CASE("a cable that was taken for a filtered one joins when its link changes") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 100mbit");
  test::set_on_both(bed, "ipv4.conf.default.rp_filter=1");
  test::plug_in(bed, {"usb0", "192.0.2.10/24"}, {"usb0", "192.0.2.11/24"});
  test::plug_in(bed, {"usb1", "192.0.2.14/24"}, {"usb1", "192.0.2.15/24"});
  // Like a port without a carrier, it keeps its address and reaches nobody.
  test::ip(bed, 0, "link set usb0 arp off");
  test::traffic run(bed);
  REQUIRE(run.flows(1));
  CHECK(stops_dialling(bed));
  test::ip(bed, 0, "link set usb0 arp on");
  CHECK(test::comes_to_join(run, "usb0", "usb0"));
  run.finish();
}

TEST_CASE("a listener on a shared subnet keeps its port to itself, and a closed port refuses") {
  if (!test::hosts::available()) return;
  const test::hosts bed("hosts 2");
  test::set_on_both(bed, "ipv4.conf.all.rp_filter=2");
  test::plug_in(bed, {"usb0", "169.254.1.1/16"}, {"usb0", "169.254.1.2/16"});
  test::plug_in(bed, {"usb1", "169.254.2.1/16"}, {"usb1", "169.254.2.2/16"});
  const std::jthread inside([&] {
    bed.enter(0);
    test::run([](ur::context& ctx) -> ur::task<> {
      ur::listener listening = ur::listen(ctx, "0.0.0.0:7471");
      CHECK_THROWS_AS(ur::listen(ctx, "0.0.0.0:7471"), ur::error);
      listening.close();
      CHECK_NOTHROW(ur::listen(ctx, "169.254.2.1:7471"));
      co_await test::fails(ur::connect(ctx, "169.254.2.2:7471"), ur::errc::connection_refused);
    });
  });
}
