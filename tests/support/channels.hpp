#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <usbrdma/channel/detail/connection.hpp>
#include <usbrdma/channel/listener.hpp>
#include <usbrdma/core/scope.hpp>
#include <usbrdma/core/when.hpp>

#include "support/test.hpp"

namespace test {

/// Where and how the two ends of a channel meet.
struct meeting {
  meeting(std::string where, const std::string& lanes) : address(std::move(where)) {
    client.id = "client";
    server.id = "server";
    client.lanes = server.lanes = lanes;
  }

  std::string address;
  ur::channel_options client;
  ur::channel_options server;
};

inline meeting one_tcp_lane() { return {"127.0.0.1:0", "tcp"}; }
inline meeting three_tcp_lanes() { return {"127.0.0.1:0,127.0.0.2:0,127.0.0.3:0", "tcp"}; }

struct channel_pair {
  ur::channel client;
  ur::channel server;
};

/// Both ends of a channel, on one context.
inline ur::task<channel_pair> connect_pair(ur::context& ctx, meeting place) {
  ur::listener listening = ur::listen(ctx, place.address, place.server);
  const std::vector<std::string> addresses = listening.addresses();
  auto ends = co_await ur::when_all(ur::connect(ctx, addresses, place.client), listening.accept());
  co_return channel_pair{std::move(std::get<0>(ends)), std::move(std::get<1>(ends))};
}

/// A value that is unique to a seed and a position.
constexpr std::uint32_t pattern(std::uint32_t seed, std::size_t index) {
  return (static_cast<std::uint32_t>(index) * 2654435761U) + (seed * 40503U) + 1;
}

inline void fill(std::span<std::uint32_t> memory, std::uint32_t seed) {
  std::uint32_t* words = memory.data();
  for (std::size_t i = 0, size = memory.size(); i < size; ++i) words[i] = pattern(seed, i);
}

inline bool holds(std::span<const std::uint32_t> memory, std::uint32_t seed) {
  const std::uint32_t* words = memory.data();
  for (std::size_t i = 0, size = memory.size(); i < size; ++i) {
    if (words[i] != pattern(seed, i)) return false;
  }
  return true;
}

inline std::ptrdiff_t lanes_up(const ur::channel& peer) {
  return std::ranges::count(peer.lanes(), ur::lane_state::up, &ur::lane_info::state);
}

/// Fails this end's current session of a lane, as an error on it would.
inline void break_lane(ur::channel& peer, std::string_view name) {
  ur::detail::connection& state = *ur::detail::internal::state(peer);
  for (const ur::detail::lane_record& lane : state.lanes().all()) {
    if (lane.info.name == name && lane.session_id != 0)
      state.protocol().fail_session(lane.session_id, "the test broke it");
  }
}

}  // namespace test
