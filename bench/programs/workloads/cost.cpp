// What channels cost: memory under load, CPU when idle, and time when there are many.

#include <sys/resource.h>

#include <array>
#include <cstdio>
#include <ctime>
#include <vector>

#include "side.hpp"

namespace workloads {
namespace {

ur::task<std::size_t> flood(side& self, ur::channel& peer, std::span<const std::byte> message) {
  const steady::time_point deadline = self.deadline();
  std::size_t bytes = 0;
  for (; steady::now() < deadline; bytes += message.size()) co_await peer.send(message);
  co_await peer.send(message.first(0));
  co_return bytes;
}

/// Starts late, so that whatever the channel would buffer, it does.
ur::task<> drain(side& self, ur::channel& peer, std::span<std::byte> buffer) {
  co_await self.ctx.sleep(self.length / 4);
  for (std::size_t length = 1; length != 0;) length = co_await peer.recv(buffer);
}

using small_message = std::array<std::byte, 64>;

ur::task<> echo_small(ur::channel& peer) {
  small_message message{};
  for (;;) {
    const std::size_t length = co_await peer.recv(message);
    if (length == 0) co_return;
    co_await peer.send(message);
  }
}

ur::task<> take_turns(side& self, std::vector<ur::channel>& peers) {
  small_message message{};
  for (const bool timed : {false, true}) {
    const steady::time_point start = steady::now();
    const steady::time_point deadline = timed ? self.deadline() : start + 200ms;
    std::size_t round_trips = 0;
    for (; steady::now() < deadline; round_trips += peers.size()) {
      for (ur::channel& peer : peers) {
        co_await peer.send(message);
        co_await peer.recv(message);
      }
    }
    if (!timed) continue;
    std::printf("{\"round_trips\": %zu, \"seconds\": %g}\n", round_trips,
                seconds(steady::now() - start).count());
  }
  for (ur::channel& peer : peers) co_await peer.send(std::span(message).first(0));
}

void allow_many_descriptors() {
  rlimit limit{};
  require(::getrlimit(RLIMIT_NOFILE, &limit) == 0, "the descriptor limit can be read");
  limit.rlim_cur = limit.rlim_max;
  require(::setrlimit(RLIMIT_NOFILE, &limit) == 0, "the descriptor limit can be raised");
}

}  // namespace

/// The peak of resident memory, less the program at its start and its two buffers. That leaves out
/// the kernel's socket buffers. The number is the message size.
ur::task<> memory(side& self) {
  const std::size_t size = self.numbers.at(0);
  ur::channel peer = co_await self.open();
  const std::vector<std::byte> outgoing(size, std::byte{1});
  std::vector<std::byte> incoming(size, std::byte{2});
  const auto totals =
      co_await ur::when_all(flood(self, peer, outgoing), drain(self, peer, incoming));
  require(incoming == outgoing, "the messages are intact");
  const std::int64_t own = resident_bytes("VmHWM:") - self.resident_before_the_context -
                           static_cast<std::int64_t>(2 * size);
  co_await part(peer);
  std::printf("{\"bytes\": %zu, \"own_bytes\": %s}\n", std::get<0>(totals),
              std::to_string(own).c_str());
}

/// The CPU time of all threads.
ur::task<> idle(side& self) {
  ur::channel peer = co_await self.open();
  co_await self.ctx.sleep(500ms);
  const std::clock_t before = std::clock();
  co_await self.ctx.sleep(self.length);
  const std::clock_t spent = std::clock() - before;
  const std::size_t lanes = peer.lanes().size();
  co_await part(peer);
  std::printf("{\"cpu_seconds\": %g, \"lanes\": %zu}\n",
              static_cast<double>(spent) / CLOCKS_PER_SEC, lanes);
}

/// The numbers are the channels, and the receives that wait in vain on the first of them.
ur::task<> crowd(side& self) {
  allow_many_descriptors();
  std::vector<ur::channel> peers;
  while (peers.size() < self.numbers.at(0)) {
    ur::channel peer = co_await self.open();
    peers.push_back(std::move(peer));
  }
  small_message unused{};
  auto among_waiters = [&](ur::scope& waiters) -> ur::task<> {
    for (std::uint64_t i = 1; i <= self.numbers.at(1); ++i) {
      waiters.spawn(peers.front().recv(unused, ur::tag{i}));
    }
    std::vector<ur::task<>> work;
    if (self.calling) {
      work.push_back(take_turns(self, peers));
    } else {
      for (ur::channel& peer : peers) work.push_back(echo_small(peer));
    }
    co_await ur::when_all(std::move(work));
    waiters.request_stop();
  };
  co_await ur::with_scope(among_waiters);
  for (ur::channel& peer : peers) co_await part(peer);
}

}  // namespace workloads
