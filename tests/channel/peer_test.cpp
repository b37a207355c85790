#include <list>

#include "support/channels.hpp"
#include "support/process.hpp"

namespace {

constexpr int compute_for_three_seconds = -1;

/// Answers each number with its successor, and each large message with the same bytes.
ur::task<> work(ur::context& ctx, std::string address, ur::channel_options options) {
  ur::channel head = co_await ur::connect(ctx, address, options);
  std::vector<int> message(200'000);
  for (;;) {
    const std::size_t count = co_await head.recv(message);
    if (message[0] == compute_for_three_seconds) std::this_thread::sleep_for(3s);
    ++message[0];
    co_await head.send(std::span(message).first(count));
  }
}

ur::channel_options options_for(const std::string& id, std::chrono::milliseconds timeout) {
  ur::channel_options options;
  options.id = id;
  options.lanes = "tcp";
  options.peer_timeout = timeout;
  return options;
}

/// A process that waits to be told where to connect.
struct worker {
  explicit worker(const std::string& id, std::chrono::milliseconds timeout = 60s)
      : process([&] {
          ::close(STDERR_FILENO);
          const std::string address = pipe.get();
          ur::context ctx;
          ctx.run(work(ctx, address, options_for(id, timeout)));
        }) {}

  ur::task<ur::channel> join(ur::listener& listening) const {
    pipe.put(listening.addresses().front());
    return listening.accept();
  }

  test::line_pipe pipe;
  test::child_process process;
};

ur::task<int> send_request(ur::channel& peer, int number) {
  co_await peer.send_value(number);
  co_return co_await peer.recv_value<int>();
}

}  // namespace

TEST_CASE("a receive ends when its peer is killed, long before the timeout") {
  const worker victim("victim");
  test::run([&](ur::context& ctx) -> ur::task<> {
    ur::listener listening = ur::listen(ctx, "127.0.0.1:0", options_for("head", 60s));
    ur::channel peer = co_await victim.join(listening);
    CHECK(peer.peer_id() == "victim");
    victim.process.signal(SIGKILL);
    co_await test::fails(ur::with_timeout(peer.recv_value<int>(), 20s), ur::errc::peer_lost,
                         "victim");
  });
}

TEST_CASE("a peer that dies with heartbeats unread is lost long before the timeout") {
  const worker victim("victim");
  test::run([&](ur::context& ctx) -> ur::task<> {
    ur::listener listening = ur::listen(ctx, "127.0.0.1:0", options_for("head", 60s));
    ur::channel peer = co_await victim.join(listening);
    co_await send_request(peer, 1);
    victim.process.signal(SIGSTOP);
    std::this_thread::sleep_for(3s);  // Three heartbeats.
    victim.process.signal(SIGKILL);
    co_await test::fails(ur::with_timeout(peer.recv_value<int>(), 20s), ur::errc::peer_lost,
                         "victim");
  });
}

TEST_CASE("a stopped peer is lost after the timeout, and before that not even a lane is") {
  const worker sleeper("sleeper");
  test::run([&](ur::context& ctx) -> ur::task<> {
    ur::listener listening = ur::listen(ctx, "127.0.0.1:0", options_for("head", 2s));
    ur::channel peer = co_await sleeper.join(listening);
    const auto wake = [&]() -> ur::task<> {
      co_await ctx.sleep(900ms);
      sleeper.process.signal(SIGCONT);
    };
    sleeper.process.signal(SIGSTOP);
    const auto answers = co_await ur::when_all(send_request(peer, 1), wake());
    CHECK(std::get<0>(answers) == 2);
    CHECK((test::lanes_up(peer) == 1 && peer.lanes().front().recoveries == 0));
    sleeper.process.signal(SIGSTOP);
    co_await test::fails(ur::with_timeout(peer.recv_value<int>(), 20s), ur::errc::peer_lost,
                         "sleeper");
  });
}

TEST_CASE("a peer that computes for several timeouts is not lost") {
  const worker busy("busy", 1s);
  test::run([&](ur::context& ctx) -> ur::task<> {
    ur::listener listening = ur::listen(ctx, "127.0.0.1:0", options_for("head", 1s));
    ur::channel peer = co_await busy.join(listening);
    const int answer = co_await send_request(peer, compute_for_three_seconds);
    CHECK(answer == 0);
  });
}

TEST_CASE("a peer that computes cannot hold up a cancellation or a close") {
  const worker busy("busy", 1s);
  test::run([&](ur::context& ctx) -> ur::task<> {
    ur::listener listening = ur::listen(ctx, "127.0.0.1:0", options_for("head", 1s));
    ur::channel peer = co_await busy.join(listening);
    co_await peer.send_value(compute_for_three_seconds);
    co_await ctx.sleep(200ms);
    const std::vector<int> large(100'000);
    co_await test::fails(ur::with_timeout(peer.send(large), 10ms), ur::errc::timed_out,
                         "send to busy");
    co_await test::fails(peer.close(), ur::errc::timed_out, "acknowledge the close");
  });
}

TEST_CASE("a stop request ends a lone receive") {
  const worker idle("idle");
  ur::context ctx;
  ur::listener listening = ur::listen(ctx, "127.0.0.1:0", options_for("head", 60s));
  ur::channel peer = ctx.run(idle.join(listening));
  std::stop_source stop;
  const std::jthread other([&] {
    std::this_thread::sleep_for(20ms);
    stop.request_stop();
  });
  test::throws([&] { return ctx.run(peer.recv_value<int>(), stop.get_token()); },
               ur::errc::cancelled, "recv from idle");
  CHECK(ctx.run(send_request(peer, 4)) == 5);
}

TEST_CASE("a head outlives workers that are killed at random points, and takes their successors") {
  std::mt19937_64 random(test::seed());
  const worker steady("steady");
  std::list<worker> victims;
  for (int i = 0; i < 12; ++i) victims.emplace_back("victim");
  test::run([&](ur::context& ctx) -> ur::task<> {
    ur::listener listening = ur::listen(ctx, "127.0.0.1:0", options_for("head", 60s));
    ur::channel survivor = co_await steady.join(listening);
    std::vector<int> message(200'000);
    const auto use = [&](ur::channel& peer) -> ur::task<> {
      for (int round = 0;; ++round) {
        const auto part = std::span(message).first(round % 2 == 0 ? message.size() : 1);
        part[0] = round;
        co_await peer.send(part);
        co_await peer.recv(part);
        REQUIRE(part[0] == round + 1);
      }
    };
    const auto kill = [&](const worker& victim) -> ur::task<> {
      co_await ctx.sleep(std::chrono::microseconds(random() % 5000));
      victim.process.signal(SIGKILL);
    };
    for (const worker& victim : victims) {
      ur::channel peer = co_await victim.join(listening);
      co_await ur::when_all(test::fails(use(peer), ur::errc::peer_lost, "victim"), kill(victim));
      const int answer = co_await send_request(survivor, 7);
      CHECK(answer == 8);
    }
  });
}
