// A channel used from plain functions, through handles, beside the same in a coroutine.
//
// usage: progress coroutine|handle|overlap call|listen ADDRESS SECONDS

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include <usbrdma/usbrdma.hpp>

namespace ur = usbrdma;

namespace {

using namespace std::chrono_literals;
using steady = std::chrono::steady_clock;
using seconds = std::chrono::duration<double>;
using message = std::array<std::byte, 64>;

/// Times round trips, after a warm-up.
class round_trips {
 public:
  explicit round_trips(seconds length) : length_(length) { times_.reserve(std::size_t{1} << 22); }

  /// Ends the last round trip, and says whether to make another.
  bool next() {
    const steady::time_point before = std::exchange(last_, steady::now());
    if (before > start_) times_.push_back(last_ - before);
    return last_ - start_ < length_;
  }

  void report() {
    std::ranges::sort(times_);
    const auto at = [&](std::size_t percent) { return times_.at(times_.size() * percent / 100); };
    std::printf("{\"count\": %zu, \"p50_seconds\": %g, \"p99_seconds\": %g}\n", times_.size(),
                seconds(at(50)).count(), seconds(at(99)).count());
  }

 private:
  seconds length_;
  steady::time_point last_ = steady::now();
  steady::time_point start_ = last_ + 200ms;
  std::vector<steady::duration> times_;
};

ur::task<> ping(ur::channel& peer, round_trips& timer) {
  for (message buffer{}; timer.next();) {
    co_await peer.send(buffer);
    co_await peer.recv(buffer);
  }
}

ur::task<> echo(ur::channel& peer) {
  for (message buffer{};;) {
    const std::size_t length = co_await peer.recv(buffer);
    if (length == 0) co_return;
    co_await peer.send(buffer);
  }
}

void ping_by_handles(ur::context& ctx, ur::channel& peer, round_trips& timer) {
  for (message buffer{}; timer.next();) {
    ctx.start(peer.send(buffer)).get();
    ctx.start(peer.recv(buffer)).get();
  }
}

void echo_by_handles(ur::context& ctx, ur::channel& peer) {
  for (message buffer{}; ctx.start(peer.recv(buffer)).get() != 0;)
    ctx.start(peer.send(buffer)).get();
}

/// Takes about as long on 4 x 2 Gb/s as the computing does, so with no overlap the rate halves.
constexpr std::size_t overlap_words = (std::size_t{96} << 20) / sizeof(std::uint64_t);

void send_while_computing(ur::context& ctx, ur::channel& peer, seconds length) {
  ur::region<std::uint64_t> data = ctx.allocate<std::uint64_t>(overlap_words);
  std::iota(data.begin(), data.end(), 0);
  ctx.run(peer.send(data));
  const steady::time_point start = steady::now();
  std::size_t bytes = 0;
  for (; steady::now() - start < length; bytes += data.size_bytes()) {
    ur::task_handle<> sending = ctx.start(peer.send(data));
    for (const auto end = steady::now() + 100ms; steady::now() < end;) continue;
    sending.get();
  }
  std::printf("{\"bytes\": %zu, \"seconds\": %g}\n", bytes, seconds(steady::now() - start).count());
}

void receive_all(ur::context& ctx, ur::channel& peer) {
  ur::region<std::uint64_t> data = ctx.allocate<std::uint64_t>(overlap_words);
  while (ctx.run(peer.recv(data)) != 0) continue;
  for (std::size_t i = 0; i < data.size(); ++i) {
    if (data[i] != i) throw std::runtime_error("wrong bytes arrived");
  }
}

void call(const std::string& way, ur::context& ctx, const std::string& address, seconds length) {
  ur::channel peer = ctx.run(ur::connect(ctx, address));
  round_trips timer(length);
  if (way == "overlap") {
    send_while_computing(ctx, peer, length);
  } else {
    way == "handle" ? ping_by_handles(ctx, peer, timer) : ctx.run(ping(peer, timer));
    timer.report();
  }
  ctx.run(peer.send(std::span<std::byte>()));
  ctx.run(peer.close());
}

void serve(const std::string& way, ur::context& ctx, const std::string& address) {
  ur::listener listener = ur::listen(ctx, address);
  ur::channel peer = ctx.run(listener.accept());
  if (way == "overlap") receive_all(ctx, peer);
  if (way == "handle") echo_by_handles(ctx, peer);
  if (way == "coroutine") ctx.run(echo(peer));
  ctx.run(peer.close());
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() != 4) {
    std::fputs("usage: progress coroutine|handle|overlap call|listen ADDRESS SECONDS\n", stderr);
    return 2;
  }
  try {
    ur::context_options options;
    options.shared = words[0] != "coroutine";
    ur::context ctx(options);
    if (words[1] == "call") {
      call(words[0], ctx, words[2], seconds(std::stod(words[3])));
    } else {
      serve(words[0], ctx, words[2]);
    }
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "progress: %s\n", failure.what());
    return 1;
  }
}
