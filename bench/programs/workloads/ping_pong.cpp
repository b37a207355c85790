// Round trips of messages of one size, which is the number. As in ucx_perftest, each side posts its
// next receive without waiting for its send to complete.

#include <cstdio>
#include <vector>

#include "bench/histogram.hpp"
#include "side.hpp"

namespace workloads {
namespace {

/// The first and last word of a message hold the number of its round. Round 0 is the last.
using message = std::vector<std::uint32_t>;

void stamp(message& words, std::uint32_t round) { words.front() = words.back() = round; }

bool is_stamped(const message& words, std::uint32_t round) {
  return words.front() == round && words.back() == round;
}

ur::task<> ping(side& self, ur::channel& peer, message& out, message& in) {
  cli::histogram one_way;
  const steady::time_point warm = steady::now() + 100ms;
  const steady::time_point deadline = self.deadline() + 100ms;
  std::uint32_t round = 1;
  for (steady::time_point start = steady::now(); start < deadline; ++round) {
    stamp(out, round);
    co_await ur::when_all(peer.recv(in), peer.send(out));
    require(is_stamped(in, round), "the answer is that of this round");
    const steady::time_point end = steady::now();
    if (start > warm) one_way.add((end - start) / 2);
    start = end;
  }
  stamp(out, 0);
  co_await peer.send(out);
  std::printf("{\"bytes\": %zu, \"p50_seconds\": %g}\n", round * out.size() * sizeof out[0],
              one_way.percentile(50).count());
}

ur::task<> pong(ur::channel& peer, message& out, message& in) {
  co_await peer.recv(in);
  for (std::uint32_t round = 1; !is_stamped(in, 0); ++round) {
    require(is_stamped(in, round), "the message is that of this round");
    stamp(out, round);
    co_await ur::when_all(peer.recv(in), peer.send(out));
  }
}

}  // namespace

ur::task<> ping_pong(side& self) {
  ur::channel peer = co_await self.open();
  message out(self.numbers.at(0) / sizeof(std::uint32_t), 1);
  message in(out.size());
  ur::task<> rounds = self.calling ? ping(self, peer, out, in) : pong(peer, out, in);
  co_await std::move(rounds);
  co_await part(peer);
}

}  // namespace workloads
