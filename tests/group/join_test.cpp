#include <usbrdma/group/detail/bootstrap/wireup.hpp>
#include <usbrdma/io/socket.hpp>

#include "group/ranks.hpp"

namespace {

ur::task<ur::result<ur::group>> join_after(ur::context& ctx, ur::join_options options,
                                           std::chrono::milliseconds delay) {
  co_await ctx.sleep(delay);
  co_return co_await ur::attempt(ur::join(ctx, options));
}

/// Checks that all fail alike, and yields the message.
ur::task<std::string> common_join_failure(ur::context& ctx,
                                          const std::vector<ur::join_options>& all, ur::errc code) {
  std::vector<ur::task<ur::result<ur::group>>> joins;
  joins.reserve(all.size());
  for (const ur::join_options& each : all) joins.push_back(ur::attempt(ur::join(ctx, each)));
  const std::vector<ur::result<ur::group>> outcomes = co_await ur::when_all(std::move(joins));
  for (const ur::result<ur::group>& outcome : outcomes) {
    REQUIRE_FALSE(outcome.has_value());
    INFO(outcome.error().what());
    CHECK((outcome.code() == code));
    CHECK(std::string(outcome.error().what()) == outcomes[0].error().what());
  }
  co_return outcomes[0].error().what();
}

std::string topology_text(const ur::topology& map) {
  ur::detail::record_writer text;
  for (int from = 0; from < map.size(); ++from) {
    text.put(map.name(from));
    for (int to = 0; to < map.size(); ++to) ur::detail::put_link(text, map.link(from, to));
  }
  return text.data();
}

/// Goes through the bootstrap as rank 1 of 2, and reports another rate than rank 0 has measured.
ur::task<> misreport_rate(ur::context& ctx, const ur::detail::join_settings& self,
                          ur::detail::bootstrap& all, ur::detail::rank_info own) {
  using namespace ur::detail;
  own.local = true;
  co_await all.resolve_coordinator();
  const per_rank<std::string> infos = co_await all.all_gather(own.encode());
  const rank_info first = rank_info::decode(infos[0]);
  const std::string address = concat("127.0.0.1:", first.port);
  const ur::channel link = co_await ur::connect(ctx, address, self.channel);
  ur::channel forming = in_space(link, 2);
  const std::array greeting{own.join_id, first.join_id};
  co_await forming.send(std::as_bytes(std::span(greeting)));
  const std::string no_problems = record_writer().put(std::string()).put(std::string()).data();
  co_await all.all_gather(no_problems);

  link_probe probe(ctx);
  co_await probe.follow(forming);
  ur::link_info stalled;
  stalled.lanes = link.lanes();
  record_writer links;
  put_link(links, stalled);
  put_link(links, {});
  co_await all.all_gather(links.data());
}

}  // namespace

ASYNC_TEST("with no launcher a process is a group of one") {
  ur::group world = co_await ur::join(ctx);
  CHECK(world.size() == 1);
  co_await test::check_collectives(world, 5);
  co_await world.close();
}

