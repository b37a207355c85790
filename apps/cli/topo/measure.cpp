// Measures each lane in both directions. A group's own measurement goes one way only.

#include <algorithm>
#include <map>
#include <tuple>

#include "report.hpp"

namespace cli::topo {
namespace {

/// One end leads: it announces each burst and sends it, and the other answers when it has it all.
class link_load {
 public:
  explicit link_load(usbrdma::context& ctx) : block_(ctx.allocate<std::byte>(block_size)) {}

  /// Doubles a burst until it lasts its share of `time`. Yields the lanes, each with its median
  /// rate after a few such bursts, since one may fit a token bucket or meet a busy processor.
  usbrdma::task<std::vector<usbrdma::lane_info>> lead(usbrdma::channel& link,
                                                      std::chrono::duration<double> time) {
    using clock = std::chrono::steady_clock;
    const clock::time_point give_up = clock::now() + idle_lane_wait;
    std::map<std::string, std::vector<double>> rates;
    std::uint32_t blocks = 1;
    bool has_idle_lane = false;
    for (int taken = 0; taken < samples || (has_idle_lane && clock::now() < give_up);) {
      const clock::time_point start = clock::now();
      co_await link.send_value(blocks, control_tag);
      co_await burst(link, blocks, /*sending=*/true);
      co_await link.recv_value<std::uint32_t>(control_tag);
      if (clock::now() - start < time / samples && blocks < most_blocks) {
        blocks *= 2;
        continue;
      }
      ++taken;
      has_idle_lane = false;
      for (const usbrdma::lane_info& lane : link.lanes()) {
        if (lane.rate > 0) rates[lane.name].push_back(lane.rate);
        if (lane.rate == 0 && lane.state == usbrdma::lane_state::up) has_idle_lane = true;
      }
    }
    co_await link.send_value(end_marker, control_tag);

    std::vector<usbrdma::lane_info> lanes = link.lanes();
    for (usbrdma::lane_info& lane : lanes) {
      std::vector<double>& seen = rates[lane.name];
      std::ranges::sort(seen);
      if (!seen.empty()) lane.rate = seen[seen.size() / 2];
    }
    co_return lanes;
  }

  usbrdma::task<> follow(usbrdma::channel& link) {
    for (;;) {
      const auto blocks = co_await link.recv_value<std::uint32_t>(control_tag);
      if (blocks == end_marker) break;
      co_await burst(link, blocks, /*sending=*/false);
      co_await link.send_value(blocks, control_tag);
    }
  }

 private:
  static constexpr std::size_t block_size = std::size_t{256} << 10;
  static constexpr std::uint32_t most_blocks = 1 << 16;
  static constexpr std::uint32_t end_marker = 0;
  static constexpr std::size_t in_flight = 8;
  static constexpr int samples = 5;
  /// A channel leaves a lane idle until it has probed it, which may take a few tries.
  static constexpr std::chrono::seconds idle_lane_wait{1};
  static inline const usbrdma::tag control_tag{1};
  static inline const usbrdma::tag data_tag{2};

  usbrdma::task<> burst(usbrdma::channel& link, std::uint32_t blocks, bool sending) {
    std::vector<usbrdma::task<>> workers;
    while (workers.size() < in_flight) workers.push_back(move_blocks(link, blocks, sending));
    co_await usbrdma::when_all(std::move(workers));
  }

  // Nobody reads the blocks, so all the transfers share one buffer.
  usbrdma::task<> move_blocks(usbrdma::channel& link, std::uint32_t& left, bool sending) {
    while (left > 0) {
      --left;
      if (sending) co_await link.send(block_, data_tag);
      if (!sending) co_await link.recv(block_, data_tag);
    }
  }

  usbrdma::region<std::byte> block_;
};

lane_report report_of(const usbrdma::lane_info& lane, int peer) {
  const std::string port = lane.name.substr(lane.name.find(':') + 1);  // As in "tcp:eth0#2".
  return {peer,
          port.substr(0, port.find('#')),
          lane.peer_name,
          lane.kind,
          lane.state,
          lane.state == usbrdma::lane_state::up ? lane.rate : 0,
          std::chrono::duration<double>(lane.round_trip).count()};
}

void keep_best_rate(lane_report& lane, const std::vector<lane_report>& earlier) {
  if (lane.state != usbrdma::lane_state::up) return;
  const auto identity = [](const lane_report& each) {
    return std::tie(each.peer, each.kind, each.port, each.peer_port);
  };
  const auto same = std::ranges::find(earlier, identity(lane), identity);
  if (same != earlier.end()) lane.rate = std::max(lane.rate, same->rate);
}

bool is_within_machine(const usbrdma::link_info& link) {
  return std::ranges::any_of(link.lanes, [](const usbrdma::lane_info& lane) {
    return lane.kind == usbrdma::lane_kind::shm || lane.name == "tcp:lo";
  });
}

}  // namespace

usbrdma::task<> measure_lanes(usbrdma::context& ctx, usbrdma::group& world,
                              std::chrono::duration<double> time, std::vector<lane_report>& lanes) {
  const int rank = world.rank();
  const int size = world.size();
  link_load load(ctx);
  std::vector<lane_report> found;
  // In each turn the ranks pair off, so that no port carries two measurements at once.
  for (int turn = 0; turn < size; ++turn) {
    const int partner = (turn + size - rank) % size;
    if (!world.topology().linked(rank, partner)) continue;
    // These are not judged, and many ranks have many of them.
    const int divisor = is_within_machine(world.topology().link(rank, partner)) ? 4 * size : 1;

    usbrdma::channel& link = world.peer(partner);
    if (rank > partner) co_await load.follow(link);
    const std::vector<usbrdma::lane_info> measured = co_await load.lead(link, time / divisor);
    if (rank < partner) co_await load.follow(link);
    for (const usbrdma::lane_info& lane : measured) found.push_back(report_of(lane, partner));
  }
  for (lane_report& lane : found) keep_best_rate(lane, lanes);
  lanes = std::move(found);
}

}  // namespace cli::topo
