#include "support/channels.hpp"

ASYNC_TEST("a masked receive takes the earliest message that it matches, and tells its tag") {
  test::channel_pair ends = co_await test::connect_pair(ctx, test::three_tcp_lanes());
  const ur::tag_mask requests{ur::tag{0x1ff}, 0xf00};
  std::vector<int> large(50'000, 3);
  std::vector<int> in(large.size());
  co_await test::fails(ur::with_timeout(ends.server.recv(in, requests), 1ms), ur::errc::timed_out);
  co_await ends.client.send_value(1, ur::tag{0x201});
  co_await ends.client.send_value(2, ur::tag{0x107});
  co_await ends.client.send_value(3.0, ur::tag{0x103});
  ur::message_info found = co_await ends.server.probe<int>(requests);
  CHECK((found.label.value == 0x107 && found.size == 1 && found.source == -1));
  found = co_await ends.server.recv(in, requests);
  CHECK((found.label.value == 0x107 && in[0] == 2));
  co_await test::fails(ends.server.recv(in, requests), ur::errc::type_mismatch, "with tag 259");

  const std::array halves{std::span(in).last(25'000), std::span(in).first(25'000)};
  const auto both = co_await ur::when_all(ends.server.recv(halves, requests),
                                          ends.client.send(large, ur::tag{0x100}));
  CHECK((std::get<0>(both).size == large.size() && in == large));
  found = co_await ends.server.recv(in, ur::any_tag);
  CHECK((found.label.value == 0x201 && in[0] == 1));
}

ASYNC_TEST("exact and masked receives get messages in the order in which they were started") {
  test::channel_pair ends = co_await test::connect_pair(ctx, test::one_tcp_lane());
  std::array<int, 4> got{};
  const auto place = [&](std::size_t index) { return std::span(got).subspan(index, 1); };
  const auto send = [&]() -> ur::task<> {
    for (int value = 1; value <= 4; ++value) co_await ends.client.send_value(value, ur::tag{5});
  };
  const ur::tag_mask odd{ur::tag{1}, 1};
  co_await ur::when_all(ends.server.recv(place(0), odd), ends.server.recv(place(1), ur::tag{5}),
                        ends.server.recv(place(2), ur::any_tag), ends.server.recv(place(3), odd),
                        send());
  CHECK((got == std::array{1, 2, 3, 4}));
}

ASYNC_TEST("wait_closed returns after a close, and throws when the peer is lost") {
  test::channel_pair ends = co_await test::connect_pair(ctx, test::one_tcp_lane());
  co_await test::fails(ur::with_timeout(ends.server.wait_closed(), 1ms), ur::errc::timed_out);
  co_await ends.client.send_value(1);
  co_await ur::when_all(ends.server.wait_closed(), ends.client.wait_closed(), ends.client.close());
  co_await ends.server.wait_closed();
  int value = 0;
  co_await ends.server.recv(std::span(&value, 1), ur::any_tag);
  CHECK(value == 1);

  ends = co_await test::connect_pair(ctx, test::one_tcp_lane());
  ends.client.reset();
  co_await test::fails(ends.server.wait_closed(), ur::errc::peer_lost, "client");
}
