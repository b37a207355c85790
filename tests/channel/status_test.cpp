// What `running_processes` shows of real channels.

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <set>

#include "channel/faults.hpp"
#include "channel/status.hpp"
#include "channel/wiring.hpp"
#include "support/process.hpp"

namespace {

/// Heartbeats every half second, so that an idle channel is updated as often as a busy one.
test::meeting often_updated(test::meeting place) {
  return test::with_peer_timeout(std::move(place), 8s);
}

bool has_status_event(std::string_view peer, std::string_view lane, ur::lane_state state,
                      std::string_view words) {
  return std::ranges::any_of(test::own_status().events, [&](const auto& event) {
    return event.peer_id == peer && event.lane == lane && event.state == state &&
           event.reason.find(words) != std::string::npos;
  });
}

struct idle_watcher final : ur::detail::channel_watcher {
  void on_change() noexcept override {}
  void on_tick() noexcept override {}
  void on_destroyed() noexcept override {}
  std::string describe_cut() const override { return {}; }
};

}  // namespace

ASYNC_TEST("status follows a channel's traffic, is not written per message, and ends with it") {
  CHECK(test::own_status().channels.empty());
  test::channel_pair ends = co_await test::connect_pair(ctx, often_updated(test::one_tcp_lane()));
  const auto client_lane = [] { return test::status_of_side("client").lanes.at(0); };
  CHECK(test::status_of_side("client").peer_id == "server");
  CHECK(test::status_of_side("server").address.starts_with("127.0.0.1:"));
  CHECK(test::status_of_side("server").key != test::status_of_side("client").key);

  std::vector<std::byte> message(10'000);
  std::set<std::uint64_t> totals_seen;
  const auto began = std::chrono::steady_clock::now();
  ur::process_status::lane busy;
  while (std::chrono::steady_clock::now() < began + 400ms || busy.send_rate < 10'000) {
    REQUIRE(std::chrono::steady_clock::now() < began + 30s);
    co_await ends.client.send(message);
    co_await ends.server.recv(message);
    busy = client_lane();
    totals_seen.insert(busy.bytes_sent);
  }
  CHECK(std::ssize(totals_seen) <= 2 + ((std::chrono::steady_clock::now() - began) / 500ms));
  CHECK(busy.receive_rate < busy.send_rate / 2);

  co_await test::eventually(ctx, [&] { return client_lane().send_rate == 0; });
  const ur::lane_info actual = ends.client.lanes().at(0);
  const ur::process_status::lane shown = client_lane();
  CHECK(shown.name == actual.name);
  CHECK(shown.peer_name == actual.peer_name);
  CHECK(shown.state == ur::lane_state::up);
  CHECK(shown.bytes_sent == actual.bytes_sent);
  CHECK(shown.bytes_received == actual.bytes_received);
  CHECK(shown.round_trip > 0ns);

  co_await ur::when_all(ends.client.close(), ends.server.close());
  CHECK(test::own_status().channels.empty());
  CHECK(test::own_status().events.empty());
}

ASYNC_TEST("a lane's loss and return are both logged, and both are events in the status") {
  test::channel_pair ends = co_await test::connect_pair(ctx, test::one_tcp_lane());
  test::log_capture logged;
  test::break_lane(ends.client, "tcp:lo");
  CHECK(logged.count("lane tcp:lo to server") == 1);
  CHECK(test::status_of_side("client").lanes.at(0).state == ur::lane_state::down);
  CHECK(has_status_event("server", "tcp:lo", ur::lane_state::down, "the test broke it"));
  CHECK(!has_status_event("server", "tcp:lo", ur::lane_state::up, ""));

  co_await test::check_round_trip(ends);
  CHECK(test::status_of_side("client").lanes.at(0).recoveries == 1);
  CHECK(has_status_event("server", "tcp:lo", ur::lane_state::up, ""));
  // The server warns of neither, if all that it saw was a reset.
  CHECK(logged.count("is up") == logged.count("is down"));
  CHECK(logged.count("is up again after ") == logged.count("is down"));

  ends.client.reset();
  co_await test::fails(ends.server.recv_value<int>(), ur::errc::peer_lost);
  CHECK(has_status_event("client", "", ur::lane_state::down, ""));
  CHECK(!has_status_event("server", "", ur::lane_state::down, ""));
}

ASYNC_TEST("a channel without a lane is shown as relayed as soon as it has relays") {
  test::channel_pair ends = co_await test::connect_pair(ctx, test::one_tcp_lane());
  test::break_lane(ends.client, "tcp:lo");
  CHECK(!test::status_of_side("client").is_relayed);
  ur::detail::internal::state(ends.client)->set_watcher(std::make_shared<idle_watcher>());
  CHECK(test::status_of_side("client").is_relayed);
}

TEST_CASE("a cable that was logged as down is logged when it is back under another name") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up open");
  test::plug_in(bed, {"usb0", "10.77.0.1/30"}, {"usb0", "10.77.0.2/30"});
  test::log_capture logged;
  test::traffic run(bed);
  REQUIRE(test::comes_to_join(run, "usb0", "usb0"));
  test::ip(bed, 0, "link delete usb0");
  REQUIRE(test::becomes_true([&] { return logged.count("lane tcp:usb0 to") > 0; }));
  test::plug_in(bed, {"usb1", "10.77.0.1/30"}, {"usb1", "10.77.0.2/30"});
  CHECK(test::becomes_true([&] { return logged.count("lane tcp:usb1 to") > 0; }));

  // Every warning has had its answer, so a further cable is no news.
  REQUIRE(test::comes_to_join(run, "usb1", "usb1"));
  test::plug_in(bed, {"usb2", "10.77.0.5/30"}, {"usb2", "10.77.0.6/30"});
  REQUIRE(test::comes_to_join(run, "usb2", "usb2"));
  CHECK(logged.count("is up") <= logged.count("is down"));
  run.finish();
}

