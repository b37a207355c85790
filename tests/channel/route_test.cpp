#include <usbrdma/channel/detail/setup/route_table.hpp>

#include "channel/wiring.hpp"

namespace {

namespace detail = ur::detail;

detail::socket_address address_at(const std::string& host, std::uint16_t port = 0) {
  return detail::look_up({host, port}, true).at(0);
}

void run_on(const test::hosts& bed, int host,
            const std::function<ur::task<>(ur::context&)>& scenario) {
  std::jthread([&] {
    bed.enter(host);
    test::run(scenario);
  }).join();
}

/// Asks for a lane as the first release does, or with a revision, and yields the far end's name.
ur::task<std::string> ask_for_lane(detail::connection& state, const detail::tcp_way& way,
                                   std::string far_name, bool with_revision) {
  detail::record_writer request;
  request.put(detail::purpose::lane).put(state.token());
  detail::write_endpoint(request, detail::control_transport::dialled_endpoint("near", 0));
  detail::write_endpoint(request, detail::control_transport::dialled_endpoint(far_name, 0));
  request.put(std::uint32_t{with_revision ? 1000U : 2000U}).put(std::uint8_t{0});
  if (with_revision) request.put(std::uint32_t{0});
  detail::shared_socket socket = co_await detail::connect_by(state.loop(), way, way.to.port(), 0);
  detail::handshake handshaker(std::move(socket), nullptr);
  detail::record_reader reply = co_await handshaker.send_request(request.data());
  reply.get<std::uint8_t>("data flag");
  co_return reply.get_text("endpoint name");
}

ur::task<> reply_to_one(detail::shared_socket listening, const detail::record_writer& reply) {
  detail::shared_socket caller = co_await detail::accept_socket(std::move(listening));
  detail::handshake handshaker(std::move(caller), nullptr);
  co_await handshaker.receive_request();
  co_await handshaker.reply(reply);
}

}  // namespace

TEST_CASE("data keeps to an interface that either side names, when the routes no longer do") {
  if (!test::hosts::available()) return;
  for (const bool by_client : {true, false}) {
    CAPTURE(by_client);
    // The addresses are routed, so the only lane on `wg0` is the one to the dialled address.
    const test::hosts bed("up 500mbit");
    test::set_on_both(bed, "ipv4.conf.all.rp_filter=2");
    test::plug_in(bed, {"wg0", "192.0.2.1/32"}, {"wg0", "192.0.2.2/32"});
    test::ip(bed, 0, "route add 192.0.2.2 dev wg0; route add default via 10.88.0.2");
    test::ip(bed, 1, "route add 192.0.2.1 dev wg0; route add default via 10.88.0.1");
    test::meeting place("192.0.2.2:7471", "");
    (by_client ? place.client : place.server).lanes = "tcp:wg0";
    place.client.peer_timeout = place.server.peer_timeout = 3s;
    test::traffic run(bed, place);
    REQUIRE(run.flows(1));
    const auto sent = [&] { return bed.bytes_sent(by_client ? 0 : 1).at(0); };
    const std::uint64_t before = sent();
    test::ip(bed, by_client ? 0 : 1, "link set wg0 down");
    test::ip(bed, by_client ? 1 : 0, "route flush dev wg0");
    // That is long enough for the lane to be lost and dialled again.
    CHECK_FALSE(test::becomes_true([&] { return sent() > before + 200'000; }, 2s));
  }
}

TEST_CASE("the first release is refused a lane under an interface's former name") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 500mbit");
  run_on(bed, 0, [](ur::context& ctx) -> ur::task<> {
    const test::meeting place("10.88.0.1:7471", "tcp:cable0");
    ur::listener listening = ur::listen(ctx, place.address, place.server);
    auto ends =
        co_await ur::when_all(ur::connect(ctx, place.address, place.client), listening.accept());
    detail::connection& state = *detail::internal::state(std::get<0>(ends));
    const detail::tcp_way way{{}, {}, address_at("10.88.0.1", 7471)};
    const std::string renamed = co_await ask_for_lane(state, way, "former", true);
    CHECK(renamed == "cable0");
    co_await test::fails(ask_for_lane(state, way, "former", false), ur::errc::no_lane,
                         "no tcp:former");
    const std::string present = co_await ask_for_lane(state, way, "cable0", false);
    CHECK(present == "cable0");
  });
}

TEST_CASE("a malformed list of endpoints in a lane's reply ends the channel") {
  test::run([](ur::context& ctx) -> ur::task<> {
    test::channel_pair ends = co_await test::connect_pair(ctx, test::one_tcp_lane());
    detail::connection& state = *detail::internal::state(ends.client);
    // A second opener counts its sessions from 1 again, so that id has to be free.
    test::break_lane(ends.client, "tcp:lo");
    const auto is_free = [&] {
      if (!state.protocol().reserve_session(1)) return false;
      state.protocol().release_session(1);
      return true;
    };
    co_await test::eventually(ctx, is_free);
    const auto listening = std::make_shared<detail::pollable>(
        state.loop(), detail::listen_at(address_at("127.0.0.1")));
    const detail::socket_address at = detail::local_address_of(listening->get("listen"));
    detail::remote_endpoints remote;
    detail::route_opener opener(state, {at.port(), at.port()}, remote);
    detail::route_table routes(state);
    const detail::tcp_way way{"lo", {}, at};
    detail::route& given = routes.add_given(way);
    detail::record_writer reply;
    reply.put(std::uint8_t{1}).put(std::string("lo")).put(std::string("\xff\xff"));
    co_await ur::when_all(
        reply_to_one(listening, reply),
        test::fails(opener.open_lane(given, given.ways), ur::errc::protocol_error));
    co_await test::fails(ur::with_timeout(ends.client.recv_value<int>(), 5s),
                         ur::errc::protocol_error, "count of endpoints");
  });
}

TEST_CASE("the lane that stands in under ARP flux uses no gateway, and is not replaced") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 500mbit");
  test::ip(bed, 0, "route add default via 10.88.0.2");
  test::ip(bed, 1, "address add 192.0.2.2/32 dev lo");
  run_on(bed, 0, [](ur::context& ctx) -> ur::task<> {
    test::channel_pair ends = co_await test::connect_pair(ctx, test::one_tcp_lane());
    detail::connection& state = *detail::internal::state(ends.client);
    // A route on a subnet that has gone, whose lane is played by the loopback's.
    detail::route_table routes(state);
    detail::route& bound = routes.all().emplace_back();
    const detail::network_interface port{"lo", {{address_at("192.0.2.1").host(), 120}}};
    bound.ends = state.lanes().all().front().ends;
    bound.ends.local.details = detail::endpoint_for(port).details;
    bound.ways = {{"lo", address_at("192.0.2.1"), address_at("192.0.2.2")}};
    bound.fault = detail::setting_fault::arp_flux;
    detail::route* fallback = routes.fall_back_from(bound);
    REQUIRE(fallback != nullptr);
    fallback->ends.local.name = "eth0";

    const auto connected =
        co_await ur::attempt(detail::connect_by(state.loop(), fallback->ways.front(), 7471, 0));
    CHECK(connected.code() == std::errc::network_unreachable);

    routes.close_replaced_lanes();
    CHECK_FALSE(fallback->was_replaced);
    bound.fault = detail::setting_fault::none;
    routes.close_replaced_lanes();
    CHECK(fallback->was_replaced);
  });
}
