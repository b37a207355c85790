#include <usbrdma/channel/listener.hpp>
#include <usbrdma/core/scope.hpp>
#include <usbrdma/io/socket.hpp>

#include "group/cabled_hosts.hpp"

namespace {

/// Joins as torchrun would start a rank, `delay` from now, and checks whom it has joined.
ur::task<> join_under_torchrun(ur::context& ctx, std::string host, int master_port, int rank,
                               std::chrono::milliseconds delay = {}) {
  co_await ctx.sleep(delay);
  std::optional<ur::group> world;
  const auto join = [&]() -> ur::task<> { world = co_await ur::join(ctx); };
  const auto start = [&](ur::scope& tasks) -> ur::task<> {
    // The variables are read before the join first waits.
    const test::scoped_variable own("RANK", std::to_string(rank));
    const test::scoped_variable size("WORLD_SIZE", "2");
    const test::scoped_variable address("MASTER_ADDR", host);
    const test::scoped_variable port("MASTER_PORT", std::to_string(master_port));
    tasks.spawn(join());
    co_return;
  };
  co_await ur::with_scope(start);
  const std::array own{master_port};
  std::array<int, 2> ports{};
  co_await world->all_gather(own, ports);
  CHECK(ports[0] == ports[1]);
  co_await world->close();
}

std::string fresh_host() { return ur::detail::parse_address(test::fresh_coordinator()).host; }

}  // namespace

ASYNC_TEST("joining steps over derived ports that other programs hold, whatever they answer") {
  const std::string host = fresh_host();
  const ur::acceptor silent(ctx, host + ":19501");
  ur::acceptor rude(ctx, host + ":19502");
  const ur::listener no_rank = ur::listen(ctx, host + ":19503");
  const auto hang_up = [&rude]() -> ur::task<> {
    for (;;) const ur::socket caller = co_await rude.accept();
  };
  const auto join_both = [&]() -> ur::task<> {
    co_await ur::when_all(join_under_torchrun(ctx, host, 19500, 0),
                          join_under_torchrun(ctx, host, 19500, 1));
  };
  co_await ur::when_any(hang_up(), join_both());
}

ASYNC_TEST("jobs of one name whose derived ports overlap keep apart") {
  const std::string host = fresh_host();
  // The first job's rank 1 looks for its late rank 0 at the port of the second job.
  co_await ur::when_all(
      join_under_torchrun(ctx, host, 19600, 1), join_under_torchrun(ctx, host, 19601, 0),
      join_under_torchrun(ctx, host, 19600, 0, 1s), join_under_torchrun(ctx, host, 19601, 1, 1s));
}

ASYNC_TEST("an address that is silent, or another job's, does not hide the coordinator's next") {
  std::vector<ur::join_options> options = test::rank_options(2);
  const ur::acceptor silent(ctx, "127.0.0.1:0");
  ur::join_options other = test::rank_options(2)[0];
  other.job = "other";
  options[1].coordinator =
      silent.address() + "," + other.coordinator + "," + options[0].coordinator;
  const auto late_root = [&]() -> ur::task<ur::group> {
    co_await ctx.sleep(300ms);
    co_return co_await ur::join(ctx, options[0]);
  };
  const auto join_both = [&]() -> ur::task<> {
    auto both = ur::when_all(late_root(), ur::join(ctx, options[1]));
    const auto groups = co_await ur::with_timeout(std::move(both), 30s);
    CHECK(std::get<1>(groups).size() == 2);
  };
  co_await ur::when_any(ur::join(ctx, other), join_both());
}

TEST_CASE(
    "a group forms behind firewalls that admit only USBRDMA_PORTS, the coordinator's among them") {
  test::cabled_hosts bed;
  if (!bed.make({"up", "open"})) return;
  for (const char* host : {"0", "1"}) {
    bed.change(
        {"exec", host,
         "nft 'add table inet wall; add chain inet wall in { type filter hook input priority "
         "0; }; add rule inet wall in tcp dport != 7471-7474 tcp flags syn / syn,ack drop'"});
  }
  const test::scoped_variable range("USBRDMA_PORTS", "7471-7474");
  bed.start_along(2, [](ur::group& world, const test::rank_process&) {
    return test::check_all_reduce(world, 1000);
  });
  bed.expect("done");
}
