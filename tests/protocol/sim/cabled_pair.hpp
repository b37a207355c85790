#pragma once

#include <deque>
#include <vector>

#include "protocol/sim/host.hpp"

namespace sim {

/// Two hosts on sound cables with deep socket buffers. The time is simulated, so the machine's load
/// does not matter. Losing a lane is a failure.
struct cabled_pair : immovable {
  static constexpr std::size_t socket_buffers = 4 << 20;

  /// The rates are in bytes a second.
  explicit cabled_pair(const std::vector<double>& rates) {
    world.injecting_faults = false;
    world.cables_are_sound = true;
    for (host& each : hosts) {
      each.on_lost_session = [](std::uint32_t) {};
      each.on_ended = [] {};
    }
    for (const double rate : rates) plug_in(plain_cable(rate));
    world.run_for(10ms);
  }

  ~cabled_pair() {
    world.may_end = true;
    for (host& each : hosts) each.reset();
  }

  static cable plain_cable(double rate) {
    cable made;
    made.rate = rate;
    made.latency = 25us;
    return made;
  }

  void plug_in(const cable& model) {
    cable& wiring = cables.emplace_back(model);
    wiring.window = socket_buffers;
    const auto id = static_cast<std::uint32_t>(cables.size());
    for (host& each : hosts) {
      wire_end& end = ends.emplace_back(world, memory, wiring, each.side, [&each] { each.wake(); });
      std::unique_ptr<lane> carrier = std::make_unique<simulated_lane>(end);
      const bool attached = each.with_engine(
          [&](engine& side) { return side.reserve_session(id) && side.attach(id, carrier, true); });
      world.check(attached, "a lane was refused");
      each.watch(end);
    }
    ends.back().join(ends[ends.size() - 2]);
    ends[ends.size() - 2].join(ends.back());
  }

  /// Returns the receive.
  const operation& transfer(std::size_t from, std::size_t size, priority urgency) {
    request_params params = params_for(request_params::kind::send);
    params.urgency = urgency;
    params.key.tag = static_cast<std::uint64_t>(urgency);
    params.buffer = std::span(scratch).first(size);
    hosts.at(from).submit(params, nullptr, [](const operation&) {});
    params.what = request_params::kind::recv;
    params.buffer = std::span(scratch).last(size);
    return hosts.at(1 - from).submit(params, nullptr, [](const operation&) {});
  }

  /// Starts a write or a read by host 0, of memory that host 1 exposes.
  operation& reach(request_params::kind what, std::size_t size) {
    const bytes far = std::span(scratch).last(size);
    request_params params = params_for(what);
    params.buffer = std::span(scratch).first(size);
    params.address = reinterpret_cast<std::uintptr_t>(far.data());
    params.grant =
        hosts[1].with_engine([far](engine& side) { return side.expose(far, access::read_write); });
    return hosts[0].submit(params, nullptr, [](const operation&) {});
  }

  /// Runs until `awaited` has finished, and returns how long that took.
  duration finish(const operation& awaited) {
    const time_point start = world.now;
    world.run_until([&] { return awaited.finished; }, 20s, "an operation");
    return world.now - start;
  }

  const lane_session& session(std::size_t side, std::uint32_t id) const {
    return *hosts.at(side).state().sessions().find(id);
  }

  tally counts;
  stage world{1, counts, false};
  user_memory memory{world};
  std::deque<cable> cables;
  std::vector<std::byte> scratch = std::vector<std::byte>(16 << 20);
  std::deque<wire_end> ends;
  std::array<host, 2> hosts{host(world, 0), host(world, 1)};
};

}  // namespace sim
