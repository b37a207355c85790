// A one-way stream of large messages, alone or with urgent round trips beside it.

#include <algorithm>
#include <cstdio>
#include <vector>

#include "bench/histogram.hpp"
#include "bench/pattern.hpp"
#include "side.hpp"

namespace workloads {
namespace {

/// Numbered messages under one tag, so that they match in order as the bytes of a socket would.
class bulk_flow {
 public:
  bulk_flow(side& self, ur::channel& peer)
      : self_(&self), peer_(&peer), memory_(self.ctx.allocate<std::byte>(depth * size)) {
    cli::pattern(0, 0).fill(memory_);
  }

  ur::task<> run() {
    const steady::time_point deadline = self_->deadline();
    std::vector<ur::task<>> slots;
    for (std::size_t i = 0; i < depth; ++i) {
      const std::span<std::byte> buffer = memory_.slice(i * size, size);
      slots.push_back(self_->calling ? send_all(buffer, deadline) : receive_all(buffer));
    }
    co_await ur::when_all(std::move(slots));
  }

  std::uint64_t bytes_sent() const { return next_ * size; }

  /// A message counts as delivered when it and all those before it have arrived.
  void print_deliveries() const {
    std::printf("{\"deliveries\": [");
    steady::time_point latest;
    for (std::size_t i = 0; i < arrivals_.size(); ++i) {
      latest = std::max(latest, arrivals_[i]);
      std::printf("%s[%.6f, %zu]", i == 0 ? "" : ", ", seconds(latest.time_since_epoch()).count(),
                  (i + 1) * size);
    }
    std::printf("]}\n");
  }

 private:
  static constexpr std::size_t size = 1 << 20;
  static constexpr std::size_t depth = 16;
  static constexpr ur::priority priority = ur::priority::bulk;

  static cli::pattern contents(std::uint64_t number) {
    return {1, number, cli::pattern::cover::sampled};
  }

  ur::task<> send_all(std::span<std::byte> buffer, steady::time_point deadline) {
    while (steady::now() < deadline) {
      contents(next_++).fill(buffer);
      co_await peer_->send(buffer, ur::tag{0}, priority);
    }
    co_await peer_->send(buffer.first(0), ur::tag{0}, priority);
  }

  ur::task<> receive_all(std::span<std::byte> buffer) {
    for (;;) {
      const std::uint64_t number = next_++;
      const std::size_t length = co_await peer_->recv(buffer);
      if (length == 0) co_return;
      require(length == size && !contents(number).mismatch(buffer), "the stream is intact");
      arrivals_.resize(std::max(arrivals_.size(), number + 1));
      arrivals_[number] = steady::now();
    }
  }

  side* self_;
  ur::channel* peer_;
  ur::region<std::byte> memory_;
  std::uint64_t next_ = 0;
  std::vector<steady::time_point> arrivals_;
};

constexpr std::size_t urgent_size = 16 << 10;

ur::task<> ping_urgently(side& self, ur::channel& peer, cli::histogram& round_trips) {
  const steady::time_point deadline = self.deadline();
  const ur::tag tag{1};
  std::vector<std::byte> ping(urgent_size);
  std::vector<std::byte> echo(urgent_size);
  for (std::uint64_t number = 0; steady::now() < deadline; ++number) {
    co_await self.ctx.sleep(1ms);
    cli::pattern(2, number).fill(ping);
    const steady::time_point start = steady::now();
    co_await peer.send(ping, tag, ur::priority::urgent);
    co_await peer.recv(echo, tag);
    round_trips.add(steady::now() - start);
    require(echo == ping, "the echo is intact");
  }
  co_await peer.send(std::span(ping).first(0), tag, ur::priority::urgent);
}

ur::task<> echo_urgently(ur::channel& peer) {
  const ur::tag tag{1};
  std::vector<std::byte> message(urgent_size);
  for (;;) {
    const std::size_t length = co_await peer.recv(message, tag);
    if (length == 0) co_return;
    co_await peer.send(message, tag, ur::priority::urgent);
  }
}

}  // namespace

ur::task<> stream(side& self) {
  ur::channel peer = co_await self.open();
  bulk_flow flow(self, peer);
  co_await flow.run();
  co_await part(peer);
  if (!self.calling) flow.print_deliveries();
}

ur::task<> urgent(side& self) {
  ur::channel peer = co_await self.open();
  bulk_flow flow(self, peer);
  co_await self.ctx.sleep(200ms);
  cli::histogram round_trips;
  ur::task<> beside = self.calling ? ping_urgently(self, peer, round_trips) : echo_urgently(peer);
  const steady::time_point start = steady::now();
  co_await ur::when_all(flow.run(), std::move(beside));
  const seconds elapsed = steady::now() - start;
  co_await part(peer);
  if (!self.calling) co_return;
  std::printf("{\"bulk_bytes\": %s, \"seconds\": %g, \"p50_seconds\": %g, \"p99_seconds\": %g}\n",
              std::to_string(flow.bytes_sent()).c_str(), elapsed.count(),
              round_trips.percentile(50).count(), round_trips.percentile(99).count());
}

}  // namespace workloads
