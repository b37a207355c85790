// Large answers to small questions, with pauses between them: how logits reach a sampler.

#include <cstdio>
#include <vector>

#include "bench/histogram.hpp"
#include "bench/pattern.hpp"
#include "side.hpp"

namespace workloads {
namespace {

constexpr std::uint64_t no_more_questions = ~std::uint64_t{0};

cli::pattern answer_to(std::uint64_t question) {
  return {0, question, cli::pattern::cover::sampled};
}

ur::task<> give_answers(ur::channel& peer, std::span<std::byte> buffer) {
  for (;;) {
    const auto question = co_await peer.recv_value<std::uint64_t>();
    if (question == no_more_questions) co_return;
    answer_to(question).fill(buffer);
    co_await peer.send(buffer);
  }
}

ur::task<> ask(side& self, ur::channel& peer, std::span<std::byte> buffer) {
  const std::chrono::microseconds pause(self.numbers.at(1));
  const steady::time_point deadline = self.deadline();
  cli::histogram times;
  std::size_t bytes = 0;
  for (std::uint64_t question = 0; steady::now() < deadline; ++question) {
    co_await self.ctx.sleep(pause);
    const steady::time_point start = steady::now();
    co_await peer.send_value(question);
    const std::size_t length = co_await peer.recv(buffer);
    times.add(steady::now() - start);
    require(length == buffer.size() && !answer_to(question).mismatch(buffer),
            "the answer is intact");
    bytes += length;
  }
  co_await peer.send_value(no_more_questions);
  std::printf("{\"bytes\": %zu, \"lanes\": %zu, \"p50_seconds\": %g, \"p99_seconds\": %g}\n", bytes,
              peer.lanes().size(), times.percentile(50).count(), times.percentile(99).count());
}

}  // namespace

/// The numbers are the size of an answer, and the pause in microseconds. There is no warm-up: what
/// it costs to learn of the lanes is part of the result.
ur::task<> answers(side& self) {
  ur::channel peer = co_await self.open();
  std::vector<std::byte> buffer(self.numbers.at(0));
  ur::task<> work = self.calling ? ask(self, peer, buffer) : give_answers(peer, buffer);
  co_await std::move(work);
  co_await part(peer);
}

}  // namespace workloads
