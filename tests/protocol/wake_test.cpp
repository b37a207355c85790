#include "protocol/rig.hpp"
#include "support/test.hpp"

namespace rig {
namespace {

TEST_CASE("only a message that leaves nothing to do lets the tasks run before the pump") {
  scripted_peer peer;
  port& lane = peer.add_lane(false);
  const auto acknowledge_all = [&] {
    const send_window& window = peer.protocol.sessions().all().front()->window();
    for (int pings = 0; pings < 10 && !window.packets().empty(); ++pings) {
      lane.acknowledged = window.packets().next();
      peer.send_packet(lane, {.kind = packet_kind::ack, .ack = lane.acknowledged});
    }
  };
  const auto is_lazy = [&](auto arrive) {
    peer.wakes = peer.lazy_wakes = 0;
    arrive();
    REQUIRE(peer.wakes + peer.lazy_wakes > 0);
    return peer.wakes == 0;
  };
  const auto message = [&] {
    peer.send_frame(lane, frame_kind::message, bytes_of(frame::message{}));
  };

  CHECK_FALSE(is_lazy(message));  // The opening ping awaits its answer.
  acknowledge_all();
  CHECK(is_lazy(message));

  SUBCASE("not a control frame") {
    CHECK_FALSE(
        is_lazy([&] { peer.send_frame(lane, frame_kind::credit, bytes_of(frame::credit{})); }));
  }
  SUBCASE("not one that asks for an acknowledgement") {
    struct {
      frame_header header{.kind = frame_kind::message, .size = sizeof(frame::message)};
      frame::message body{};
    } const frames;
    const packet_header header{.kind = packet_kind::segment,
                               .flags = packet_flag::prompt,
                               .size = sizeof frames,
                               .ack = lane.acknowledged,
                               .id = peer.segments};
    CHECK_FALSE(is_lazy([&] { peer.send_packet(lane, header, bytes_of(frames)); }));
    CHECK((peer.protocol.status() == engine::state::open));
  }
  SUBCASE("not one that makes credit due") {
    std::size_t prompt_pumps = 0;
    // Two receives take the messages above. Credit goes back an eighth at a time.
    for (std::size_t count = 0; count < limits::eager_blocks / 8; ++count) {
      if (peer.submit(request_params::kind::recv, 8).finished) continue;
      if (!is_lazy(message)) ++prompt_pumps;
    }
    CHECK(prompt_pumps == 1);
  }
}

}  // namespace
}  // namespace rig
