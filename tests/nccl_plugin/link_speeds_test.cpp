#include <fstream>

#include "link_speeds.hpp"
#include "support/test.hpp"

TEST_CASE("the speed counts each real link once, and no virtual one") {
  namespace fs = std::filesystem;
  std::string made = fs::temp_directory_path() / "usbrdma-sysfs-XXXXXX";
  REQUIRE(::mkdtemp(made.data()) != nullptr);
  const fs::path root = made;
  const auto put = [&](const char* file, const char* text) {
    create_directories((root / file).parent_path());
    std::ofstream(root / file) << text;
  };
  const auto join = [&](const char* link, const char* target) {
    create_directories(root / target);
    create_directories((root / link).parent_path());
    create_directory_symlink(root / target, root / link);
  };
  put("class/net/veth0/speed", "10000");
  put("class/net/eth0/speed", "25000");
  join("class/net/eth0/device", "card");
  join("class/net/bond0/lower_eth0", "class/net/eth0");
  join("class/infiniband/mlx5_0/device", "card");
  put("class/infiniband/mlx5_0/ports/1/rate", "25 Gb/sec (1X EDR)");
  for (const char* cable : {"bus/thunderbolt/devices/0-1/", "bus/thunderbolt/devices/1-1/"}) {
    put((cable + std::string("rx_speed")).c_str(), "20.0 Gb/s");
    put((cable + std::string("rx_lanes")).c_str(), "2");
    put((cable + std::string("maxhopid")).c_str(), "19");
  }
  join("class/net/thunderbolt0/device", "bus/thunderbolt/devices/0-1/0-1.0");

  nccl::link_speeds links(root);
  for (const char* name : {"veth0", "bond0", "thunderbolt0"}) links.add_interface(name);
  CHECK(links.total() == 65'000);
  links.add_rdma_port("mlx5_0", 1);
  links.add_thunderbolt_cables();
  CHECK(links.total() == 105'000);
  remove_all(root);
}
