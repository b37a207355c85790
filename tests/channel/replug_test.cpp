#include "channel/wiring.hpp"

namespace {

/// Cable `number` has the subnet 10.88.NUMBER.0/30, whatever its interfaces are called.
void plug_as(const test::hosts& bed, int number, const std::string& near, const std::string& far) {
  const std::string subnet = "10.88." + std::to_string(number);
  test::plug_in(bed, {near, subnet + ".1/30"}, {far, subnet + ".2/30"});
}

}  // namespace

TEST_CASE("cables may come back in another order, under other names, or only some of them") {
  if (!test::hosts::available()) return;
  const test::hosts bed("hosts 2");
  plug_as(bed, 0, "usb0", "usb0");
  plug_as(bed, 1, "usb1", "usb1");
  test::traffic run(bed, test::patient_meeting());
  REQUIRE(run.flows(1));

  test::ip(bed, 0, "link delete usb0; link delete usb1");
  plug_as(bed, 1, "usb0", "usb0");
  plug_as(bed, 0, "usb1", "usb1");
  REQUIRE(run.flows());
  CHECK(test::comes_to_join(run, "usb0", "usb0"));
  CHECK(test::comes_to_join(run, "usb1", "usb1"));

  // The cable that returns is not the one that was dialled.
  test::ip(bed, 0, "link delete usb0; link delete usb1");
  plug_as(bed, 1, "left", "right");
  CHECK(test::comes_to_join(run, "left", "right"));
  CHECK(test::becomes_true([&] { return test::lanes_up(run) == 1; }));
  CHECK(run.lane("tcp:left").recoveries == 0);
  run.finish();
}

TEST_CASE("a new cable may take the names of one that has been renamed and still works") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up open");
  test::traffic run(bed, test::patient_meeting());
  REQUIRE(run.flows(1));
  test::ip(bed, 0, test::add_veth("next", "next") + " netns " + bed.name_of(1));
  // Each host changes all at once, so that it does not see the name unused.
  for (const int host : {0, 1}) {
    test::ip(bed, host,
             ur::detail::concat("link set cable0 down; link set cable0 name cable1; "
                                "link set next name cable0; address add 10.88.1.",
                                host + 1, "/30 dev cable0; link set cable0 up"));
  }
  for (const int host : {0, 1}) test::ip(bed, host, "link set cable1 up");
  CHECK(test::becomes_true([&] { return bed.bytes_sent(0).at(0) > 2'000'000; }));
  CHECK(test::comes_to_join(run, "cable1", "cable1"));
  run.finish();
}

TEST_CASE("a cable that the peer has reported as gone may return as the only one, renamed") {
  if (!test::hosts::available()) return;
  const test::hosts bed("hosts 2");
  plug_as(bed, 0, "usb0", "usb0");
  plug_as(bed, 1, "usb1", "usb1");
  test::traffic run(bed, test::patient_meeting());
  REQUIRE(run.flows(1));
  test::ip(bed, 0, "link delete usb1");
  // A third cable can join only after the peer's new list has arrived.
  plug_as(bed, 2, "usb2", "usb2");
  REQUIRE(test::comes_to_join(run, "usb2", "usb2"));
  test::ip(bed, 0, "link delete usb0; link delete usb2");
  plug_as(bed, 1, "usb0", "usb0");
  CHECK(run.flows());
  run.finish();
}

TEST_CASE("cables that have changed places at one end are joined by their link-local addresses") {
  if (!test::hosts::available()) return;
  const test::hosts bed("hosts 2");
  const auto plug_both = [&](bool crossed) {
    test::plug_in(bed, {"usb0", "fe80::a0/64 nodad"},
                  crossed ? test::port{"usb1", "fe80::b1/64 nodad"}
                          : test::port{"usb0", "fe80::b0/64 nodad"});
    test::plug_in(bed, {"usb1", "fe80::a1/64 nodad"},
                  crossed ? test::port{"usb0", "fe80::b0/64 nodad"}
                          : test::port{"usb1", "fe80::b1/64 nodad"});
    test::ip(bed, 0, "address add 10.88.0.1/30 dev usb0; address add 10.88.1.1/30 dev usb1");
    test::ip(bed, 1, "address add 10.88.0.2/30 dev usb0; address add 10.88.1.2/30 dev usb1");
  };
  plug_both(false);
  test::traffic run(bed, test::patient_meeting());
  REQUIRE(run.flows(1));
  test::ip(bed, 0, "link delete usb0; link delete usb1");
  plug_both(true);
  CHECK(test::comes_to_join(run, "usb0", "usb1"));
  CHECK(test::comes_to_join(run, "usb1", "usb0"));
  run.finish();
}

TEST_CASE("when no lane is left, the dialled address is tried wherever it is now routed") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 500mbit");
  test::traffic run(bed, test::patient_meeting());
  REQUIRE(run.flows(1));
  bed("delete 0");
  bed("add 1 0 1 500mbit");
  test::ip(bed, 1, "address add 10.88.0.2/32 dev lo");
  test::ip(bed, 0, "route add default via 10.88.1.2");
  CHECK(run.flows());
  CHECK(test::comes_to_join(run, "cable1", "cable1"));
  run.finish();
}

TEST_CASE("an interface that returns under its old name gets a new heartbeat connection") {
  if (!test::hosts::available()) return;
  const test::hosts bed("hosts 2");
  plug_as(bed, 0, "usb0", "usb0");
  test::traffic run(bed, test::patient_meeting());
  REQUIRE(run.flows(1));
  for (const std::string name : {"usb1", "usb1", "other", "usb1"}) {
    plug_as(bed, 1, name, name);
    // The connections of a deleted interface stay for the peer timeout, but no name matches them.
    const auto has_lane_and_heartbeat = [&] {
      const std::string found = bed("exec 0 ss --no-header --tcp state established dev " + name);
      return std::ranges::count(found, '\n') == 2;
    };
    REQUIRE(test::becomes_true(has_lane_and_heartbeat));
    test::ip(bed, 0, "link delete " + name);
  }
  run.finish();
}

TEST_CASE("cables that go and return leave no heartbeat connections behind") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 1gbit 1gbit 1gbit");
  test::traffic run(bed, test::patient_meeting());
  const auto has_three_lanes = [&] { return test::lanes_up(run) == 3; };
  // While both are out, the link-local address at the far end of one is tried from the other.
  for (int turn = 0; turn < 3; ++turn) {
    REQUIRE(test::becomes_true(has_three_lanes));
    bed("mute 1");
    bed("pull 2");
    std::this_thread::sleep_for(1500ms);
    bed("plug 1");
    bed("plug 2");
  }
  REQUIRE(test::becomes_true(has_three_lanes));
  // A lane and a heartbeat connection on each cable, and the standby.
  CHECK(test::becomes_true([&] {
    return std::ranges::count(bed("exec 0 ss --no-header --tcp state established"), '\n') <= 7;
  }));
  run.finish();
}
