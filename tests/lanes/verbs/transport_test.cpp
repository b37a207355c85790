#include <set>

#include <usbrdma/channel/detail/lane_table.hpp>

#include "lanes/verbs/lanes.hpp"

namespace {

using gid_rows = std::vector<model::gid_row>;

/// The pairings from host 0 to `host`, with a question mark on those that are not likely.
std::string pairings_text(ur::context& ctx, const model::fabric& fabric, int host = 1,
                          std::span<const ur::detail::pairing> wires = {}) {
  const auto here = test::endpoints_named(ctx, fabric.devices_of(0));
  const auto there = test::endpoints_named(ctx, fabric.devices_of(host));
  std::string text;
  for (const ur::detail::pairing& each : test::verbs_of(ctx).pair(here, there, wires)) {
    text += each.local.name + "-" + each.remote.name + (each.likely ? " " : "? ");
  }
  return text;
}

ur::task<test::verbs_ends> shake_last_cable(ur::context& ctx, const model::fabric& fabric) {
  return test::shake_hands(ctx, fabric.devices_of(0).back(), fabric.devices_of(1).back());
}

model::cable_plan roce_with(const gid_rows& near, const gid_rows& far) {
  return {
      .kind = model::family::roce, .a = {.host = 0, .gids = near}, .b = {.host = 1, .gids = far}};
}

void check_both_failed(const test::verbs_ends& ends, const std::string& words) {
  for (const test::verbs_half* half : {&ends.near, &ends.far}) {
    INFO(half->failure);
    CHECK(half->lane == nullptr);
    CHECK(half->failure.find(words) != std::string::npos);
  }
}

}  // namespace

MODEL_TEST("USB4 rails pair with those of their own cable, whatever the order of the ports") {
  fabric.add_cable({.rails = 2, .b = {.host = 2}});
  fabric.add_cable({.rails = 2});
  fabric.add_cable({.rails = 1});
  CHECK(pairings_text(ctx, fabric) ==
        "usb4_rdma10-usb4_rdma15 usb4_rdma11-usb4_rdma16 usb4_rdma20-usb4_rdma25 ");
  CHECK(pairings_text(ctx, fabric, 2) == "usb4_rdma0-usb4_rdma5 usb4_rdma1-usb4_rdma6 ");
  CHECK(pairings_text(ctx, fabric, 0).empty());
  CHECK(test::endpoints_named(ctx, {"usb4_rdma11"}).at(0).wire == "thunderbolt2");
  co_return;
}

MODEL_TEST("thunderbolt-net tells apart cables whose controllers share a unique_id") {
  fabric.add_cable({.shared_unique_id = true});
  fabric.add_cable({.shared_unique_id = true});
  fabric.rediscover(0, 1);
  CHECK(pairings_text(ctx, fabric) == "usb4_rdma0-usb4_rdma15 usb4_rdma10-usb4_rdma5 ");
  ur::detail::pairing wire;
  wire.local.name = "thunderbolt2";
  wire.remote.name = "thunderbolt3";
  CHECK(pairings_text(ctx, fabric, 1, std::span(&wire, 1)) ==
        "usb4_rdma10-usb4_rdma15 usb4_rdma0-usb4_rdma5 ");
  co_return;
}

MODEL_TEST("TCP over IPoIB is the spare of its InfiniBand port") {
  fabric.add_cable({.kind = model::family::infiniband});
  ur::detail::lane_table lanes;
  lanes.record_for(test::pairing_of(ctx, "card0", "card1")).proven = true;
  for (const std::string interface : {"ib0", "ib0.8001", "ib0d1"}) {
    const ur::detail::endpoint end{ur::lane_kind::tcp, interface, 0, interface, {}};
    ur::detail::lane_record& tcp = lanes.record_for({end, end});
    tcp.proven = true;
    CHECK((lanes.state_for(tcp) == ur::lane_state::spare) == (interface != "ib0d1"));
  }
  co_return;
}

MODEL_TEST("RoCE ports pair by subnet, and link-local addresses are only worth a try") {
  fabric.add_cable({.kind = model::family::roce});
  fabric.add_cable({.kind = model::family::roce});
  CHECK(pairings_text(ctx, fabric) == "card0-card1 card2-card3 card0-card3? card2-card1? ");
  co_return;
}

