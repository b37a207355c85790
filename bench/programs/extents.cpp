// Writes the blocks of a paged cache to shuffled blocks of the peer's, and prints figures as JSON.

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <new>
#include <random>

#include "workloads/side.hpp"

namespace workloads {
namespace {

std::atomic<std::size_t> allocations = 0;

using word = std::uint64_t;

constexpr std::size_t words_in(std::size_t bytes) { return bytes / sizeof(word); }
constexpr std::size_t request_words = words_in(1 << 20);

enum class form : std::uint8_t { one_write, extents, separate_writes };

/// What both sides know of the cache. A separate request has its place after the blocks.
struct cache_plan {
  cache_plan(form chosen, std::size_t bytes, std::size_t block_bytes)
      : how(chosen), words(words_in(bytes)) {
    const std::size_t block = how == form::one_write ? words : words_in(block_bytes);
    std::mt19937_64 random(1);
    for (std::size_t at = 0; at < words; at += block) blocks.push_back({0, at, block});
    std::shuffle(blocks.begin(), blocks.end(), random);
    for (std::size_t i = 0; i < blocks.size(); ++i) blocks[i].local = i * block;
    std::shuffle(blocks.begin(), blocks.end(), random);
  }

  form how;
  std::size_t words;
  std::vector<ur::extent> blocks;
};

struct writer {
  ur::task<> write_all() const {
    if (plan->how == form::one_write) co_return co_await peer->write(cache, target);
    if (plan->how == form::extents) co_return co_await peer->write(cache, target, plan->blocks);
    std::vector<decltype(peer->write(cache, target))> writes;
    writes.reserve(plan->blocks.size());
    for (const ur::extent& each : plan->blocks) {
      writes.push_back(peer->write(cache.subspan(each.local, each.count),
                                   target.slice(each.remote, each.count)));
    }
    co_await ur::when_all(std::move(writes));
  }

  side* self;
  const cache_plan* plan;
  ur::channel* peer;
  std::span<const word> cache;
  ur::remote<word> target;
};

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values.at(values.size() / 2);
}

ur::task<> throughput(const writer& out) {
  const steady::time_point start = steady::now();
  std::size_t bytes = 0;
  for (const auto end = out.self->deadline(); steady::now() < end; bytes += out.cache.size_bytes())
    co_await out.write_all();
  std::printf("{\"bytes\": %zu, \"seconds\": %g}\n", bytes, seconds(steady::now() - start).count());
}

/// Each request starts right after the large write has.
ur::task<> request_beside(const writer& out) {
  std::vector<double> times;
  steady::time_point start;
  const auto request = [&]() -> ur::task<> {
    co_await out.peer->write(out.cache.first(request_words),
                             out.target.slice(out.plan->words, request_words));
    times.push_back(seconds(steady::now() - start).count());
  };
  for (const auto end = out.self->deadline(); steady::now() < end;) {
    start = steady::now();
    co_await ur::when_all(out.write_all(), request());
  }
  std::printf("{\"bytes\": %zu, \"seconds\": %g}\n", times.size() * out.cache.size_bytes(),
              median(times));
}

ur::task<> cancellation(const writer& out) {
  std::vector<double> times;
  std::vector<double> counts;
  steady::time_point start;
  const auto write = [&]() -> ur::task<> {
    const std::size_t before = allocations;
    const ur::result<> outcome = co_await ur::attempt(out.write_all());
    const std::size_t count = allocations - before;
    if (outcome) co_return;  // The loop was held up for so long that the write finished.
    require(outcome.code() == ur::errc::cancelled, "the write is cancelled");
    times.push_back(seconds(steady::now() - start).count());
    counts.push_back(static_cast<double>(count));
  };
  const auto interrupt = [&]() -> ur::task<> {
    co_await out.self->ctx.sleep(20ms);
    start = steady::now();
  };
  for (const auto end = out.self->deadline(); steady::now() < end;)
    co_await ur::when_any(write(), interrupt());
  std::printf("{\"bytes\": %zu, \"seconds\": %g, \"allocations\": %g}\n", out.cache.size_bytes(),
              median(times), median(counts));
}

using measurement = ur::task<> (*)(const writer&);

ur::task<> call(side& self, const cache_plan& plan, measurement measure) {
  ur::channel peer = co_await self.open();
  ur::region<word> cache = self.ctx.allocate<word>(plan.words);
  for (const ur::extent& each : plan.blocks) {
    for (std::size_t i = 0; i < each.count; ++i) cache[each.local + i] = each.remote + i;
  }
  const auto target = co_await peer.recv_value<ur::remote<word>>();
  const writer out{&self, &plan, &peer, cache, target};
  co_await out.write_all();
  co_await measure(out);
  co_await peer.send_value(true);
  co_await part(peer);
}

ur::task<> listen(side& self, const cache_plan& plan) {
  ur::channel peer = co_await self.open();
  ur::region<word> cache = self.ctx.allocate<word>(plan.words + request_words);
  std::fill(cache.begin(), cache.end(), ~word{0});
  const ur::grant<word> grant = peer.expose(cache, ur::access::write);
  co_await peer.send_value(grant.remote());
  co_await peer.recv_value<bool>();
  for (std::size_t i = 0; i < plan.words; ++i) require(cache[i] == i, "each word is in its place");
  co_await part(peer);
}

}  // namespace
}  // namespace workloads

[[gnu::noinline]] void* operator new(std::size_t size) {
  workloads::allocations.fetch_add(1, std::memory_order_relaxed);
  if (void* memory = std::malloc(std::max<std::size_t>(size, 1))) return memory;
  throw std::bad_alloc();
}

[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*size*/) noexcept { operator delete(memory); }

int main(int argc, char** argv) {
  using namespace workloads;
  const std::map<std::string, measurement> measurements{
      {"throughput", throughput}, {"beside", request_beside}, {"cancel", cancellation}};
  const std::map<std::string, form> forms{{"one-write", form::one_write},
                                          {"extents", form::extents},
                                          {"separate-writes", form::separate_writes}};
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() != 7 || !measurements.contains(words[2]) || !forms.contains(words[3])) {
    std::fputs("usage: extents call|listen ADDRESS MEASUREMENT FORM BYTES BLOCK_BYTES SECONDS\n",
               stderr);
    return 2;
  }
  try {
    side self;
    self.calling = words[0] == "call";
    self.address = words[1];
    self.length = seconds(std::stod(words[6]));
    const cache_plan plan(forms.at(words[3]), std::stoull(words[4]), std::stoull(words[5]));
    self.ctx.run(self.calling ? call(self, plan, measurements.at(words[2])) : listen(self, plan));
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "extents: %s\n", failure.what());
    return 1;
  }
}
