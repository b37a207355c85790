#include <sys/mount.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "group/cabled_hosts.hpp"

namespace {

ur::task<> check_all_sizes(ur::group& world) {
  for (const std::size_t count : std::array<std::size_t, 5>{0, 1, 251, 20'011, 300'007}) {
    co_await test::check_collectives(world, count);
  }
}

ur::task<> check_neighbours_only(ur::group& world, const test::rank_process& /*self*/) {
  co_await check_all_sizes(world);
  const int far = (world.rank() + 2) % 4;
  const ur::link_info& link = world.topology().link(world.rank(), far);
  test::demand(!world.topology().linked(world.rank(), far), "the far rank has no link");
  test::demand(test::contains(link.problem, "share no cable"), link.problem);
  co_await world.peer(far).send_value(world.rank());
  const int sender = co_await world.peer(far).recv_value<int>();
  test::demand(sender == far, "the far rank is reached through the others");
  const auto apart = co_await ur::attempt(world.split(world.rank() % 2));
  test::demand(apart.code() == ur::errc::no_lane, "opposite ranks make no group");
  ur::group pair = co_await world.split(world.rank() / 2);
  co_await test::check_collectives(pair, 50'021);
}

/// A stand-in for /etc/hosts.
class hosts_file {
 public:
  hosts_file(int host, const std::string& line)
      : folder_(std::filesystem::temp_directory_path() /
                ur::detail::concat("hosts-", ::getpid(), "-", host)) {
    std::filesystem::create_directory(folder_);
    std::ofstream(folder_ / "nsswitch.conf") << "hosts: files\n";
    add(line);
  }

  hosts_file(const hosts_file&) = delete;
  hosts_file& operator=(const hosts_file&) = delete;
  ~hosts_file() {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

  void add(const std::string& line) const {
    std::ofstream(folder_ / "hosts", std::ios::app) << line << '\n';
  }

  /// Makes it the calling process's only source of names.
  void use() const {
    ur::detail::check(::unshare(CLONE_NEWNS), "unshare");
    ur::detail::check(::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), "mount");
    for (const std::string name : {"hosts", "nsswitch.conf"}) {
      const std::string target = "/etc/" + name;
      ur::detail::check(
          ::mount((folder_ / name).c_str(), target.c_str(), nullptr, MS_BIND, nullptr), "mount");
    }
  }

 private:
  std::filesystem::path folder_;
};

/// Waits until each of `cables` has carried another 4 MB from host 1.
bool carry_more(const test::cabled_hosts& bed, const std::vector<std::size_t>& cables) {
  const std::vector<std::uint64_t> before = bed.bytes_sent(1);
  return test::becomes_true([&] {
    const std::vector<std::uint64_t> now = bed.bytes_sent(1);
    return std::ranges::all_of(cables,
                               [&](std::size_t i) { return now[i] > before[i] + 4'000'000; });
  });
}

ur::task<> reduce_on_cables(ur::group& world, const test::rank_process& self) {
  return test::reduce_until_told(world, self, 1'000'003);
}

}  // namespace

TEST_CASE("each pair of a triangle finds its own cable") {
  test::cabled_hosts bed;
  if (!bed.make({"hosts", "3"})) return;
  bed.change({"add", "2", "1", "0"});
  bed.change({"add", "0", "2", "1"});
  bed.change({"add", "1", "0", "2"});
  const auto work = [](ur::group& world, const test::rank_process& self) -> ur::task<> {
    co_await check_all_sizes(world);
    std::string found;
    for (int from = 0; from < 3; ++from) {
      for (const ur::lane_info& lane : world.topology().link(from, (from + 1) % 3).lanes) {
        found += lane.name + " ";
      }
    }
    self.report(found);
  };
  bed.start(3, "10.88.2.2", work);
  bed.start(3, "10.88.2.2", work);
  bed.start(3, "10.88.1.1", work);
  bed.expect("tcp:cable2 tcp:cable0 tcp:cable1 ");
  bed.expect("done");
}

TEST_CASE("collectives work over neighbour links alone") {
  for (const char* shape : {"ring", "chain"}) {
    test::cabled_hosts bed;
    if (!bed.make({shape, "4"})) return;
    bed.start_along(4, check_neighbours_only);
    bed.expect("done");
  }
}

TEST_CASE("collectives work over a ring with an odd number of ranks") {
  test::cabled_hosts bed;
  if (!bed.make({"ring", "5"})) return;
  bed.start_along(5, [](ur::group& world, const test::rank_process&) -> ur::task<> {
    co_await test::check_collectives(world, 251);
    co_await test::check_collectives(world, 100'003);
  });
  bed.expect("done");
}

TEST_CASE("a slow cable is measured as such, and collectives go round it") {
  test::cabled_hosts bed;
  if (!bed.make({"chain", "3"})) return;
  bed.change({"add", "2", "2", "0", "10mbit/32kb"});
  bed.start_along(3, [](ur::group& world, const test::rank_process&) -> ur::task<> {
    const ur::link_info& slow = world.topology().link(0, 2);
    test::demand(slow.rate > 1e5 && slow.rate < 2e6 && slow.avoided, "the slow link is avoided");
    const auto received = [&world] {
      return world.rank() == 0 ? world.peer(2).lanes().at(0).bytes_received : 0;
    };
    const auto before = received();
    co_await test::check_collectives(world, 300'007);
    test::demand(received() - before < 100'000, "the slow link carries no data");
  });
  bed.expect("done");
}

TEST_CASE("a default route neither delays joining nor passes for a link") {
  test::cabled_hosts bed;
  if (!bed.make({"chain", "4"})) return;
  // Like Wi-Fi: a gateway that knows nothing of the cables.
  bed.change({"exec", "3", "ip", "link", "add", "wifi", "type", "veth", "peer", "name", "air"});
  bed.change({"exec", "3", "ip", "address", "add", "10.99.0.2/24", "dev", "wifi"});
  for (const char* end : {"wifi", "air"}) bed.change({"exec", "3", "ip", "link", "set", end, "up"});
  bed.change({"exec", "3", "ip", "route", "add", "default", "via", "10.99.0.1"});
  bed.start_along(4, [](ur::group& world, const test::rank_process& self) -> ur::task<> {
    co_await world.barrier();
    self.report(world.topology().link(3, 1).problem);
  });
  bed.expect("they share no cable or network, and no route joins them");
}

TEST_CASE("ranks whose hosts run 200 containers each find a link-local cable") {
  test::cabled_hosts bed;
  if (!bed.make({"chain", "3"})) return;
  for (const char* host : {"0", "2"}) bed.change({"containers", host, "200"});
  bed.change({"add", "2", "2", "0"});
  for (const std::string host : {"0", "2"}) {
    bed.change({"exec", host, "ip address flush dev cable2"});
    bed.change({"exec", host, "ip address add fe80::2:" + host + "/64 nodad dev cable2"});
  }
  const test::usual_descriptor_limit limit;
  bed.start_along(3, [](ur::group& world, const test::rank_process& self) -> ur::task<> {
    co_await world.barrier();
    const ur::link_info& link = world.topology().link(2, 0);
    self.report(link.lanes.empty() ? link.problem : link.lanes[0].name);
  });
  bed.expect("tcp:cable2");
  bed.expect("done");
}

TEST_CASE("a triangle forms with 169.254/16 on every cable, or with peer addresses") {
  for (const bool has_peers : {false, true}) {
    CAPTURE(has_peers);
    test::cabled_hosts bed;
    if (!bed.make({"ring", "3"})) return;
    for (int host = 0; host < 3; ++host) {
      const std::string number = std::to_string(host);
      bed.change({"exec", number, "sysctl -qw net.ipv6.conf.all.disable_ipv6=1",
                  "net.ipv4.conf.all.rp_filter=2"});
      for (const auto& [cable, end] : {std::pair(host, 1), std::pair((host + 2) % 3, 2)}) {
        const std::string start = ur::detail::concat("169.254.", cable, ".");
        const std::string rest = has_peers ? ur::detail::concat(" peer ", start, 3 - end) : "/16";
        const std::string device = ur::detail::concat("dev cable", cable);
        bed.change({"exec", number, "ip address flush", device});
        bed.change(
            {"exec", number, "ip address add", ur::detail::concat(start, end, rest), device});
      }
    }
    const auto work = [](ur::group& world, const test::rank_process& self) -> ur::task<> {
      co_await test::check_collectives(world, 20'011);
      std::string found;
      for (int from = 0; from < 3; ++from) {
        for (const ur::lane_info& lane : world.topology().link(from, (from + 1) % 3).lanes) {
          if (lane.state == ur::lane_state::up) found += lane.name + " ";
        }
      }
      self.report(found);
    };
    for (const char* root : {"169.254.0.1", "169.254.0.1", "169.254.2.2"}) bed.start(3, root, work);
    bed.expect("tcp:cable0 tcp:cable1 tcp:cable2 ");
    bed.expect("done");
  }
}

TEST_CASE("a coordinator's name may map to 127.0.1.1 or appear late, and so may a cable") {
  test::cabled_hosts bed;
  if (!bed.make({"up", "open"})) return;
  const hosts_file own(0, "127.0.1.1 box-a");
  const hosts_file other(1, "");
  bed.start(2, "box-a", reduce_on_cables, [&own](ur::join_options&) { own.use(); });
  bed.start(2, "box-a", reduce_on_cables, [&other](ur::join_options&) { other.use(); });
  std::this_thread::sleep_for(300ms);
  other.add("10.88.0.1 box-a");
  bed.expect("running");
  bed.change({"add", "1", "0", "1"});
  std::this_thread::sleep_for(1500ms);
  bed.ranks[0]->signal(SIGUSR1);
  bed.expect("done");
}

TEST_CASE("a cable that is pulled or goes silent in a collective is invisible") {
  test::cabled_hosts bed;
  if (!bed.make({"ring", "3", "1gbit"})) return;
  bed.change({"add", "3", "0", "1", "1gbit"});
  bed.change({"add", "4", "1", "2", "1gbit"});
  bed.start_along(3, [](ur::group& world, const test::rank_process& self) -> ur::task<> {
    co_await reduce_on_cables(world, self);
    if (world.rank() != 1) {
      const std::vector<ur::lane_info> lanes = world.peer(1).lanes();
      test::demand(std::ranges::count(lanes, ur::lane_state::down, &ur::lane_info::state) > 0,
                   "a lane was lost");
    }
    co_await world.barrier();  // Lanes also go down when their channel is closed.
  });
  bed.expect("running");
  CHECK(carry_more(bed, {0, 1, 2, 3}));  // Host 1 has the cables 0, 1, 3 and 4.
  bed.change({"pull", "0"});
  bed.change({"mute", "4"});
  std::this_thread::sleep_for(500ms);
  CHECK(carry_more(bed, {1, 2}));
  bed.ranks[0]->signal(SIGUSR1);
  bed.expect("done");
}

TEST_CASE("the far end of a chain names the same lost rank as its neighbours") {
  test::cabled_hosts bed;
  if (!bed.make({"chain", "4"})) return;
  bed.start_along(4, reduce_on_cables);
  bed.expect("running");
  bed.ranks.pop_back();
  const std::string what = bed.ranks[0]->next_report();
  CHECK(what.starts_with("failed: rank 3 ("));
  CHECK(bed.ranks[1]->next_report() == what);
  CHECK(bed.ranks[2]->next_report() == what);
}

TEST_CASE("in a chain the rank that never calls is named, and not those behind it") {
  test::cabled_hosts bed;
  if (!bed.make({"chain", "4"})) return;
  bed.start_along(
      4,
      [](ur::group& world, const test::rank_process& self) -> ur::task<> {
        if (world.rank() == 2) self.order();  // Blocks, as a long computation would.
        co_await world.barrier();
      },
      [](ur::join_options& options) { options.collective_timeout = 2s; });
  for (const std::size_t rank : {0U, 1U, 3U}) {
    const std::string what = bed.ranks[rank]->next_report();
    INFO(what);
    CHECK(what.starts_with("failed: rank 2 ("));
    CHECK(what.ends_with("did not call barrier within 2 s"));
  }
}