TEST_CASE("status says whose loop is away, from both of a process's contexts") {
  const test::meeting place = often_updated(test::one_tcp_lane());
  ur::context_options shared;
  shared.shared = true;
  ur::context running(shared);
  ur::listener listening = ur::listen(running, place.address, place.server);
  ur::context away;
  const ur::channel client = away.run(ur::connect(away, listening.addresses(), place.client));
  const ur::channel server = running.run(listening.accept());

  CHECK(test::becomes_true([] {
    const auto stuck = test::status_of_side("client");
    const auto waiting = test::status_of_side("server");
    return stuck.loop_away > 1s && stuck.peer_loop_away == 0s && waiting.loop_away == 0s &&
           waiting.peer_loop_away > 0s && waiting.peer_silent == 0s;
  }));
  away.run(test::eventually(away, [] {
    return std::ranges::all_of(test::own_status().channels, [](const auto& each) {
      return each.loop_away == 0s && each.peer_loop_away == 0s;
    });
  }));
}

ASYNC_TEST("of too many lanes, status keeps those that work and counts the others") {
  const test::meeting place = often_updated(test::one_tcp_lane());
  test::channel_pair ends = co_await test::connect_pair(ctx, place);
  auto& records = ur::detail::internal::state(ends.server)->lanes().all();
  for (int index = 0; index < 255; ++index) {
    ur::detail::lane_record& unplugged = records.emplace_front();
    unplugged.info.name = ur::detail::concat("tcp:thunderbolt", index);
    unplugged.info.peer_name = "thunderbolt0";
    unplugged.has_been_up = true;
  }
  co_await test::eventually(ctx, [] { return test::status_of_side("server").lanes_omitted > 0; });
  const ur::process_status::channel shown = test::status_of_side("server");
  CHECK(shown.lanes.size() > 35);
  CHECK(shown.lanes.size() + shown.lanes_omitted == 256);
  CHECK(shown.lanes.front().name == "tcp:lo");
}

