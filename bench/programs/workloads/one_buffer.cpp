// Bulk messages as `ucx_perftest -t tag_bw` sends them: each side has one buffer, which all its
// operations in flight share, and nothing touches the bytes while the clock runs.

#include <cstdio>
#include <vector>

#include "bench/pattern.hpp"
#include "side.hpp"

namespace workloads {
namespace {

ur::task<> send_until(steady::time_point deadline, ur::channel& peer,
                      std::span<const std::byte> buffer, std::size_t& bytes) {
  for (; steady::now() < deadline; bytes += buffer.size()) co_await peer.send(buffer);
  co_await peer.send(buffer.first(0));
}

ur::task<> receive_until_empty(ur::channel& peer, std::span<std::byte> buffer) {
  for (std::size_t length = 1; length != 0;) length = co_await peer.recv(buffer);
}

}  // namespace

/// The numbers are the size of a message, and how many are in flight. A tenth of the time is spent
/// again beforehand, as a warm-up.
ur::task<> one_buffer(side& self) {
  ur::channel peer = co_await self.open();
  ur::region<std::byte> memory = self.ctx.allocate<std::byte>(self.numbers.at(0));
  const std::span<std::byte> buffer = memory.slice(0, self.numbers.at(0));
  const cli::pattern contents(0, 0);
  if (self.calling) contents.fill(buffer);
  std::size_t bytes = 0;
  seconds elapsed{};
  for (const seconds length : {self.length / 10, self.length}) {
    const steady::time_point start = steady::now();
    const auto deadline = start + std::chrono::duration_cast<steady::duration>(length);
    bytes = 0;
    std::vector<ur::task<>> streams;
    while (streams.size() < self.numbers.at(1)) {
      streams.push_back(self.calling ? send_until(deadline, peer, buffer, bytes)
                                     : receive_until_empty(peer, buffer));
    }
    co_await ur::when_all(std::move(streams));
    elapsed = steady::now() - start;
  }
  require(!contents.mismatch(buffer), "the buffer is intact");
  co_await part(peer);
  if (self.calling) std::printf("{\"bytes\": %zu, \"seconds\": %g}\n", bytes, elapsed.count());
}

}  // namespace workloads