// Scenario 8.
MODEL_TEST("ports that share no link are not tried, and the reason lists their GIDs") {
  fabric.add_cable(roce_with({{"::ffff:10.1.0.1"}}, {{"::ffff:10.2.0.1"}, {"fe80::2"}}));
  CHECK(pairings_text(ctx, fabric).empty());
  CHECK(
      test::verbs_of(ctx).no_pairing_reason().find(
          "Here: card0 has ::ffff:10.1.0.1 (RoCE v2). There: card1 has ::ffff:10.2.0.1 (RoCE v2), "
          "fe80::2 (RoCE v2)") != std::string::npos);
  const test::verbs_ends ends = co_await shake_last_cable(ctx, fabric);
  check_both_failed(ends, "is on a link with");
}

MODEL_TEST("a device in Apple mode is not offered, and the survey says why") {
  fabric.add_cable({.apple_mode = true});
  const ur::detail::survey_result found = test::verbs_of(ctx).survey();
  CHECK(found.endpoints.empty());
  CHECK(found.faults.at(0).problem.starts_with("the driver is in Apple"));
  co_return;
}

// Scenario 8.
MODEL_TEST("a lane opens with no settings on every sort of GID table") {
  constexpr ibv_gid_type v1 = IBV_GID_TYPE_ROCE_V1;
  std::vector<model::cable_plan> plans;
  plans.push_back(roce_with({{"fe80::1"}}, {{"fe80::2"}}));
  plans.push_back(roce_with({{""}, {""}, {"::ffff:10.0.0.1"}}, {{"::ffff:10.0.0.2"}}));
  plans.push_back(roce_with({{"::ffff:10.0.0.1", v1}, {"::ffff:10.0.0.1"}}, {{"::ffff:10.0.0.2"}}));
  plans.push_back(roce_with({{"fe80::1", v1}, {"fe80::1"}}, {{"fe80::2", v1}}));
  plans.push_back(
      roce_with({{"::ffff:10.5.0.1"}, {"fd00::1"}}, {{"fd00::2"}, {"::ffff:10.6.0.2"}}));
  plans.push_back({.kind = model::family::infiniband});
  for (const model::cable_plan& plan : plans) {
    const int cable = fabric.add_cable(plan);
    const test::verbs_ends ends = co_await shake_last_cable(ctx, fabric);
    INFO("cable ", cable, ": ", ends.near.failure);
    CHECK(ends.opened());
  }
}

// Scenario 9.
MODEL_TEST("a lane uses the smaller MTU, and is refused where the path drops full packets") {
  fabric.add_cable({.kind = model::family::roce, .b = {.host = 1, .mtu = IBV_MTU_1024}});
  const test::verbs_ends unequal = co_await shake_last_cable(ctx, fabric);
  CHECK(unequal.opened());

  fabric.add_cable({.kind = model::family::roce, .largest_packet = 2048});
  const test::verbs_ends narrow = co_await shake_last_cable(ctx, fabric);
  check_both_failed(narrow, "with MTU 4096 failed");
}

MODEL_TEST("a cable that leads to another host gives no lane") {
  fabric.add_cable({.b = {.host = 2}});
  fabric.add_cable({.a = {.host = 3}});
  const test::verbs_ends ends = co_await shake_last_cable(ctx, fabric);
  check_both_failed(ends, "does not answer");
}

// Scenario 18.
MODEL_TEST("the handshake finds out which operations a device has") {
  for (const auto offers :
       std::array{model::features::all, model::features::no_read, model::features::send_only}) {
    fabric.add_cable({.kind = model::family::roce, .offers = offers});
    const test::verbs_ends ends = co_await shake_last_cable(ctx, fabric);
    REQUIRE(ends.opened());
    const ur::detail::lane_traits traits = ends.far.lane->traits();
    CHECK(traits.direct_reads == (offers == model::features::all));
    CHECK((traits.max_direct != 0) == (offers != model::features::send_only));
  }
}

// Scenario 13.
MODEL_TEST("whichever set-up call fails, both sides name it and nothing is leaked") {
  fabric.add_cable({.kind = model::family::roce});
  const ur::detail::pairing cable = test::pairing_of(ctx, "card0", "card1");
  const test::log_capture quiet;
  for (int host = 0; host < 2; ++host) {
    std::set<std::string> calls;
    for (std::uint64_t nth = 1;; ++nth) {
      fabric.fail_setup_call(host, nth);
      test::verbs_ends ends = co_await test::shake_hands(ctx, cable);
      const std::optional<std::string> call = fabric.struck();
      fabric.fail_setup_call(host, 0);
      if (!call) break;
      calls.insert(*call);
      if (ends.opened()) {  // Only the page for trying WRITE can be done without.
        CHECK(call == "ibv_reg_mr");
        CHECK(ends.near.lane->traits().max_direct == 0);
      } else {
        check_both_failed(ends, *call == "ibv_reg_mr" ? "cannot register" : *call);
      }
      ends = {};
      co_await test::eventually(ctx, [&] { return fabric.live() == model::live_objects{}; });
    }
    CHECK(calls.size() == 10);
  }
}

