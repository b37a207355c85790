// The variables and the key file that the plugin reads.

#include <fstream>

#include "scenes.hpp"

namespace {

using nccl::status;
using test::demand;
using test::large;
using test::set_variable;

}  // namespace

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
