#include <algorithm>
#include <functional>

#include "protocol/rig.hpp"
#include "support/test.hpp"

namespace rig {
namespace {

constexpr std::size_t large = 200'000;

/// An engine with a TCP-like lane, a grant in the middle of some memory, and a receive that waits.
struct victim {
  victim() { peer.protocol.expose(std::span(memory).subspan(64, 64), access::read_write); }

  template <class Body>
  void say(const Body& body, std::size_t tail = 0) {
    peer.send_frame(lane, Body::kind, bytes_of(body), std::vector<std::byte>(tail));
  }

  void packet(const packet_header& header) {
    const std::size_t size = std::min(header.payload_size(), limits::chunk_bytes);
    peer.send_packet(lane, header, std::vector(size, std::byte{0xff}));
  }

  void offer(std::uint64_t id, std::uint64_t params = 0) {
    say(frame::offer{{}, {}, large, id, params});
  }

  /// Returns the id of the transfer.
  std::uint64_t start_transfer() {
    offer(1);
    return peer.submit(request_params::kind::recv, large).transfer_id;
  }

  /// Its first fragment waits for an answer.
  void start_read() { peer.submit(request_params::kind::read, 100, 9); }
  void start_send() { peer.submit(request_params::kind::send, large); }

  /// Leaves a send parked for credit, in the first round.
  void use_up_offers() {
    for (std::size_t i = 0; i <= limits::offers + limits::eager_blocks; ++i) {
      peer.submit(request_params::kind::send, 0);
      acknowledge_all();
    }
  }

  void acknowledge_all() {
    packet({.kind = packet_kind::ack,
            .ack = lane.acknowledged = first_session().window().packets().next()});
  }

  lane_session& first_session() const { return *peer.protocol.sessions().find(1); }
  std::uint64_t address() const { return reinterpret_cast<std::uintptr_t>(&memory[64]); }

