#include <fstream>

#include "ranks.hpp"

namespace {

using nccl::status;
using test::demand;

constexpr std::size_t small = 32 << 10;
constexpr std::size_t large = 256 << 10;

void set_variable(const char* name, const std::string& value) {
  demand(::setenv(name, value.c_str(), 1) == 0);
}

/// Runs `scene` with version 8 over TCP, and with version 11 over shared memory.
void on_one_machine(const std::function<void(const test::rank&, const nccl::host&)>& scene) {
  for (const int version : {8, 11}) {
    CAPTURE(version);
    test::on_two_ranks([&](const test::rank& me) {
      set_variable("USBRDMA_LANES", version == 8 ? "tcp" : "shm");
      scene(me, nccl::host(PLUGIN, version));
    });
  }
}

template <class Table, class Properties>
void check_device(const Table& table, Properties& found) {
  int count = 0;
  demand(table.name == std::string("usbrdma"));
  demand(table.devices(&count) == status::success && count == 1);
  demand(table.get_properties(1, &found) == status::invalid_argument);
  demand(table.get_properties(0, &found) == status::success);
  demand(found.pointer_support == nccl::host_memory && found.max_recvs == 8 && found.speed > 0 &&
         found.latency > 0);
}

/// Sends small messages that nobody receives, until the channel has no room for more.
std::size_t stall(test::comm& sender) {
  constexpr std::size_t surely_fit = 56;
  for (std::size_t i = 0; i < surely_fit + nccl::max_requests; ++i) {
    sender.start(small);
    if (i < surely_fit) sender.finish();
  }
  return surely_fit + nccl::max_requests;
}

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

std::string output_of(const std::string& command, const std::string& file) {
  FILE* listing = ::popen((command + " '" + file + "'").c_str(), "re");
  REQUIRE(listing != nullptr);
  std::string text(16'384, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), listing));
  CHECK(::pclose(listing) == 0);
  return text;
}

void check_log_of_one_quiet_channel() {
  const std::string log = nccl::host::log();
  const std::size_t first = log.find("channel to");
  demand(first != std::string::npos && first == log.rfind("channel to"));
  demand(log.find("WARN") == std::string::npos);
}

}  // namespace

TEST_CASE("each library has its own SONAME, exports only the two tables, and needs little") {
  for (const std::filesystem::path library : {PLUGIN, RCCL_PLUGIN}) {
    CHECK(output_of("nm --dynamic --defined-only --just-symbols", library) ==
          "ncclNetPlugin_v11\nncclNetPlugin_v8\n");
    const std::string entries = output_of("readelf --dynamic", library);
    CHECK(entries.find("soname: [" + library.filename().string() + "]") != std::string::npos);
    CHECK(entries.find("liburing") == std::string::npos);
    CHECK(entries.find("libsodium") == std::string::npos);
  }
  test::on_two_ranks([](const test::rank& me) {
    const nccl::host net(me.number == 0 ? PLUGIN : RCCL_PLUGIN, 11);
    test::mesh(net, &me, {1000}).exchange(5);
  });
}

TEST_CASE("the host's variables for RDMA are read as its own transport reads them") {
  test::on_two_ranks([](const test::rank& me) {
    set_variable("NCCL_IB_GID_INDEX", "-1");
    set_variable(me.number == 0 ? "NCCL_IB_SL" : "NCCL_IB_TC", "256");
    test::refuses([] { nccl::host(PLUGIN, 8); }, status::invalid_usage,
                  me.number == 0 ? "NCCL_IB_SL" : "NCCL_IB_TC");
    set_variable(me.number == 0 ? "USBRDMA_SERVICE_LEVEL" : "USBRDMA_TRAFFIC_CLASS", "3");
    set_variable("NCCL_IB_DISABLE", "1");
    set_variable("USBRDMA_LANES", "verbs");
    test::refuses([] { nccl::host(PLUGIN, 8); }, status::invalid_usage, "NCCL_IB_DISABLE");
    set_variable("USBRDMA_LANES", "verbs,tcp");
    const nccl::host net(PLUGIN, 8);
  });
}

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

TEST_CASE("after the receiver has closed, a send is accepted and its test fails") {
  on_one_machine([](const test::rank& me, const nccl::host& net) {
    test::mesh mesh(net, &me, {large});
    mesh.in[0].close();
    const auto send = [&] {
      mesh.out[0].start(large);
      mesh.out[0].finish();
    };
    test::refuses(send, status::remote_error, "has closed the connection");
    mesh.out[0].start(10);
    me.barrier();
  });
}

TEST_CASE("a process connects to itself, also after it has unloaded the library") {
  test::on_two_ranks([](const test::rank& me) {
    if (me.number == 1) set_variable("USBRDMA_LANES", "tcp");
    for (const int version : {8, 11, 11}) {
      const nccl::host net(PLUGIN, version);
      nccl::properties_v8 old{};
      nccl::properties_v11 recent{};
      version == 8 ? check_device(*net.v8, old) : check_device(*net.v11, recent);
      demand(version == 8 || (recent.max_p2p_bytes == 1 << 30 && recent.merged_count == 1));
      test::mesh(net, nullptr, {100, 100'000}).exchange(50);
    }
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

TEST_CASE("closing with requests in flight fails the far end of that connection alone") {
  on_one_machine([](const test::rank& me, const nccl::host& net) {
    test::mesh mesh(net, &me, {large, large, large});
    for (const std::size_t i : {0, 1}) {
      const bool closes_sender = i == 0;
      test::comm& end = me.number == 0 ? mesh.out[i] : mesh.in[i];
      if ((me.number == 0) == closes_sender) {
        test::poll([&] { return end.advance_to(40); });
        end.advance_to(1000);
        end.close();
      } else {
        test::refuses([&] { test::poll([&] { return end.advance_to(1000); }); },
                      status::remote_error, "has closed the connection");
      }
      me.barrier();
    }
    mesh.exchange(40, 2);
    me.barrier();
  });
}

TEST_CASE("a later message never takes the place of one that was cancelled") {
  on_one_machine([](const test::rank& me, const nccl::host& net) {
    test::mesh mesh(net, &me, {large});
    mesh.out[0].start(large);
    mesh.out[0].start(10);
    test::poll([&] { return mesh.out[0].is_last_done(); });
    mesh.out[0].close();
    me.barrier();
    const auto receive = [&] {
      mesh.in[0].start(large);
      mesh.in[0].finish();
    };
    test::refuses(receive, status::remote_error, "has closed the connection");
    me.barrier();
  });
}

TEST_CASE("closing a connection frees the room that its unread messages took") {
  on_one_machine([](const test::rank& me, const nccl::host& net) {
    test::mesh mesh(net, &me, {small, small});
    stall(mesh.out[0]);
    me.barrier();
    mesh.in[0].close();
    // A small send that finds room completes without a receive. The room comes back in a while.
    bool completed = false;
    for (std::size_t tries = 0; tries < nccl::max_requests && !completed; ++tries) {
      mesh.out[1].start(small);
      std::this_thread::sleep_for(20ms * (tries + 1));
      completed = mesh.out[1].is_last_done();
    }
    demand(completed);
    me.barrier();
  });
}

TEST_CASE("a peer that dies is a remote error that names it, and its finished sends arrive") {
  on_one_machine([](const test::rank& me, const nccl::host& net) {
    test::mesh mesh(net, &me, {1000, large});
    const std::string name = "/" + std::to_string(me.swap(::getpid())) + " (";
    if (me.number == 1) {
      me.barrier();
      for (int i = 0; i < 20; ++i) mesh.out[0].start(1000);
      mesh.out[0].finish();
      std::exit(0);
    }
    test::refuses(
        [&] {
          mesh.in[1].start(large);
          me.barrier();
          mesh.in[1].finish();
        },
        status::remote_error, name);
    for (int i = 0; i < 20; ++i) mesh.in[0].start(1000);
    mesh.in[0].finish();
    const auto send = [&] { test::poll([&] { return mesh.out[1].advance_to(1); }); };
    test::refuses(send, status::remote_error, name);
  });
}

TEST_CASE("small sends to a peer that is cut off end in a remote error") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up open");
  test::on_two_ranks([&](const test::rank& me) {
    bed.enter(me.number);
    set_variable("USBRDMA_PEER_TIMEOUT_MS", "3000");
    const nccl::host net(PLUGIN, 11);
    test::mesh mesh(net, &me, {1000});
    me.barrier();
    if (me.number == 0) bed("mute 0");
    me.barrier();
    const auto send = [&] { test::poll([&] { return mesh.out[0].advance_to(1'000'000); }); };
    test::refuses(send, status::remote_error, "nothing was heard");
    me.barrier();
  });
}

TEST_CASE("exit waits for small sends, also after a close has given up on the peer") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up open");
  test::on_two_ranks([&](const test::rank& me) {
    bed.enter(me.number);
    const nccl::host net(PLUGIN, 11);
    test::mesh mesh(net, &me, {1000, 1000});
    me.barrier();
    if (me.number == 0) {
      bed("mute 0");
      for (test::comm& sender : mesh.out) {
        sender.start(1000);
        sender.finish();
      }
      mesh.out[0].close();
      demand(nccl::host::log().find("may not have arrived") != std::string::npos);
      me.barrier();
      std::exit(0);
    }
    me.barrier();
    bed("plug 0");
    mesh.in[1].start(1000);
    mesh.in[1].finish();
  });
}

TEST_CASE("a forked child that calls init gets a plugin of its own") {
  // TSan ends a process that starts a thread after such a fork.
  if (::dlsym(RTLD_DEFAULT, "__tsan_init") != nullptr) return;
  test::on_two_ranks([](const test::rank& /*me*/) {
    const nccl::host net(PLUGIN, 11);
    test::mesh mesh(net, nullptr, {100'000});
    test::child_process child([] {
      const nccl::host own(PLUGIN, 11);
      test::mesh(own, nullptr, {100'000}).exchange(20);
    });
    demand(child.wait() == 0);
    mesh.exchange(20);
  });
}

TEST_CASE("a bad handle fails that connection alone") {
  on_one_machine([](const test::rank& me, const nccl::host& net) {
    test::mesh mesh(net, &me, {1000});
    nccl::handle_bytes stale{};
    net.close_listen(net.listen(stale));
    stale = me.swap(stale);
    const auto refused = [&](nccl::handle_bytes handle, status code, const char* words) {
      test::refuses([&] { test::poll([&] { return net.try_connect(handle); }); }, code, words);
    };
    refused(stale, status::remote_error, "has closed that listener");
    refused({}, status::invalid_argument, "NCCL_NET=usbrdma on every rank");
    for (std::size_t at = 0; at < stale.size(); ++at) {
      nccl::handle_bytes damaged = stale;
      damaged.at(at) ^= std::byte{0x10};
      refused(damaged, status::invalid_argument,
              at < 7    ? "not this plugin's"
              : at == 7 ? "version 18"
                        : "corrupt");
    }
    mesh.exchange(10);
    me.barrier();
  });
}

TEST_CASE("a message larger than the posted buffer fails that connection alone") {
  on_one_machine([](const test::rank& me, const nccl::host& net) {
    const std::size_t scale = me.number == 0 ? 2 : 1;
    test::mesh mesh(net, &me, {scale * 100, scale * 100'000, large});
    for (const auto& [i, length] : {std::pair(0, 101), std::pair(1, 100'001)}) {
      if (me.number == 0) {
        mesh.out[i].start(length);
        mesh.out[i].finish();
      } else {
        const auto receive = [&end = mesh.in[i]] {
          end.start(0);
          end.finish();
        };
        test::refuses(receive, status::invalid_usage, "has " + std::to_string(length));
      }
    }
    constexpr int gpu_memory = 2;
    test::refuses([&] { net.reg_mr(mesh.in[2].get(), {}, gpu_memory); }, status::invalid_argument,
                  "host memory only");
    mesh.exchange(10, 2);
    me.barrier();
  });
}

TEST_CASE("ranks connect only if USBRDMA_KEY_FILE or the default file gives them the same key") {
  for (const bool same : {true, false}) {
    test::on_two_ranks([&](const test::rank& me) {
      std::string config = std::filesystem::temp_directory_path() / "usbrdma-key-XXXXXX";
      if (::mkdtemp(config.data()) == nullptr) throw std::runtime_error("mkdtemp failed");
      const std::string path = config + "/usbrdma/key";
      std::filesystem::create_directory(config + "/usbrdma");
      std::ofstream(path) << "usbrdma-key-v1 " << std::string(64, same ? 'a' : '0' + me.number);
      std::filesystem::permissions(path, std::filesystem::perms::owner_read);
      if (me.number == 0) set_variable("USBRDMA_KEY_FILE", path);
      if (me.number == 1) set_variable("XDG_CONFIG_HOME", config);
      const nccl::host net(PLUGIN, 11);
      std::filesystem::remove_all(config);
      nccl::handle_bytes handle{};
      void* listen_comm = net.listen(handle);
      handle = me.swap(handle);
      const auto call = [&] {
        net.close_send(test::poll([&] { return net.try_connect(handle); }));
      };
      same ? call() : test::refuses(call, status::invalid_usage, "key");
      me.barrier();
      net.close_listen(listen_comm);
    });
  }
}

TEST_CASE("NCCL_SOCKET_IFNAME keeps traffic off the other cables") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 300mbit 300mbit 300mbit");
  test::on_two_ranks([&](const test::rank& me) {
    bed.enter(me.number);
    set_variable("NCCL_SOCKET_IFNAME", "=cable");
    test::refuses([] { nccl::host(PLUGIN, 8); }, status::invalid_usage, "NCCL_SOCKET_IFNAME");
    set_variable("NCCL_SOCKET_IFNAME", me.number == 0 ? "^cable0" : "cab");
    const nccl::host net(PLUGIN, 8);
    test::mesh mesh(net, &me, {large});
    mesh.exchange(64);
    const std::vector<std::uint64_t> sent = bed.bytes_sent(me.number);
    demand(sent[0] < 100'000 && sent[1] > 500'000 && sent[2] > 500'000);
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
