// usage: relay reduce|stream BYTES SECONDS, on every rank of a group
//
// Repeats an all-reduce, or a message from rank 0 to rank 2. Rank 2 prints as JSON when each ended,
// in seconds of the monotonic clock.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <exception>
#include <string>
#include <vector>

#include <usbrdma/usbrdma.hpp>

namespace ur = usbrdma;

namespace {

using words = std::vector<std::uint32_t>;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// The first word tells every rank at once that rank 0 has seen enough.
ur::task<> reduce(ur::group& world, std::size_t count, double end, std::vector<double>& times) {
  words data(count, 1);
  std::uint32_t expected = 1;
  for (data[0] = 0; data[0] == 0; times.push_back(now())) {
    data[0] = world.rank() == 0 && now() > end ? 1 : 0;
    co_await world.all_reduce(data, ur::reduce::sum);
    expected *= static_cast<std::uint32_t>(world.size());
    if (data.back() != expected) throw std::runtime_error("a wrong sum");
    if (expected < (1U << 24)) continue;
    if (std::count(data.begin() + 1, data.end(), expected) + 1 != std::ssize(data))
      throw std::runtime_error("a wrong sum");
    std::fill(data.begin() + 1, data.end(), expected = 1);
  }
}

/// An empty message is the last.
ur::task<> send_until(ur::channel& peer, const words& data, double end) {
  while (now() < end) co_await peer.send(data);
  co_await peer.send(std::span(data).first(0));
}

ur::task<> receive_all(ur::channel& peer, const words& expected, std::vector<double>& times) {
  words data(expected.size());
  for (;;) {
    const std::size_t count = co_await peer.recv(data);
    if (count == 0) co_return;
    if (data != expected) throw std::runtime_error("wrong bytes");
    times.push_back(now());
  }
}

ur::task<> stream(ur::group& world, std::size_t count, double end, std::vector<double>& times) {
  words data(count);
  for (std::size_t i = 0; i < count; ++i) data[i] = static_cast<std::uint32_t>(i * 2'654'435'761U);
  std::vector<ur::task<>> workers;
  for (int worker = 0; worker < 2; ++worker) {
    if (world.rank() == 0) workers.push_back(send_until(world.peer(2), data, end));
    if (world.rank() == 2) workers.push_back(receive_all(world.peer(0), data, times));
  }
  co_await ur::when_all(std::move(workers));
  co_await world.barrier();
}

ur::task<> run(ur::context& ctx, std::string mode, std::size_t bytes, double seconds) {
  ur::group world = co_await ur::join(ctx);
  std::vector<double> times;
  const auto work = mode == "reduce" ? reduce : stream;
  co_await work(world, bytes / 4, now() + seconds, times);
  co_await world.close();
  if (world.rank() != 2) co_return;
  std::string list;
  for (const double time : times) list += (list.empty() ? "" : ", ") + std::to_string(time);
  std::printf("[%s]\n", list.c_str());
}

}  // namespace

int main(int count, char** arguments) try {
  const std::string mode = count == 4 ? arguments[1] : "";
  if ((mode != "reduce" && mode != "stream") || std::stoul(arguments[2]) < 8)
    throw std::invalid_argument("usage: relay reduce|stream BYTES SECONDS, with at least 8 bytes");
  ur::context ctx;
  ctx.run(run(ctx, mode, std::stoul(arguments[2]), std::stod(arguments[3])));
} catch (const std::exception& failure) {
  static_cast<void>(std::fprintf(stderr, "relay: %s\n", failure.what()));
  return 1;
}
