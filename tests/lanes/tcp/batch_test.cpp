// TCP lanes that send and receive in batches, as they do when many are busy, or send in bursts.

#include <poll.h>

#include <deque>

#include <usbrdma/lanes/tcp/lane.hpp>

#include "support/conformance.hpp"

namespace {

/// Has every lane of `ctx` behave as if many others were busy.
void crowd_out_direct_lanes(ur::context& ctx) {
  auto& batch = ur::detail::loop_of(ctx).service<ur::detail::tcp_batch>();
  for (int i = 0; i < 100; ++i) batch.add_direct_lane();
  CHECK(batch.is_crowded() == (ctx.backend() == ur::io_backend::io_uring));
}

/// A lane with no engine, and the bare socket at its far end.
struct bare_tcp_lane final : ur::detail::lane_sink {
  bare_tcp_lane(ur::context& ctx, ur::detail::descriptor near, ur::detail::descriptor other)
      : descriptor(near.get()),
        lane(ur::detail::loop_of(ctx), std::move(near)),
        far(std::move(other)) {
    lane.start(*this);
  }

  std::size_t send(ur::detail::const_bytes data) { return lane.send({&data, 1}); }

  bool far_is_readable() const {
    pollfd wanted{.fd = far.get(), .events = POLLIN, .revents = 0};
    return ::poll(&wanted, 1, 10'000) == 1;
  }

  void receive(ur::detail::const_bytes data) noexcept override {
    received += data.size();
    if (rival != nullptr) rival->lane.fence();
  }

  ur::detail::bytes landing() noexcept override { return {}; }
  void landed(std::size_t /*count*/) noexcept override {}
  bool may_have_stale_writes() const noexcept override { return serves_writes; }
  void writable() noexcept override { blocked = false; }
  void completed(void* /*cookie*/) noexcept override {}
  void fenced() noexcept override {}

  void failed(const ur::detail::lane_failure& /*why*/) noexcept override {
    has_failed = true;
    lane.fence();
  }

  int descriptor;  // The lane's.
  ur::detail::tcp_lane lane;
  ur::detail::descriptor far;
  bare_tcp_lane* rival = nullptr;  // Is fenced when this lane delivers.
  std::size_t received = 0;
  bool serves_writes = false;
  bool blocked = false;
  bool has_failed = false;
};

std::uint32_t segments_sent(int socket) {
  // `tcpi_segs_out`, which the C library's `tcp_info` may lack.
  struct {
    std::array<std::byte, 136> earlier_fields;
    std::uint32_t segments_out;
  } state{};
  socklen_t size = sizeof state;
  REQUIRE(::getsockopt(socket, IPPROTO_TCP, TCP_INFO, &state, &size) == 0);
  return state.segments_out;
}

/// Eight lanes with small socket buffers, which have been idle for long enough to be armed.
ur::task<> open_bare_lanes(ur::context& ctx, std::deque<bare_tcp_lane>& lanes) {
  using namespace ur::detail;
  crowd_out_direct_lanes(ctx);
  const std::vector<socket_address> loopback = co_await resolve("127.0.0.1:0");
  const auto door = std::make_shared<pollable>(loop_of(ctx), listen_at(loopback[0]));
  const socket_address address = local_address_of(door->get("test"));
  while (lanes.size() < 8) {
    descriptor socket = open_socket(AF_INET);
    avoid_pacing(socket.get());  // As for a real lane. A fence discards what pacing holds back.
    const shared_socket near = co_await connect_socket(loop_of(ctx), std::move(socket), address);
    const shared_socket far = co_await accept_socket(door);
    set_option(near->get("test"), SOL_SOCKET, SO_SNDBUF, 4096);
    lanes.emplace_back(ctx, near->release(), far->release());
  }
  for (int i = 0; i < 2; ++i) co_await ctx.sleep(20ms);
}

}  // namespace

TEST_CASE("TCP lanes conform when they use batches") {
  test::conformance::check_all(test::three_tcp_lanes(), ur::lane_kind::tcp, 200'003,
                               crowd_out_direct_lanes);
}

ASYNC_TEST("batched sends keep their order through a full socket, and leave before a fence") {
  std::deque<bare_tcp_lane> lanes;
  co_await open_bare_lanes(ctx, lanes);
  std::vector<std::uint32_t> words(100'000);
  test::fill(words, 1);
  const ur::detail::const_bytes all = std::as_bytes(std::span(words));
  const auto stream = [&](bare_tcp_lane& end) -> ur::task<> {
    std::vector<std::byte> arrived(all.size());
    std::size_t sent = 0;
    for (std::size_t count = 0; count < all.size();) {
      if (end.blocked || sent == all.size()) {
        const ssize_t result = ::recv(end.far.get(), &arrived[count], all.size() - count, 0);
        if (result > 0) count += static_cast<std::size_t>(result);
      } else {
        const std::size_t size = std::min<std::size_t>(1999, all.size() - sent);
        const std::size_t taken = end.send(all.subspan(sent, size));
        end.blocked = taken < size;
        sent += taken;
      }
      co_await ctx.sleep(0ms);
    }
    CHECK(std::ranges::equal(arrived, all));
    CHECK(end.send(all.first(4)) == 4);
    end.lane.fence();
    std::uint32_t last = 0;
    CHECK((end.far_is_readable() && ::recv(end.far.get(), &last, 4, 0) == 4 && last == words[0]));
  };
  std::vector<ur::task<>> streams;
  for (bare_tcp_lane& end : lanes) streams.push_back(stream(end));
  co_await ur::when_all(std::move(streams));
}

ASYNC_TEST("a slow lane sends in small bursts, which keep their order through a full socket") {
  using ur::detail::const_bytes;
  std::deque<bare_tcp_lane> lanes;
  co_await open_bare_lanes(ctx, lanes);
  std::vector<std::uint32_t> words(500'000);
  test::fill(words, 1);
  const const_bytes all = std::as_bytes(std::span(words));
  bare_tcp_lane& end = lanes[0];
  ur::detail::set_option(end.descriptor, SOL_SOCKET, SO_SNDBUF, 60'000);
  end.lane.note_capacity(125e6);
  std::vector<std::byte> arrived(all.size());
  std::size_t sent = 0;
  for (std::size_t count = 0; count < all.size();) {
    if (end.blocked || sent == all.size()) {
      const ssize_t result = ::recv(end.far.get(), &arrived[count], all.size() - count, 0);
      if (result > 0) count += static_cast<std::size_t>(result);
    } else {
      // Parts that end before, at and after the end of a burst.
      std::vector<const_bytes> parts;
      const_bytes rest = all.subspan(sent);
      for (const std::size_t size : {32U, (24U << 10) - 32, 100'000U, 0U, 7U, 30'000U}) {
        parts.push_back(rest.first(std::min(size, rest.size())));
        rest = rest.subspan(parts.back().size());
      }
      sent += end.lane.send(parts);
      end.blocked = sent < all.size() - rest.size();
    }
    co_await ctx.sleep(0ms);
  }
  CHECK(std::ranges::equal(arrived, all));
  // A segment on loopback could hold 64 KiB.
  CHECK(segments_sent(end.descriptor) >= all.size() / (24 << 10));
}

ASYNC_TEST("a batch delivers nothing to a lane that either end has fenced") {
  std::deque<bare_tcp_lane> lanes;
  co_await open_bare_lanes(ctx, lanes);
  lanes[0].rival = &lanes[1];
  lanes[1].rival = &lanes[0];
  lanes[2].serves_writes = true;
  for (const bare_tcp_lane& end : lanes) CHECK(::send(end.far.get(), "x", 1, 0) == 1);
  ur::detail::reset_socket(std::move(lanes[2].far));
  ur::detail::reset_socket(std::move(lanes[3].far));
  co_await test::eventually(ctx, [&] {
    return lanes[0].received + lanes[1].received > 0 && lanes[2].has_failed &&
           lanes[3].has_failed && lanes[7].received == 1;
  });
  CHECK(lanes[0].received + lanes[1].received == 1);
  CHECK(lanes[2].received == 0);
  CHECK(lanes[3].received == 1);
}