  std::array<std::byte, 192> memory{};
  scripted_peer peer;
  port& lane = peer.add_lane(false);
  operation& waiting = peer.submit(request_params::kind::recv, 8, 77);
};

void is_refused(std::string_view field, const std::function<void(victim&)>& misdeed) {
  INFO(field);
  victim side;
  misdeed(side);
  CHECK((side.peer.protocol.failure() == errc::protocol_error));
  CHECK(side.peer.protocol.cause() == concat("it sent a bad ", field));
  CHECK(std::ranges::all_of(side.peer.operations, &operation::finished));
  CHECK((side.waiting.outcome == errc::protocol_error));
  CHECK((side.peer.submit(request_params::kind::send, 1).outcome == errc::protocol_error));
  CHECK(side.lane.sink == nullptr);
}

void is_refused(std::string_view field, const packet_header& header) {
  is_refused(field, [&](victim& side) { side.packet(header); });
}

template <wire_struct Body>
void frame_is_refused(std::string_view field, const Body& body, std::size_t tail = 0) {
  is_refused(field, [&](victim& side) { side.say(body, tail); });
}

TEST_CASE("a well-behaved script is served") {
  victim side;
  side.say(frame::message{{.tag = 77}, {}}, 8);
  const std::uint64_t transfer = side.start_transfer();
  side.packet({.kind = packet_kind::chunk, .size = large, .id = transfer});
  side.packet({.kind = packet_kind::write, .size = 64, .id = 1, .offset = side.address()});
  CHECK((side.peer.protocol.status() == engine::state::open));
  for (const operation& each : side.peer.operations)
    CHECK((each.finished && each.outcome == success));
  CHECK(std::ranges::count(side.memory, std::byte{0xff}) == 64);
}

TEST_CASE("a bad packet header ends the channel, and the error names the field") {
  is_refused("packet kind", packet_header{});
  is_refused("packet kind", {.kind = packet_kind{200}});
  is_refused("packet size", {.kind = packet_kind::chunk, .size = limits::chunk_bytes + 1});
  is_refused("packet ack", {.kind = packet_kind::ack, .ack = 1000});
  is_refused("packet ack", [](victim& side) {
    side.acknowledge_all();
    side.packet({.kind = packet_kind::ack, .ack = side.lane.acknowledged - 1});
  });
  is_refused("size of a packet without a payload", {.kind = packet_kind::ack, .size = 8});
  is_refused("count of a fenced lane", [](victim& side) {
    side.peer.add_lane(false);
    side.packet({.kind = packet_kind::fenced, .id = 2, .offset = 1000});
  });
}

TEST_CASE("a segment that is empty, oversized, misplaced or repeated is refused") {
  constexpr packet_kind segment = packet_kind::segment;
  is_refused("segment size", {.kind = segment});
  is_refused("segment size", {.kind = segment, .size = limits::longest_segment + 8});
  is_refused("segment position", {.kind = segment, .size = 16, .offset = limits::stream_bytes - 8});
  is_refused("segment position", {.kind = segment, .size = 16, .offset = UINT64_MAX - 7});
  is_refused("segment number", {.kind = segment, .size = 8, .id = limits::segments});
  is_refused("segment number", [](victim& side) {
    for (int i = 0; i < 2; ++i) side.packet({.kind = segment, .size = 8, .id = 5});
  });
  is_refused("segment number", [](victim& side) {
    side.say(frame::note{});
    side.peer.segments = 0;
    side.say(frame::note{});
  });
}

TEST_CASE("a frame that is cut short, oversized or unknown is refused") {
  is_refused("frame header", {.kind = packet_kind::segment, .size = 4});
  is_refused("frame size", {.kind = packet_kind::segment, .size = 8});
  is_refused("frame kind",
             [](victim& side) { side.peer.send_frame(side.lane, frame_kind{99}, {}); });
  constexpr std::array names{"message", "offer",   "accept",  "done",    "withdraw",
                             "stop",    "stopped", "credit",  "blocked", "want",
                             "key",     "revoke",  "revoked", "note"};
  for (std::size_t i = 0; i < names.size(); ++i) {
    is_refused(concat(names.at(i), " frame"), [&](victim& side) {
      side.peer.send_frame(side.lane, static_cast<frame_kind>(i + 1), bytes_of(std::uint32_t{0}));
    });
  }
  frame_is_refused("size of a small message", frame::message{}, limits::long_message + 1);
  frame_is_refused("key", frame::accept{}, sizeof(session_rkey) - 1);
  frame_is_refused("count of keys", frame::accept{},
                   (limits::direct_sessions + 1) * sizeof(session_rkey));
  is_refused("frame after the close", [](victim& side) {
    side.say(frame::close{});
    side.say(frame::note{});
  });
}

TEST_CASE("a peer cannot go beyond its credit, or make replies pile up") {
  is_refused("credit of a small message", [](victim& side) {
    for (std::size_t i = 0; i < limits::eager_blocks; ++i) side.say(frame::message{});
    CHECK_FALSE(side.waiting.finished);
    side.say(frame::message{});
  });
  is_refused("credit of an offer", [](victim& side) {
    for (std::size_t id = 1; id <= limits::offers; ++id) side.offer(id);
    CHECK_FALSE(side.waiting.finished);
    side.offer(limits::offers + 1);
  });
  is_refused("tag of a wanted offer", [](victim& side) { side.offer(1, 1); });
  frame_is_refused("credit for blocks", frame::credit{1, 0});
  frame_is_refused("credit for offers", frame::credit{0, 1});
  is_refused("count of unacknowledged packets", [](victim& side) {
    for (std::size_t i = 0; i <= limits::packets; ++i)
      side.packet({.kind = packet_kind::read, .size = 8, .id = 1, .offset = side.address()});
  });
  is_refused("tag in a want", [](victim& side) {
    side.use_up_offers();
    for (int i = 0; i < 2; ++i) side.say(frame::want{{.tag = 5}, 1});
  });
}

TEST_CASE("chunks that overtake their offer stay within the receive, and within the message") {
  const auto push = [](victim& side, std::uint64_t offset) {
    const std::uint64_t id = side.peer.submit(request_params::kind::recv, 2 * large).transfer_id;
    side.packet({.kind = packet_kind::chunk, .size = 8, .id = id, .offset = offset});
  };
  is_refused("range of a chunk", [&](victim& side) { push(side, 2 * large); });
  is_refused("range of a chunk", [&](victim& side) {
    push(side, large);
    CHECK_FALSE(side.waiting.finished);
    side.offer(1);
  });
  frame_is_refused("ready frame", frame::ready{{}, {}, large, 1, 1});
  frame_is_refused("ready frame", frame::ready{{}, {}, large, 0, 0});
}

TEST_CASE("an announcement cannot start an accepted offer a second time") {
  victim side;
  side.say(frame::ready{{.tag = 9}, {}, large, 1, 0});
  side.start_send();
  side.say(frame::accept{1, 0, 0});
  const std::uint64_t packets = side.first_session().window().packets().next();
  side.say(frame::ready{{}, {}, large, 2, 0});
  CHECK(side.first_session().window().packets().next() == packets);
}

TEST_CASE("a chunk cannot reach beyond its message") {
  for (const std::uint64_t offset : {std::uint64_t{large - 7}, UINT64_MAX - 3}) {
    is_refused("range of a chunk", [&](victim& side) {
      side.packet(
          {.kind = packet_kind::chunk, .size = 8, .id = side.start_transfer(), .offset = offset});
    });
  }
  is_refused("range of a chunk", [](victim& side) {
    const std::uint64_t id = side.start_transfer();
    for (int i = 0; i < 2; ++i)
      side.packet({.kind = packet_kind::chunk, .size = large - 1, .id = id});
  });
  is_refused("transfer of a chunk", [](victim& side) {
    side.packet({.kind = packet_kind::placed, .size = large, .id = side.start_transfer()});
  });
}

TEST_CASE("a frame or an answer that is out of turn is refused") {
  is_refused("id of an offer", [](victim& side) { side.offer(0); });
  is_refused("id of an offer", [](victim& side) {
    for (int i = 0; i < 2; ++i) side.offer(1);
  });
  is_refused("offer in an accept", [](victim& side) {
    side.start_send();
    for (int i = 0; i < 2; ++i) side.say(frame::accept{1, 1, 0});
  });
  is_refused("offer in a done", [](victim& side) {
    side.start_send();
    side.say(frame::done{1, 0});
  });
  is_refused("transfer in a stopped",
             [](victim& side) { side.say(frame::stopped{side.start_transfer()}); });
  is_refused("reply to no read", {.kind = packet_kind::reply, .size = 8});
  is_refused("reply size", [](victim& side) {
    side.start_read();
    side.packet({.kind = packet_kind::reply, .size = 101});
  });
  is_refused("number of a denied write", {.kind = packet_kind::denied});
  is_refused("number of a denied write", {.kind = packet_kind::denied, .id = 1000});
  is_refused("size of a write or read", {.kind = packet_kind::read, .id = 1});
  frame_is_refused("rights of a grant", frame::key{9, 0, 100, 4, {}});
  frame_is_refused("grant in a revoked", frame::revoked{1});
  for (const bool key : {true, false}) {
    is_refused(key ? "grant in a key" : "grant in a revoke", [&](victim& side) {
      const frame::key readable{9, 0, 100, 1, {}};
      side.say(readable);
      side.start_read();
      side.say(frame::revoke{9});
      key ? side.say(readable) : side.say(frame::revoke{9});
    });
  }
}

TEST_CASE("a write outside its grant is denied, touches nothing, and leaves the channel open") {
  victim side;
  const std::uint64_t before = side.first_session().window().packets().next();
  for (const std::uint64_t address : {side.address() - 1, side.address() + 1, UINT64_MAX - 31})
    side.packet({.kind = packet_kind::write, .size = 64, .id = 1, .offset = address});
  side.packet({.kind = packet_kind::write, .size = 64, .id = 2, .offset = side.address()});
  CHECK(std::ranges::count(side.memory, std::byte{0}) == side.memory.size());
  REQUIRE((side.peer.protocol.status() == engine::state::open));
  const fifo<packet>& sent = side.first_session().window().packets();
  REQUIRE(sent.next() == before + 4);
  for (std::uint64_t number = before; number != sent.next(); ++number)
    CHECK((sent[number].header.kind == packet_kind::denied));
}

}  // namespace
}  // namespace rig