TEST_CASE("ranks join from the variables alone") {
  const std::string coordinator = test::fresh_coordinator();
  test::rank_processes ranks;
  for (const char* rank : {"2", "1", "0"}) {
    const test::scoped_variable own("USBRDMA_RANK", rank);
    const test::scoped_variable size("USBRDMA_SIZE", "3");
    const test::scoped_variable place("USBRDMA_COORDINATOR", coordinator);
    ranks.push_back(std::make_unique<test::rank_process>(
        [](ur::context& ctx, const test::rank_process& self) -> ur::task<> {
          ur::group world = co_await ur::join(ctx);
          co_await test::check_collectives(world, 70'001);
          co_await world.close();
          self.report(std::to_string(world.rank()));
        }));
  }
  for (int rank = 2; const auto& each : ranks) CHECK(each->next_report() == std::to_string(rank--));
}

ASYNC_TEST("all ranks hold the same topology, with lanes and measured rates") {
  const std::vector<ur::join_options> options = test::rank_options(3, "tcp");
  const std::vector<ur::group> groups = co_await test::join_all(ctx, options);
  const ur::topology& map = groups[0].topology();
  for (const ur::group& each : groups) CHECK(topology_text(each.topology()) == topology_text(map));
  CHECK(map.name(1) == ur::detail::concat(map.host(1), "/", ::getpid()));
  CHECK_FALSE(map.linked(1, 1));
  CHECK(map.link(2, 1).lanes.at(0).name == "tcp:lo");
  CHECK(map.link(2, 1).rate > 0);
  CHECK(map.link(2, 1).rate == map.link(1, 2).rate);
  CHECK(map.link(2, 1).round_trip > 0ns);
}

ASYNC_TEST("joining succeeds when rank 0 starts last, seconds late") {
  const std::vector<ur::join_options> options = test::rank_options(3);
  auto outcomes =
      co_await ur::when_all(join_after(ctx, options[0], 3500ms), join_after(ctx, options[1], 0ms),
                            join_after(ctx, options[2], 50ms));
  CHECK(std::get<0>(outcomes).value().rank() == 0);
  CHECK(std::get<1>(outcomes).value().rank() == 1);
  CHECK(std::get<2>(outcomes).value().rank() == 2);
}

ASYNC_TEST("joining fails on time, and every rank lists who is missing") {
  std::vector<ur::join_options> options = test::rank_options(6);
  options = {options[0], options[2]};
  options[1].timeout = 2s;  // The first deadline counts for all.
  const std::string what = co_await common_join_failure(ctx, options, ur::errc::timed_out);
  CHECK(what == "join: ranks 1 and 3-5 of 6 did not arrive within 2 s");
}

ASYNC_TEST("without rank 0, joining says where it was looked for") {
  ur::join_options options = test::rank_options(2)[1];
  options.timeout = 300ms;
  const std::string words = "did not reach rank 0 at " + options.coordinator;
  co_await test::fails(ur::join(ctx, options), ur::errc::timed_out, words);
}

ASYNC_TEST("two ranks with one number are named") {
  for (const int doubled : std::array{0, 1}) {
    std::vector<ur::join_options> options = test::rank_options(3);
    options[2].rank = doubled;
    if (doubled == 0) options.erase(options.begin() + 1);
    const std::string what = co_await common_join_failure(ctx, options, ur::errc::invalid_argument);
    CHECK(test::contains(what, ur::detail::concat("claim to be rank ", doubled)));
  }
}

ASYNC_TEST("ranks that expect different sizes are named") {
  std::vector<ur::join_options> options = test::rank_options(2);
  options[1].size = 3;
  const std::string what = co_await common_join_failure(ctx, options, ur::errc::invalid_argument);
  CHECK(test::contains(what, "join: rank 1 ("));
  CHECK(test::contains(what, "a group of size 3, but rank 0 one of size 2"));
}

ASYNC_TEST("ranks that have no lane in common all report why") {
  std::vector<ur::join_options> options = test::rank_options(3, "tcp");
  options[2].channel.lanes = "verbs:nowhere";
  const std::string what = co_await common_join_failure(ctx, options, ur::errc::no_lane);
  CHECK(test::contains(what, "to rank 2"));
  CHECK(test::contains(what, "nowhere"));
}

ASYNC_TEST("two ranks that report different rates for their link are refused") {
  const std::vector<ur::join_options> options = test::rank_options(2, "tcp");
  ur::detail::join_settings self(options[1]);
  self.channel.id = "faulty";
  const ur::detail::wireup steps(ctx, self, ur::detail::own_location());
  ur::detail::bootstrap all(ctx, self, "faulty", steps.own().join_id, ur::detail::wireup::rounds);
  auto faulty = ur::attempt(all.run(misreport_rate(ctx, self, all, steps.own())));
  co_await ur::when_all(test::fails(ur::join(ctx, options[0]), ur::errc::protocol_error, "rate"),
                        std::move(faulty));
}

ASYNC_TEST("a coordinator's port that another program holds is named") {
  const ur::join_options options = test::rank_options(2)[0];
  ur::acceptor other(ctx, options.coordinator);
  auto hang_up = [&other]() -> ur::task<> {
    for (;;) const ur::socket caller = co_await other.accept();
  };
  co_await ur::when_any(hang_up(), test::fails(ur::join(ctx, options), ur::errc::address_in_use,
                                               options.coordinator));
}

ASYNC_TEST("malformed options and variables are named") {
  constexpr auto invalid = ur::errc::invalid_argument;
  const ur::join_options good = test::rank_options(2)[0];
  ur::join_options options = good;
  options.rank = 2;
  co_await test::fails(ur::join(ctx, options), invalid, "rank 2 is out of range");
  options = good;
  options.size = 257;
  co_await test::fails(ur::join(ctx, options), ur::errc::limit_exceeded, "at most 256 ranks");
  options = good;
  options.coordinator = "127.0.0.1:0";
  co_await test::fails(ur::join(ctx, options), invalid, "needs a port");
  options = good;
  options.timeout = 0s;
  co_await test::fails(ur::join(ctx, options), invalid, "timeout must be positive");
  const test::scoped_variable limit("USBRDMA_COLLECTIVE_TIMEOUT_MS", "soon");
  co_await test::fails(ur::join(ctx, good), invalid, "USBRDMA_COLLECTIVE_TIMEOUT_MS is \"soon\"");
}

TEST_CASE("only a literal loopback coordinator keeps a group on loopback") {
  ur::join_options options = test::rank_options(2)[0];
  for (const char* local : {"127.0.0.1:7", "localhost:7", "[::1]:7"}) {
    options.coordinator = local;
    CHECK(ur::is_local(options));
  }
  for (const char* open : {"0.0.0.0:7", "box-a:7", "127.0.0.1:7,192.0.2.1:7"}) {
    options.coordinator = open;
    CHECK_FALSE(ur::is_local(options));
  }
}

ASYNC_TEST("a cancelled join frees its port and its rank") {
  const std::vector<ur::join_options> options = test::rank_options(3);
  co_await test::fails(ur::with_timeout(ur::join(ctx, options[0]), 50ms), ur::errc::timed_out);
  auto second_try = [&]() -> ur::task<ur::group> {
    co_await test::fails(ur::with_timeout(ur::join(ctx, options[1]), 300ms), ur::errc::timed_out);
    auto both = co_await ur::when_all(ur::join(ctx, options[1]), ur::join(ctx, options[2]));
    co_return std::move(std::get<0>(both));
  };
  auto groups = co_await ur::when_all(ur::join(ctx, options[0]), second_try());
  CHECK(std::get<1>(groups).rank() == 1);
}

ASYNC_TEST("clients that idle or stop half way keep no rank from joining") {
  std::vector<ur::join_options> options = test::rank_options(2);
  std::optional<ur::socket> silent;
  std::optional<ur::channel> stranger;
  auto latecomer = [&]() -> ur::task<ur::group> {
    co_await ctx.sleep(10ms);
    silent = co_await ur::socket::connect(ctx, options[0].coordinator);
    const std::string half = "u";
    co_await silent->send(half);
    stranger = co_await ur::connect(ctx, options[0].coordinator);
    co_return co_await ur::join(ctx, options[1]);
  };
  auto groups = co_await ur::when_all(ur::join(ctx, options[0]), latecomer());
  co_await ur::when_all(test::check_all_reduce(std::get<0>(groups), 5),
                        test::check_all_reduce(std::get<1>(groups), 5));
  CHECK(std::get<1>(groups).size() == 2);
}

ASYNC_TEST("two jobs never see each other, even on one port") {
  std::vector<ur::join_options> options = test::rank_options(2);
  options = {options[0], options[1], options[0], options[1]};
  // Each rank 0 is reached first by the other job's rank 1.
  options[0].job = options[3].job = "red";
  options[1].job = options[2].job = "blue";
  auto run = [&](std::size_t index) -> ur::task<> {
    ur::result<ur::group> joined = co_await join_after(ctx, options[index], 100ms * index);
    std::array<char, 2> initials{};
    co_await joined.value().all_gather(std::span(options[index].job).first(1), initials);
    CHECK(initials[0] == initials[1]);
    co_await joined.value().close();
  };
  co_await ur::when_all(run(0), run(1), run(2), run(3));
}

ASYNC_TEST("a coordinator of another version is named") {
  const ur::join_options options = test::rank_options(2)[1];
  ur::listener listening = ur::listen(ctx, options.coordinator);
  std::optional<ur::channel> caller;
  auto answer = [&]() -> ur::task<> {
    caller = co_await listening.accept();
    const std::string future = ur::detail::record_writer().put(std::uint32_t{99}).data();
    co_await caller->send(future);
  };
  co_await ur::when_all(
      answer(), test::fails(ur::join(ctx, options), ur::errc::version_mismatch, "by version 99"));
}

ASYNC_TEST("a rank of the first release fails the join on both sides") {
  using namespace ur::detail;
  for (const int old_rank : {0, 1}) {
    const std::vector<ur::join_options> options = test::rank_options(2, "tcp");
    const join_settings self(options[old_rank]);
    const wireup steps(ctx, self, own_location());
    bootstrap tree(ctx, self, "old", steps.own().join_id, wireup::rounds);
    const auto as_released = [&]() -> ur::task<> {
      std::string info = steps.own().encode();
      info.resize(info.size() - sizeof group_version);
      co_await tree.resolve_coordinator();
      co_await tree.all_gather(info);
      co_await tree.all_gather(info);
    };
    const ur::errc code = ur::errc::version_mismatch;
    co_await ur::when_all(test::fails(tree.run(as_released()), code, "by version 1"),
                          test::fails(ur::join(ctx, options[1 - old_rank]), code, "by version 1"));
  }
}

ASYNC_TEST("groups that come and go leave no descriptor behind") {
  auto body = [](ur::group& world) { return world.barrier(); };
  co_await test::on_ranks(ctx, 3, body);
  co_await ctx.sleep(100ms);
  const std::ptrdiff_t before = test::open_descriptors();
  for (int round = 0; round < 5; ++round) co_await test::on_ranks(ctx, 3, body);
  co_await test::eventually(ctx, [before] { return test::open_descriptors() <= before; });
}
