#include "verbs/rig.hpp"

namespace {

ur::verbs::device_info first_port(const model::cable_plan& plan) {
  const model::fabric fabric(plan);
  return ur::verbs::device::list().at(0);
}

ur::verbs::device_info port_with_gids(const std::vector<model::gid_row>& rows) {
  return first_port({.kind = model::family::roce, .a = {.host = 0, .gids = rows}});
}

}  // namespace

MODEL_TEST("the list tells USB4 rails from other cards, and leaves none open") {
  fabric.add_cable({.rails = 2});
  fabric.add_cable({.kind = model::family::roce, .b = {.host = 1, .mtu = IBV_MTU_1024}});
  const std::vector<ur::verbs::device_info> ports = ur::verbs::device::list();
  std::string names;
  for (const ur::verbs::device_info& port : ports) names += port.name + (port.usb4 ? "* " : " ");
  CHECK(names == "card2 card3 usb4_rdma0* usb4_rdma1* usb4_rdma5* usb4_rdma6* ");
  CHECK(ports[1].active);
  CHECK(ports[1].mtu == 1024);
  CHECK(ports[1].node == ur::numa_node{1});
  CHECK(ports[1].gid == "::ffff:10.99.1.2");
  CHECK(ports[1].problem.empty());
  CHECK(fabric.live().contexts == 0);
  co_return;
}

TEST_CASE("the GID chosen is the best in the table wherever it stands") {
  constexpr ibv_gid_type v1 = IBV_GID_TYPE_ROCE_V1;
  CHECK(port_with_gids({{"fe80::1", v1}, {"fe80::1"}, {"::ffff:10.0.0.1", v1}, {"::ffff:10.0.0.1"}})
            .gid_index == 3);
  CHECK(port_with_gids({{""}, {"fe80::1"}, {""}, {""}, {"fd00::1"}}).gid_index == 4);
  CHECK(port_with_gids({{"fe80::1", v1}, {"fe80::1"}}).gid_index == 1);
  CHECK(port_with_gids({{""}, {"fe80::1", v1}}).gid_index == 1);
}

TEST_CASE("a port that cannot be used says why") {
  const std::vector<model::gid_row> none;
  CHECK(first_port({.a = {.host = 0, .gids = none}}).problem.find("roce_netdev") !=
        std::string::npos);
  CHECK(first_port({.apple_mode = true}).problem.find("Apple mode") != std::string::npos);
}

MODEL_TEST("opening a device passes over ports that are down, or says what there is") {
  test::throws([&] { return ur::verbs::device(ctx); }, ur::errc::device_error, "no usable");
  fabric.add_cable({});
  fabric.pull(0);
  test::throws([&] { return ur::verbs::device(ctx); }, ur::errc::device_error,
               "usb4_rdma0: the port is down");
  test::throws([&] { return ur::verbs::device(ctx, "mlx5_0"); }, ur::errc::device_error,
               "this machine has usb4_rdma0, usb4_rdma5");
  test::throws([&] { return ur::verbs::device(ctx, "usb4_rdma0", 2); }, ur::errc::device_error,
               "ibv_query_port 2");
  fabric.add_cable({});
  CHECK(ur::verbs::device(ctx).info().name == "usb4_rdma10");
  co_return;
}

MODEL_TEST("only a region can be exposed, and its end closes the window") {
  fabric.add_cable({});
  fabric.limit_memlock(64 << 10);
  ur::verbs::device device(ctx);
  std::vector<int> plain(4);
  test::throws([&] { return device.expose(plain, ur::access::read); }, ur::errc::invalid_argument);
  ur::region<int> memory = ctx.allocate<int>(1 << 18);
  test::throws([&] { return device.expose(std::as_const(memory), ur::access::write); },
               ur::errc::access_denied);
  test::throws([&] { return device.expose(memory, ur::access::read); }, ur::errc::limit_exceeded,
               "usb4_rdma0: cannot register 1 MiB: the memlock limit is 64 KiB");

  const ur::verbs::window<int> window = device.expose(memory.slice(8, 16), ur::access::read);
  CHECK(window.remote().size() == 16);
  CHECK(fabric.live().registrations == 1);
  memory = {};
  CHECK(fabric.live().registrations == 0);
  co_return;
}

GUEST_TEST("soft-RoCE ports are listed with their interface and address") {
  const std::vector<ur::verbs::device_info> ports = ur::verbs::device::list();
  REQUIRE(ports.size() == 4);
  CHECK(ports[1].name == "rxe1");
  CHECK(ports[1].netdev == "l0b");
  CHECK(ports[1].gid == "::ffff:10.77.0.2");
  CHECK(ports[1].mtu == 4096);
  CHECK(ports[1].active);
  CHECK_FALSE(ports[1].usb4);
  co_return;
}
