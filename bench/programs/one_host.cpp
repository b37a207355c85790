// Two processes on one host, with default settings and a core each. Prints JSON.
//
// usage: one_host latency|bandwidth BYTES SECONDS
//
// As in ucx_perftest, each side uses one buffer and leaves it alone while the clock runs: at these
// speeds, filling and checking every message would be most of the work. The last one is checked.

#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <vector>

#include <usbrdma/usbrdma.hpp>

namespace {

namespace ur = usbrdma;
using steady = std::chrono::steady_clock;
using seconds = std::chrono::duration<double>;

struct plan {
  bool echoes;
  std::size_t size;
  seconds length;
};

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(what);
}

void pin_to_nth_cpu(int n) {
  cpu_set_t allowed;
  require(sched_getaffinity(0, sizeof allowed, &allowed) == 0, "sched_getaffinity failed");
  for (int cpu = 0; cpu != CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed) || n-- != 0) continue;
    CPU_ZERO(&allowed);
    CPU_SET(cpu, &allowed);
    return require(sched_setaffinity(0, sizeof allowed, &allowed) == 0, "sched_setaffinity failed");
  }
}

std::byte content_at(std::size_t index) { return static_cast<std::byte>(index % 251 + 1); }

ur::task<> serve(ur::context& ctx, plan work, int address_pipe) {
  ur::listener listener = ur::listen(ctx, "127.0.0.1:0");
  const std::string address = listener.addresses().at(0);
  require(write(address_pipe, address.data(), address.size()) > 0, "cannot pass the address on");
  ur::channel peer = co_await listener.accept();
  auto buffer = ctx.allocate<std::byte>(work.size);
  for (;;) {
    const std::size_t size = co_await peer.recv(buffer);
    if (size == 0) break;
    if (work.echoes) co_await peer.send(buffer);
  }
  for (std::size_t i = 0; i != work.size; ++i) require(buffer[i] == content_at(i), "wrong bytes");
  co_await peer.close();
}

/// The median of half the round trip, in microseconds.
ur::task<double> ping(ur::channel& peer, ur::region<std::byte>& buffer, seconds length) {
  std::vector<steady::duration> trips;
  trips.reserve(1 << 24);
  const steady::time_point start = steady::now();
  for (steady::time_point last = start;
       last - start < length && trips.size() != trips.capacity();) {
    co_await peer.send(buffer);
    const steady::time_point now = steady::now();
    trips.push_back(now - std::exchange(last, now));
    co_await peer.recv(buffer);
  }
  const auto middle = trips.begin() + std::ssize(trips) / 2;
  std::ranges::nth_element(trips, middle);
  co_return seconds(*middle).count() * 1e6 / 2;
}

/// Bytes a second, with one message at a time.
ur::task<double> stream(ur::channel& peer, ur::region<std::byte>& buffer, seconds length) {
  const steady::time_point start = steady::now();
  double sent = 0;
  while (steady::now() - start < length) {
    co_await peer.send(buffer);
    sent += static_cast<double>(buffer.size());
  }
  co_await peer.flush();
  co_return sent / seconds(steady::now() - start).count();
}

ur::task<double> call(ur::context& ctx, plan work, std::string address) {
  ur::channel peer = co_await ur::connect(ctx, address);
  auto buffer = ctx.allocate<std::byte>(work.size);
  for (std::size_t i = 0; i != work.size; ++i) buffer[i] = content_at(i);
  const auto measure = work.echoes ? ping : stream;
  co_await measure(peer, buffer, work.length / 10);
  const double figure = co_await measure(peer, buffer, work.length);

  std::uint64_t shared = 0;
  std::uint64_t all = 0;
  for (const ur::lane_info& lane : peer.lanes()) {
    all += lane.bytes_sent;
    if (lane.kind == ur::lane_kind::shm) shared += lane.bytes_sent;
  }
  require(shared > all / 100 * 99, "the bytes did not cross shared memory");
  co_await peer.send(buffer.slice(0, 0));
  co_await peer.close();
  co_return figure;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string what = argc == 4 ? argv[1] : "";
  const char* usage = "usage: one_host latency|bandwidth BYTES SECONDS";
  require(what == "latency" || what == "bandwidth", usage);
  const plan work{what == "latency", std::stoul(argv[2]), seconds(std::stod(argv[3]))};
  require(work.size > 0 && work.length > seconds::zero(), usage);

  std::array<int, 2> address_pipe{};
  require(pipe(address_pipe.data()) == 0, "pipe failed");
  const pid_t server = fork();
  require(server >= 0, "fork failed");
  pin_to_nth_cpu(server == 0 ? 1 : 0);
  ur::context ctx;
  if (server == 0) {
    require(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0, "prctl failed");
    ctx.run(serve(ctx, work, address_pipe[1]));
    return 0;
  }
  std::array<char, 64> address{};
  require(close(address_pipe[1]) == 0 && read(address_pipe[0], address.data(), 63) > 0,
          "the server did not start");
  const double figure = ctx.run(call(ctx, work, address.data()));
  int status = -1;
  require(waitpid(server, &status, 0) == server && status == 0, "the server failed");
  std::printf("{\"%s\": %.4f}\n", work.echoes ? "p50_microseconds" : "bytes_per_second", figure);
} catch (const std::exception& failure) {
  std::fprintf(stderr, "one_host: %s\n", failure.what());
  return 1;
}
