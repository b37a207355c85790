#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include "support/channels.hpp"
#include "support/hosts.hpp"

namespace test {

/// For a test in which the channel must last, however long the machine takes to change its cables.
/// Silent lanes are dialled again as early as with the default timeout.
inline meeting patient_meeting() {
  meeting place("10.88.0.2:7471", "");
  place.client.peer_timeout = place.server.peer_timeout = 60s;
  place.client.connect_timeout = 60s;
  return place;
}

/// A channel from host 0 to host 1, each end on a thread of its own, with verified messages, writes
/// and reads flowing both ways until `finish`.
class traffic {
 public:
  struct end {
    std::atomic<std::uint32_t> rounds = 0;
    std::atomic<bool> over = false;
    std::optional<ur::error> failure;  // Read it once `over` is set.
    std::vector<ur::lane_info> lanes;
    std::vector<ur::lane_info> events;
  };

  explicit traffic(const hosts& bed, meeting place = {"10.88.0.2:7471", ""},
                   const std::string& listen_at = "0.0.0.0:7471") {
    server_thread_ = start(bed, 1, server, place.server,
                           [=, this](ur::context& ctx, ur::channel_options options) {
                             return accept_one(ctx, listen_at, std::move(options));
                           });
    CHECK(becomes_true([this] { return listening_ || server.over; }));
    client_thread_ = start(bed, 0, client, place.client,
                           [=](ur::context& ctx, const ur::channel_options& options) {
                             return ur::connect(ctx, place.address, options);
                           });
  }

  /// Whether both ends get through some more rounds.
  bool flows(std::uint32_t rounds = 3) const {
    const std::uint32_t goal = std::max(client.rounds.load(), server.rounds.load()) + rounds;
    const auto reached = [&] { return client.rounds >= goal && server.rounds >= goal; };
    return becomes_true([&] { return reached() || client.over || server.over; }) && reached();
  }

  /// The client's view of a lane.
  ur::lane_info lane(std::string_view name) {
    const std::vector<ur::lane_info> all = lanes();
    const auto found = std::ranges::find(all, name, &ur::lane_info::name);
    return found != all.end() ? *found : ur::lane_info();
  }

  std::vector<ur::lane_info> lanes() {
    const std::lock_guard lock(mutex_);
    return client.lanes;
  }

  bool lane_becomes(std::string_view name, ur::lane_state state) {
    return becomes_true([&] { return lane(name).state == state; });
  }

  bool both_end() const {
    return becomes_true([this] { return client.over && server.over; });
  }

  /// Ends the traffic, and checks that all of it was right.
  void finish() {
    finishing_ = true;
    REQUIRE(both_end());
    for (const end* side : {&client, &server})
      CHECK_MESSAGE(!side->failure, std::string(side->failure ? side->failure->what() : ""));
  }

  end client;
  end server;

 private:
  static constexpr std::size_t words = 400'000;

  ur::task<ur::channel> accept_one(ur::context& ctx, std::string address,
                                   ur::channel_options options) {
    ur::listener listening = ur::listen(ctx, address, options);
    listening_ = true;
    co_return co_await listening.accept();
  }

  template <class Open>
  std::jthread start(const hosts& bed, int host, end& side, ur::channel_options options,
                     Open open) {
    options.on_lane_event = [&side](const ur::lane_info& lane) { side.events.push_back(lane); };
    return std::jthread([=, this, &bed, &side](const std::stop_token& stop) {
      try {
        bed.enter(host);
        ur::context ctx;
        ur::channel peer = ctx.run(open(ctx, options), stop);
        ctx.run(ur::when_any(exchange(ctx, peer, side), observe(ctx, peer, side)), stop);
      } catch (const ur::error& failure) {
        side.failure = failure;
      }
      side.over = true;
    });
  }

  ur::task<> observe(ur::context& ctx, const ur::channel& peer, end& side) {
    for (;;) {
      {
        const std::lock_guard lock(mutex_);
        side.lanes = peer.lanes();
      }
      co_await ctx.sleep(2ms);
    }
  }

  ur::task<> exchange(ur::context& ctx, ur::channel& peer, end& side) {
    auto out = ctx.allocate<std::uint32_t>(words);
    auto in = ctx.allocate<std::uint32_t>(words);
    auto shared = ctx.allocate<std::uint32_t>(words);
    const auto grant = peer.expose(shared, ur::access::read_write);
    co_await peer.send_value(grant.remote());
    const auto far = co_await peer.recv_value<ur::remote<std::uint32_t>>();
    for (bool last = false; !last; ++side.rounds) {
      const std::uint32_t round = side.rounds;
      fill(out, round);
      co_await ur::when_all(peer.send(out), peer.recv(in), peer.write(out, far));
      bool intact = holds(in, round);
      in[words / 2] = 0;
      co_await peer.read(in, far);
      last = finishing_;
      co_await peer.send_value(std::array<std::uint32_t, 2>{round, last ? 1U : 0U}, ur::tag{1});
      const auto theirs = co_await peer.recv_value<std::array<std::uint32_t, 2>>(ur::tag{1});
      intact &= holds(in, round) && theirs[0] == round;
      if (!intact) throw ur::error(ur::errc::protocol_error, "wrong bytes arrived");
      last |= theirs[1] != 0;
    }
    co_await peer.close();
  }

  std::mutex mutex_;
  std::atomic<bool> listening_ = false;
  std::atomic<bool> finishing_ = false;
  std::jthread server_thread_;
  std::jthread client_thread_;
};

}  // namespace test
