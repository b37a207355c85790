// Counts the verbs calls that each end of a channel makes on the model of the USB4 driver, where
// every one is a system call. Each end has a thread and a context of its own, with default
// settings.
//
// usage: verbs_calls WORKLOAD SECONDS

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <string>
#include <vector>

#include <usbrdma/usbrdma.hpp>

#include "verbs/model/fabric.hpp"

namespace ur = usbrdma;
using namespace std::chrono_literals;

void model::report(const std::string& fault) {
  std::fprintf(stderr, "verbs_calls: %s\n", fault.c_str());
  std::_Exit(1);
}

namespace {

constexpr std::size_t small = 64;
constexpr std::size_t burst = 64;
constexpr std::size_t mebibytes = 4;
constexpr std::size_t large = mebibytes << 20;
constexpr int rounds_in_a_batch = 50;

struct end {
  ur::context& ctx;
  ur::channel peer;
  ur::region<std::byte> memory = ctx.allocate<std::byte>(large);
  std::vector<std::byte> plain = std::vector<std::byte>(large);
  ur::remote<std::byte> theirs{};

  std::span<std::byte> message(std::size_t index = 0) { return memory.slice(index * small, small); }
};

ur::task<> send_small(end& own, std::size_t index) { co_await own.peer.send(own.message(index)); }
ur::task<> take_small(end& own) { co_await own.peer.recv(own.message()); }

ur::task<> ping(end& own) {
  co_await send_small(own, 0);
  co_await take_small(own);
}

ur::task<> pong(end& own) {
  co_await take_small(own);
  co_await send_small(own, 0);
}

ur::task<> send_one(end& own) { return send_small(own, 0); }

ur::task<> send_after_sleep(end& own) {
  co_await own.ctx.sleep(300us);
  co_await send_small(own, 0);
}

ur::task<> send_burst(end& own) {
  std::vector<ur::task<>> sends;
  sends.reserve(burst);
  for (std::size_t i = 0; i < burst; ++i) sends.push_back(send_small(own, i));
  co_await ur::when_all(std::move(sends));
  co_await own.peer.flush();
}

ur::task<> take_burst(end& own) {
  for (std::size_t i = 0; i < burst; ++i) co_await take_small(own);
}

ur::task<> send_region(end& own) { co_await own.peer.send(own.memory); }
ur::task<> send_plain(end& own) { co_await own.peer.send(own.plain); }
ur::task<> take_large(end& own) { co_await own.peer.recv(own.memory); }
ur::task<> write_region(end& own) { co_await own.peer.write(own.memory, own.theirs); }
ur::task<> read_region(end& own) { co_await own.peer.read(own.memory, own.theirs); }

struct workload {
  std::string_view name;
  /// The messages, or the MiB, in one round, and the least that they put on the cable.
  std::size_t units;
  std::size_t bytes;
  ur::task<> (*initiate)(end&);
  /// Null if the target only has to grant its memory.
  ur::task<> (*serve)(end&);
};

constexpr std::array<workload, 8> workloads{{
    {"ping-pong", 2, 2 * small, ping, pong},
    {"stream", 1, small, send_one, take_small},
    {"after-sleep", 1, small, send_after_sleep, take_small},
    {"burst", burst, (burst * small), send_burst, take_burst},
    {"send", mebibytes, large, send_region, take_large},
    {"send-plain", mebibytes, large, send_plain, take_large},
    {"write", mebibytes, large, write_region, nullptr},
    {"read", mebibytes, large, read_region, nullptr},
}};

constexpr ur::tag control{1};

ur::task<> serve(ur::context& ctx, ur::listener& door, const workload& work) {
  ur::channel peer = co_await door.accept();
  end own{ctx, std::move(peer)};
  ur::grant<std::byte> grant;
  if (work.serve == nullptr) grant = own.peer.expose(own.memory, ur::access::read_write);
  co_await own.peer.send_value(grant.remote(), control);
  for (;;) {
    const bool more = co_await own.peer.recv_value<bool>(control);
    if (!more) break;
    for (int i = 0; i < rounds_in_a_batch && work.serve != nullptr; ++i) co_await work.serve(own);
  }
  co_await own.peer.close();
}

/// The message that announces a batch counts against the workload.
ur::task<> run_batch(end& own, const workload& work) {
  co_await own.peer.send_value(true, control);
  for (int i = 0; i < rounds_in_a_batch; ++i) co_await work.initiate(own);
}

ur::task<> measure(ur::context& ctx, std::string address, const model::fabric& fabric,
                   const workload& work, std::chrono::duration<double> length) {
  ur::channel_options options;
  options.lanes = "verbs:" + fabric.devices_of(0).at(0);
  ur::channel peer = co_await ur::connect(ctx, address, options);
  end own{ctx, std::move(peer)};
  own.theirs = co_await own.peer.recv_value<ur::remote<std::byte>>(control);
  co_await run_batch(own, work);
  co_await own.peer.flush();

  const std::array before{fabric.calls(0).data_path(), fabric.calls(1).data_path()};
  const std::uint64_t carried_before = fabric.carried(0).total();
  const auto deadline = std::chrono::steady_clock::now() + length;
  std::size_t rounds = 0;
  for (; rounds == 0 || std::chrono::steady_clock::now() < deadline; rounds += rounds_in_a_batch) {
    co_await run_batch(own, work);
  }
  co_await own.peer.flush();
  if (fabric.carried(0).total() - carried_before < rounds * work.bytes) {
    model::report("the cable carried less than was sent");
  }
  const auto calls_of = [&](int host) {
    const std::uint64_t calls = fabric.calls(host).data_path() - before.at(host);
    return static_cast<double>(calls) / static_cast<double>(rounds * work.units);
  };
  std::printf("{\"initiator\": %.4f, \"target\": %.4f}\n", calls_of(0), calls_of(1));
  co_await own.peer.send_value(false, control);
  co_await own.peer.close();
}

void run_target(const model::fabric& fabric, const workload& work,
                std::promise<std::string>& address) try {
  ur::context ctx;
  ur::channel_options options;
  options.lanes = "verbs:" + fabric.devices_of(1).at(0);
  ur::listener door = ur::listen(ctx, "127.0.0.1:0", options);
  address.set_value(door.addresses().at(0));
  ctx.run(serve(ctx, door, work));
} catch (const std::exception& failure) {
  model::report(failure.what());
}

void run_initiator(const model::fabric& fabric, const workload& work, const std::string& address,
                   std::chrono::duration<double> length) try {
  ur::context ctx;
  ctx.run(measure(ctx, address, fabric, work, length));
} catch (const std::exception& failure) {
  model::report(failure.what());
}

}  // namespace

int main(int argc, char** argv) try {
  const auto* work = std::ranges::find(workloads, argc == 3 ? argv[1] : "", &workload::name);
  if (work == workloads.end()) throw std::invalid_argument("usage: verbs_calls WORKLOAD SECONDS");
  const std::chrono::duration<double> length(std::stod(argv[2]));
  const model::fabric fabric{model::cable_plan()};
  std::promise<std::string> address;
  std::future<std::string> listening = address.get_future();
  const std::jthread target([&] { run_target(fabric, *work, address); });
  run_initiator(fabric, *work, listening.get(), length);
} catch (const std::exception& failure) {
  model::report(failure.what());
}
