#pragma once

// Two raw queue pairs, at the ends of one cable.

#include "verbs/rig.hpp"

namespace test {

struct raw_ends {
  raw_ends(ur::context& ctx, const std::string& one, const std::string& other,
           const ur::verbs::queue_pair_options& options = {})
      : near_device(ctx, one),
        far_device(ctx, other),
        near(near_device, options),
        far(far_device, options) {}

  raw_ends(ur::context& ctx, const rig& cables, const ur::verbs::queue_pair_options& options = {})
      : raw_ends(ctx, cables.device(0, 0), cables.device(0, 1), options) {}

  raw_ends(ur::context& ctx, const model::fabric& fabric,
           const ur::verbs::queue_pair_options& options = {})
      : raw_ends(ctx, fabric.devices_of(0).back(), fabric.devices_of(1).back(), options) {}

  ur::task<> connect() {
    co_await near.connect(far.local());
    co_await far.connect(near.local());
  }

  /// Sends `size` bytes from one to the other, and checks them.
  ur::task<> exchange(std::size_t size) {
    const std::vector<std::byte> sent = noise(size, size);
    std::vector<std::byte> received(size + 1);
    const auto done = co_await ur::when_all(far.recv(received), near.send(sent));
    received.resize(std::get<0>(done));
    CHECK(same_bytes(received, sent));
  }

  ur::verbs::device near_device;
  ur::verbs::device far_device;
  ur::verbs::queue_pair near;
  ur::verbs::queue_pair far;
};

}  // namespace test