MODEL_TEST("a malformed hello is refused by the name of its field") {
  fabric.add_cable({});
  const ur::detail::pairing cable = test::pairing_of(ctx, "usb4_rdma0", "usb4_rdma5");
  ur::detail::verbs_hello good;
  good.address = {.queue_pair_number = 9, .mtu = 4096};
  good.slots = {8, 4096};
  good.max_message = 1 << 20;
  const auto text_of = [&](auto spoil) {
    ur::detail::verbs_hello hello = good;
    spoil(hello);
    ur::detail::record_writer record;
    hello.write(record);
    return record.data();
  };
  const std::string whole = text_of([](auto&) {});
  const std::vector<std::pair<std::string, std::string>> cases{
      {text_of([](auto& hello) { hello.address.mtu = 0; }), "'mtu'"},
      {text_of([](auto& hello) { hello.slots.slots = 2; }), "'slots'"},
      {text_of([](auto& hello) { hello.slots.slot_size = 1 << 30; }), "'slot size'"},
      {text_of([](auto& hello) { hello.port.gids.resize(17); }), "'gid count'"},
      {whole.substr(0, whole.size() - 1), "'gid variant' is cut short"},
      {whole.substr(0, whole.size() - 14), "'scratch key' is cut short"},
      {whole.substr(0, whole.size() - 13), "no GID"},  // As the first release writes it.
      {"\2" + whole.substr(1), "version 2"},
      {whole, "no GID"}};
  for (const auto& each : cases) {
    test::socket_pair sockets = co_await test::socket_pair::open(ctx);
    const ur::detail::record_socket liar(test::socket_pair::inner(sockets.far));
    ur::detail::record_writer record;
    for (const char letter : each.first) record.put(letter);
    co_await liar.send(record);
    const test::verbs_half half =
        co_await test::run_half(ctx, test::socket_pair::inner(sockets.near), cable, false);
    INFO(half.failure);
    CHECK(half.failure.find(each.second) != std::string::npos);
  }
}

MODEL_TEST("a handshake that is stopped at any point leaves nothing behind") {
  fabric.add_cable({});
  const ur::detail::pairing cable = test::pairing_of(ctx, "usb4_rdma0", "usb4_rdma5");
  const auto passes = [&](int count) -> ur::task<> {
    for (int i = 0; i < count; ++i) co_await ctx.sleep(0ms);
  };
  // On a busy machine it takes more passes to get as far as a queue pair.
  for (int count = 1; count < (fabric.calls(0).queue_pairs > 0 ? 30 : 3000); ++count) {
    co_await ur::when_any(ur::attempt(test::shake_hands(ctx, cable)), passes(count));
    co_await test::eventually(ctx, [&] { return fabric.live() == model::live_objects{}; });
  }
  CHECK(fabric.calls(0).queue_pairs > 0);
}

// Scenario 15.
MODEL_TEST("at a memlock limit of 64 KiB one lane opens, and the next states what it needs") {
  fabric.add_cable({.rails = 2});
  fabric.limit_memlock(64 << 10);
  const test::verbs_ends first = co_await test::shake_hands(ctx, "usb4_rdma0", "usb4_rdma5");
  CHECK(first.opened());
  const test::verbs_ends second = co_await shake_last_cable(ctx, fabric);
  check_both_failed(second, "needs 48 KiB more of locked memory, and the memlock limit of 64 KiB");
}

GUEST_TEST("soft-RoCE ports on different cables are told apart by the probe") {
  const std::vector<std::string> here{"rxe0", "rxe2"};
  const std::vector<std::string> there{"rxe3", "rxe1"};
  const std::vector<ur::detail::pairing> pairings = test::verbs_of(ctx).pair(
      test::endpoints_named(ctx, here), test::endpoints_named(ctx, there), {});
  REQUIRE(pairings.size() == 4);
  CHECK(
      (pairings[0].likely && pairings[0].local.wire == "l0a" && pairings[0].remote.wire == "l0b"));
  CHECK(
      (pairings[1].likely && pairings[1].local.wire == "l1a" && pairings[1].remote.wire == "l1b"));
  REQUIRE_FALSE(pairings[2].likely);
  const test::verbs_ends right = co_await test::shake_hands(ctx, pairings[0]);
  CHECK(right.opened());
  const test::verbs_ends wrong = co_await test::shake_hands(ctx, pairings[2]);
  check_both_failed(wrong, "fe80::");
}
