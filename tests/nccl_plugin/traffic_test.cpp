// Messages on connections that share a channel, and the cables that carry them.

#include <fstream>

#include "scenes.hpp"

namespace {

using nccl::status;
using test::demand;
using test::large;
using test::on_one_machine;
using test::set_variable;
using test::small;
using test::stall;

constexpr std::size_t first_large = 61;

std::vector<std::size_t> sixty_four_rooms(std::size_t largest) {
  std::vector<std::size_t> rooms(64, 1000);
  rooms[first_large] = 40'000;
  rooms[62] = rooms[63] = largest;
  return rooms;
}

/// Keeps traffic going while rank 0 does `mischief`, and for a while afterwards.
void exchange_during(const test::rank& me, test::mesh& mesh, std::size_t first,
                     const std::function<void()>& mischief) {
  std::future<void> busy = std::async(std::launch::async, [&] {
    std::this_thread::sleep_for(50ms);
    if (me.number == 0) mischief();
  });
  for (bool over = false; !over;) {
    const bool mine = busy.wait_for(0s) == std::future_status::ready;
    over = me.swap(mine) && mine;
    mesh.exchange(nccl::max_requests, first);
  }
  busy.get();
  me.barrier();
}

void check_log_of_one_quiet_channel() {
  const std::string log = nccl::host::log();
  const std::size_t first = log.find("channel to");
  demand(first != std::string::npos && first == log.rfind("channel to"));
  demand(log.find("WARN") == std::string::npos);
}

}  // namespace

TEST_CASE("each send fills the buffer with its tag in the oldest grouped receive") {
  test::on_two_ranks([](const test::rank& me) {
    const nccl::host net(PLUGIN, 8);
    const test::mesh mesh(net, &me, {1});
    constexpr int room = 50'000;
    const auto length_of = [](int group, int tag) { return 1 + group + (tag * 7'000); };
    std::vector<std::vector<std::byte>> sent;
    std::vector<void*> sends;
    for (int tag = 7; tag >= 0; --tag) {
      for (int group = 0; group < 32; ++group) {
        auto& data = sent.emplace_back(length_of(group, tag), std::byte((8 * group) + tag));
        sends.push_back(net.try_send(mesh.out[0].get(), data, nullptr, tag));
      }
    }
    demand(std::ranges::count(sends, nullptr) == 0);
    demand(net.try_send(mesh.out[0].get(), {}, nullptr) == nullptr);

    std::vector<std::byte> memory(8UL * room);
    std::array tags{3, 1, 4, 0, 5, 2, 6, 7};
    for (int group = 0; group < 32; ++group) {
      std::array<void*, 8> buffers{};
      std::array<int, 8> sizes{};
      sizes.fill(room);
      for (std::size_t i = 0; i < 8; ++i) buffers.at(i) = &memory[i * room];
      void* request = nullptr;
      demand(net.v8->irecv(mesh.in[0].get(), 8, buffers.data(), sizes.data(), tags.data(), nullptr,
                           &request) == status::success);
      test::poll([&] {
        int done = 0;
        demand(net.v8->test(request, &done, sizes.data()) == status::success);
        return done != 0;
      });
      for (std::size_t i = 0; i < 8; ++i) {
        const std::span arrived = std::span(memory).subspan(i * room, sizes.at(i));
        demand(std::ranges::count(arrived, std::byte((8 * group) + tags.at(i))) ==
               length_of(group, tags.at(i)));
      }
    }
    for (void* each : sends) test::poll([&] { return net.test(each); });
    me.barrier();
  });
}

TEST_CASE("64 connections each way share one channel, and do not notice a lost cable") {
  if (!test::hosts::available()) return;
  for (const int version : {8, 11}) {
    CAPTURE(version);
    const test::hosts bed("up 300mbit 300mbit 300mbit");
    test::on_two_ranks([&](const test::rank& me) {
      bed.enter(me.number);
      const nccl::host net(PLUGIN, version);
      test::mesh mesh(net, &me, sixty_four_rooms(large));
      mesh.exchange(3 * nccl::max_requests);
      for (const std::uint64_t sent : bed.bytes_sent(me.number)) demand(sent > 1'000'000);
      me.barrier();

      exchange_during(me, mesh, 0, [&] { bed(version == 8 ? "pull 0" : "mute 0"); });
      const std::vector<std::uint64_t> before = bed.bytes_sent(me.number);
      me.barrier();
      mesh.exchange(nccl::max_requests);
      const std::vector<std::uint64_t> after = bed.bytes_sent(me.number);
      demand(after[0] - before[0] < 1'000'000);
      demand(after[1] - before[1] > 500'000 && after[2] - before[2] > 500'000);
      check_log_of_one_quiet_channel();
      me.barrier();
    });
  }
}

TEST_CASE("a peer's cables to other machines are left alone") {
  if (!test::hosts::available()) return;
  const test::hosts bed("ring 3");
  test::on_two_ranks([&](const test::rank& me) {
    bed.enter(me.number + 1);
    const nccl::host net(PLUGIN, 11);
    test::mesh(net, &me, {large}).exchange(8);
    demand(nccl::host::log().find("over tcp:cable1\n") != std::string::npos);
    me.barrier();
  });
}

TEST_CASE("connections that nobody reads hold up no other, and lose nothing") {
  on_one_machine([](const test::rank& me, const nccl::host& net) {
    test::mesh mesh(net, &me, {small, large, 1000, large});
    const std::size_t sent = stall(mesh.out[0]);
    for (std::size_t i = 0; i < nccl::max_requests; ++i) mesh.out[1].start(large);
    me.barrier();
    mesh.exchange(100, 2);
    demand(!mesh.out[0].is_last_done());
    me.barrier();

    for (std::size_t i = 0; i < sent; ++i) {
      mesh.in[0].start(small);
      mesh.in[0].finish();
    }
    for (std::size_t i = 0; i < nccl::max_requests; ++i) mesh.in[1].start(large);
    for (test::comm* each : {&mesh.in[1], &mesh.out[0], &mesh.out[1]}) each->finish();
    me.barrier();
  });
}

TEST_CASE("the devices of NCCL_IB_HCA carry 64 connections, and one may be pulled" *
          doctest::test_suite("soft-roce")) {
  const auto sent_on = [](int cable) {
    std::uint64_t count = 0;
    std::ifstream("/sys/class/net/l" + std::to_string(cable) + "a/statistics/tx_bytes") >> count;
    return count;
  };
  test::on_two_ranks([&](const test::rank& me) {
    set_variable("USBRDMA_LANES", "verbs");
    set_variable("NCCL_IB_HCA", me.number == 0 ? "=rxe0:1,rxe2:1" : "^rxe0,rxe2");
    const nccl::host net(PLUGIN, me.number == 0 ? 8 : 11);
    const std::array before{sent_on(0), sent_on(1)};
    test::mesh mesh(net, &me, sixty_four_rooms(64 << 10));
    for (const char* other : {me.number == 0 ? "rxe1" : "rxe0", me.number == 0 ? "rxe3" : "rxe2"}) {
      demand(nccl::host::log().find(other) == std::string::npos);
    }
    mesh.exchange(4);
    test::poll([&] {
      mesh.exchange(nccl::max_requests, first_large);
      const bool used = sent_on(0) - before[0] > 200'000 && sent_on(1) - before[1] > 200'000;
      return me.swap(used) && used;
    });
    exchange_during(me, mesh, first_large, [] { demand(std::system("guest-cable pull 0") == 0); });
    check_log_of_one_quiet_channel();
    me.barrier();
  });
}
