// What is particular to the verbs lane. The conformance suite covers what every lane must do.

#include <thread>

#include "lanes/verbs/lanes.hpp"

namespace {

using ur::detail::pipe_receiver;
using ur::detail::pipe_sender;
using ur::detail::region_use;

/// Owns one end of a lane, and notes all that it is told.
class noting_end final : ur::detail::lane_sink {
 public:
  explicit noting_end(test::verbs_half& half) : lane(std::move(half.lane)) {
    INFO(half.failure);
    REQUIRE(lane != nullptr);
    lane->start(*this);
  }

  std::size_t send(ur::detail::const_bytes data) {
    const std::size_t taken = lane->send(std::span(&data, 1));
    lane->flush();
    return taken;
  }

  std::vector<std::byte> received;
  std::string failure;
  bool is_fenced = false;
  bool fearful = false;
  bool fences_on_receipt = false;
  std::unique_ptr<ur::detail::lane> lane;

 private:
  void receive(ur::detail::const_bytes data) noexcept override {
    if (fences_on_receipt && !lane->fence()) lane->await_fence();
    received.insert(received.end(), data.begin(), data.end());
  }
  ur::detail::bytes landing() noexcept override { return {}; }
  void landed(std::size_t /*count*/) noexcept override {}
  bool may_have_stale_writes() const noexcept override { return fearful; }
  void writable() noexcept override {}
  void completed(void* /*cookie*/) noexcept override {}
  void failed(const ur::detail::lane_failure& why) noexcept override { failure = why.text; }
  void fenced() noexcept override { is_fenced = true; }
};

ur::task<test::verbs_ends> shake_first_cable(ur::context& ctx, const test::rig& cables) {
  return test::shake_hands(ctx, cables.device(0, 0), cables.device(0, 1));
}

}  // namespace

TEST_CASE("a pipe refuses credits that shrink or that the peer cannot have") {
  std::vector<std::byte> ring(4096);
  pipe_sender sender(ring, ring.size(), 8, 1024);
  CHECK_FALSE(sender.grant(9));
  CHECK_FALSE(sender.grant(7));
  sender.open();
  sender.close(0);
  CHECK(sender.grant(9));
  CHECK_FALSE(sender.grant(0));
}

TEST_CASE("a pipe refuses a message that is too short, too long or out of sequence") {
  std::vector<std::byte> slots(8 * 4096);
  pipe_receiver receiver(slots, {8, 4096});
  CHECK_FALSE(receiver.complete(0, 7));
  CHECK_FALSE(receiver.complete(0, 4097));
  CHECK(receiver.complete(0, 8));
  CHECK_FALSE(receiver.complete(1, 8));  // The second slot also says that it is the first.
}

TEST_CASE("a pipe refuses a written message whose end is not in place") {
  std::vector<std::byte> ring(4096);
  std::vector<std::byte> slots(8 * 4096);
  pipe_sender sender(ring, ring.size(), 8, 1024);
  pipe_receiver receiver(slots, {8, 4096});
  sender.open();
  sender.append(test::noise(100, 1));
  const ur::detail::const_bytes message = sender.close(0, 77);
  const auto length = static_cast<std::uint32_t>(message.size());
  std::ranges::copy(message.first(50), slots.begin());
  CHECK_FALSE(receiver.complete_written(0, length, 77));
  std::ranges::copy(message, slots.begin());
  CHECK(receiver.complete_written(0, length, 77));

  sender.release(0);
  CHECK_FALSE(sender.released(0));  // Its WRITE and its SEND must both complete.
  sender.release(0);
  CHECK(sender.released(0));
}

TEST_CASE("a pipe reuses no room before its own message has completed") {
  std::vector<std::byte> ring(4096);
  pipe_sender sender(ring, 2048, 8, 1024);
  const std::vector<std::byte> data(1024);
  for (int i = 0; i < 4; ++i) {
    sender.open();
    sender.append(data);
    sender.close(0);
  }
  for (const std::uint32_t number : {3, 1, 2}) sender.release(number);
  CHECK_FALSE(sender.can_open(pipe_sender::purpose::credits));
  CHECK_FALSE(sender.released(0));
  sender.release(0);
  CHECK((sender.released(3) && sender.can_open(pipe_sender::purpose::data)));
}

RIG_TEST("a verbs lane whose peer has gone fails when it next sends") {
  test::verbs_ends ends = co_await shake_first_cable(ctx, cables);
  noting_end near(ends.near);
  ends.far.lane.reset();
  const std::vector<std::byte> data = test::noise(10, 1);
  near.send(data);
  co_await test::eventually(ctx, [&] { return !near.failure.empty(); });
  CHECK(near.failure.find(cables.device(0, 0) + ": the peer does not answer") == 0);
}

RIG_TEST("bytes that waited while the loop was away are dropped if their sender has fenced") {
  const std::vector<std::byte> data = test::noise(10, 2);
  for (int fenced = 0; fenced < 2; ++fenced) {
    test::verbs_ends ends = co_await shake_first_cable(ctx, cables);
    noting_end near(ends.near);
    noting_end far(ends.far);
    far.fearful = true;
    near.send(data);
    std::this_thread::sleep_for(50ms);
    if (fenced == 1) near.lane.reset();
    co_await test::eventually(ctx, [&] { return !far.failure.empty() || !far.received.empty(); });
    CHECK(far.received.size() == (fenced == 1 ? 0 : data.size()));
  }
}