TEST_CASE("a forked child has no status but that of its own contexts") {
  const ur::context parent;
  const test::line_pipe to_child;
  const test::line_pipe from_child;
  const test::child_process child([&] {
    from_child.put("forked");
    to_child.get();
    const ur::context own;
    from_child.put("made");
    to_child.get();
  });
  REQUIRE(from_child.get() == "forked");
  CHECK(ur::running_processes({child.id()}).empty());
  to_child.put("go on");
  REQUIRE(from_child.get() == "made");
  CHECK(ur::running_processes({child.id(), ::getpid(), child.id()}).size() == 2);
}

TEST_CASE("a child that ran no fork handlers is not shown with its parent's status") {
  const ur::context parent;
  const auto child = static_cast<pid_t>(::syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0));
  if (child == 0) {
    ::sleep(60);
    ::_exit(0);
  }
  REQUIRE(child > 0);
  CHECK(ur::running_processes({child}).empty());
  CHECK(::kill(child, SIGKILL) == 0);
  CHECK(::waitpid(child, nullptr, 0) == child);
}

TEST_CASE("status says that the kernel hides a process, but not once that has ended") {
  const test::line_pipe ready;
  const test::child_process hidden([&] {
    const ur::context ctx;
    ur::detail::check(::prctl(PR_SET_DUMPABLE, 0), "prctl");
    ready.put("hidden");
    ::sleep(120);
  });
  REQUIRE(ready.get() == "hidden");
  const auto outcome_without_capabilities = [&hidden] {
    const test::line_pipe outcome;
    const test::child_process reader([&] {
      __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3, .pid = 0};
      const std::array<__user_cap_data_struct, 2> none{};
      ur::detail::check(::syscall(SYS_capset, &header, none.data()), "capset");
      try {
        outcome.put(std::to_string(ur::running_processes({hidden.id()}).size()));
      } catch (const ur::error& failure) {
        outcome.put(failure.code() == std::errc::permission_denied ? failure.what() : "another");
      }
    });
    return outcome.get();
  };
  CHECK(outcome_without_capabilities().find("not dumpable") != std::string::npos);
  hidden.signal(SIGKILL);
  CHECK(test::becomes_true([&] { return outcome_without_capabilities() == "0"; }));
}

TEST_CASE("USBRDMA_STATUS=off publishes nothing, and a malformed value is named") {
  for (const char* value : {"off", "0"}) {
    const test::scoped_variable off("USBRDMA_STATUS", value);
    test::run([](ur::context& ctx) -> ur::task<> {
      test::channel_pair ends = co_await test::connect_pair(ctx, test::one_tcp_lane());
      test::break_lane(ends.client, "tcp:lo");
      co_await test::check_round_trip(ends);
      CHECK(ur::running_processes({::getpid()}).empty());
    });
  }
  const test::scoped_variable bad("USBRDMA_STATUS", "of");
  test::throws([] { const ur::context ctx; }, ur::errc::invalid_argument,
               "USBRDMA_STATUS is \"of\": use on or off");
}

TEST_CASE("a limit on file sizes costs a process its status, with a warning, and not its life") {
  const test::line_pipe from_child;
  test::child_process child([&] {
    const rlimit nothing{};
    ur::detail::check(::setrlimit(RLIMIT_FSIZE, &nothing), "setrlimit");
    ur::set_log_sink([&](ur::log_level /*level*/, std::string_view line) {
      if (line.starts_with("`usbrdma status`")) from_child.put(std::string(line));
    });
    const ur::context ctx;
    from_child.put(std::to_string(ur::running_processes({::getpid()}).size()));
  });
  REQUIRE(child.wait() == 0);
  CHECK(from_child.get() == "`usbrdma status` will not show this process: `ulimit -f` is too low");
  CHECK(from_child.get() == "0");
}