MODEL_TEST("a loop that computes after every pass still gets the bytes that waited") {
  fabric.add_cable({});
  test::verbs_ends ends = co_await test::shake_hands(ctx, "usb4_rdma0", "usb4_rdma5");
  noting_end near(ends.near);
  noting_end far(ends.far);
  far.fearful = true;
  const std::vector<std::byte> data = test::noise(10, 4);
  near.send(data);
  for (int pass = 0; pass < 100 && far.received.empty(); ++pass) {
    std::this_thread::sleep_for(30ms);
    co_await ctx.sleep(0ms);
  }
  CHECK(test::same_bytes(far.received, data));
}

MODEL_TEST("two loops that compute after every pass do not stall on full pipes") {
  fabric.add_cable({});
  test::verbs_ends ends = co_await test::shake_hands(ctx, "usb4_rdma0", "usb4_rdma5");
  noting_end near(ends.near);
  noting_end far(ends.far);
  near.fearful = far.fearful = true;
  const std::vector<std::byte> data = test::noise(1 << 20, 6);
  const std::size_t to_far = near.send(data);
  const std::size_t to_near = far.send(data);
  const auto all_came = [&] {
    return far.received.size() == to_far && near.received.size() == to_near;
  };
  for (int pass = 0; pass < 100 && !all_came(); ++pass) {
    std::this_thread::sleep_for(30ms);
    co_await ctx.sleep(0ms);
  }
  CHECK(all_came());
}

MODEL_TEST("a message stays readable when its receiver fences the lane in the middle of it") {
  fabric.add_cable({});
  test::verbs_ends ends = co_await test::shake_hands(ctx, "usb4_rdma0", "usb4_rdma5");
  noting_end near(ends.near);
  noting_end far(ends.far);
  far.fences_on_receipt = true;
  const std::vector<std::byte> data = test::noise(1000, 5);
  near.send(data);
  co_await test::eventually(ctx, [&] { return !far.received.empty(); });
  CHECK(test::same_bytes(far.received, data));
}

MODEL_TEST("a fence destroys the queue pair off the loop, and the last one closes the device") {
  fabric.add_cable({.rails = 2});
  test::verbs_ends first = co_await test::shake_hands(ctx, "usb4_rdma0", "usb4_rdma5");
  test::verbs_ends second = co_await test::shake_hands(ctx, "usb4_rdma1", "usb4_rdma6");
  std::array<noting_end, 4> ends{noting_end(first.near), noting_end(first.far),
                                 noting_end(second.near), noting_end(second.far)};
  CHECK(fabric.rail_loads(0, 0) == std::vector{1, 1});
  CHECK(fabric.open_contexts(0) == 2);

  fabric.remove(0);
  for (noting_end& end : ends) {
    CHECK_FALSE(end.lane->fence());
    co_await test::eventually(ctx, [&] { return end.is_fenced; });
  }
  CHECK_FALSE(fabric.setup_calls_of(std::this_thread::get_id()).contains("ibv_destroy_qp"));
  CHECK(fabric.live() == model::live_objects{});
}

// Scenario 22.
MODEL_TEST("a write that the cable held back cannot land once the target has fenced") {
  fabric.add_cable({.kind = model::family::roce});
  test::verbs_ends ends = co_await test::shake_hands(ctx, "card0", "card1");
  noting_end near(ends.near);
  noting_end far(ends.far);
  ur::region<std::byte> source = ctx.allocate<std::byte>(1);
  ur::region<std::byte> target = ctx.allocate<std::byte>(1);
  source[0] = std::byte{1};
  fabric.hold(0);
  near.lane->post(
      {.local = source,
       .local_key = near.lane->registration_for(source, region_use::local)->local_key,
       .remote_key = far.lane->registration_for(target, region_use::peer_writes)->remote_key,
       .remote_address = reinterpret_cast<std::uintptr_t>(target.data())});
  near.lane->flush();
  far.lane->fence();
  fabric.plug(0);
  CHECK(target[0] == std::byte{0});
  near.lane.reset();
  far.lane.reset();
}

MODEL_TEST("all that a verbs lane is given between two flushes costs one call") {
  fabric.add_cable({});
  test::verbs_ends ends = co_await test::shake_hands(ctx, "usb4_rdma0", "usb4_rdma5");
  noting_end near(ends.near);
  noting_end far(ends.far);
  const std::vector<std::byte> data = test::noise(64 * 1000, 3);
  const std::uint64_t before = fabric.calls(0).post_send;
  for (std::size_t i = 0; i < 64; ++i) {
    const ur::detail::const_bytes part = std::span(data).subspan(i * 1000, 1000);
    REQUIRE(near.lane->send(std::span(&part, 1)) == part.size());
  }
  near.lane->flush();
  co_await test::eventually(ctx, [&] { return far.received.size() == data.size(); });
  CHECK(test::same_bytes(far.received, data));
  CHECK(fabric.calls(0).post_send - before == 1);
}

MODEL_TEST(
    "a completion with the wrong opcode fails the handshake or the lane, and delivers nothing") {
  const std::vector<std::byte> data = test::noise(10'000, 7);
  for (const model::family kind : std::array{model::family::usb4, model::family::roce}) {
    fabric.add_cable({.kind = kind});
    for (std::uint64_t nth = 1; nth <= 20; ++nth) {
      INFO(nth);
      fabric.misreport_completion(nth);
      test::verbs_ends ends =
          co_await test::shake_hands(ctx, fabric.devices_of(0).back(), fabric.devices_of(1).back());
      if (fabric.struck()) {
        CHECK_FALSE(ends.opened());
        continue;
      }
      noting_end near(ends.near);
      noting_end far(ends.far);
      near.send(data);
      if (!fabric.struck()) break;
      co_await test::eventually(ctx, [&] { return !near.failure.empty() || !far.failure.empty(); });
      CHECK((far.failure.empty() || far.received.empty()));
    }
    CHECK_FALSE(fabric.struck());  // Every completion has had its turn.
  }
}
