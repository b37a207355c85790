#include <list>

#include <usbrdma/io/socket.hpp>

#include "channel/faults.hpp"
#include "support/hosts.hpp"

namespace {

/// A port forward in user space, as `ssh -L` is. It passes on every end of a connection as a FIN.
class port_forward {
 public:
  /// `host` must differ from the target's, or the target's spare port would bypass the forward.
  port_forward(ur::context& ctx, const std::string& host, std::string target)
      : ctx_(&ctx), door_(ctx, host + ":0"), target_(std::move(target)) {}

  std::string address() const { return door_.address(); }

  /// Forwards until it is cancelled.
  ur::task<> run() {
    auto serve = [this](ur::scope& copies) -> ur::task<> {
      for (;;) {
        ur::result<ur::socket> caller = co_await ur::attempt(door_.accept());
        if (!caller && has_ended_) co_await ctx_->sleep(1h);
        ur::socket target = co_await ur::socket::connect(*ctx_, target_);
        ur::socket& near = sockets_.emplace_back(std::move(caller).value());
        ur::socket& far = sockets_.emplace_back(std::move(target));
        copies.spawn(copy(near, far));
        copies.spawn(copy(far, near));
      }
    };
    co_await ur::with_scope(serve);
  }

  void close_connections() {
    for (ur::socket& each : sockets_) each.close();
  }

  void end() {
    has_ended_ = true;
    door_.close();
    close_connections();
  }

 private:
  static ur::task<> copy(ur::socket& from, ur::socket& to) {
    std::vector<std::byte> buffer(4096);
    for (bool is_open = true; is_open;) {
      const ur::result<std::size_t> size = co_await ur::attempt(from.recv_some(buffer));
      if (!size || size.value() == 0) break;
      const ur::result<> sent =
          co_await ur::attempt(to.send(std::span(buffer).first(size.value())));
      is_open = sent.has_value();
    }
    to.close();
  }

  ur::context* ctx_;
  ur::acceptor door_;
  std::string target_;
  std::list<ur::socket> sockets_;
  bool has_ended_ = false;
};

/// Runs `body(ends, first forward)` on a channel that goes through one or two forwards.
template <class Body>
ur::task<> through_forwards(ur::context& ctx, int count, Body body) {
  const test::meeting place = test::with_peer_timeout(test::one_tcp_lane(), 4s);
  ur::listener listening = ur::listen(ctx, place.address, place.server);
  port_forward first(ctx, "127.0.0.2", listening.addresses().front());
  port_forward second(ctx, "127.0.0.3", listening.addresses().front());
  std::vector<std::string> addresses{first.address(), second.address()};
  addresses.resize(static_cast<std::size_t>(count));
  const auto use = [&]() -> ur::task<> {
    auto both =
        co_await ur::when_all(ur::connect(ctx, addresses, place.client), listening.accept());
    test::channel_pair ends{std::move(std::get<0>(both)), std::move(std::get<1>(both))};
    co_await test::check_round_trip(ends);
    co_await body(ends, first);
  };
  co_await ur::when_any(use(), first.run(), second.run());
}

}  // namespace

ASYNC_TEST("the end of one port forward of two, or of all that one carries, is not an exit") {
  for (int count = 1; count <= 2; ++count) {
    auto body = [&](test::channel_pair& ends, port_forward& first) -> ur::task<> {
      if (count == 1) first.close_connections();
      if (count == 2) first.end();
      co_await ctx.sleep(2s);
      CHECK_FALSE((ends.client.peer_has_left() || ends.server.peer_has_left()));
      co_await test::check_round_trip(ends);
    };
    co_await through_forwards(ctx, count, body);
  }
}

TEST_CASE("a port forward may close all that it carries just as either side begins to compute") {
  const test::meeting place = test::with_peer_timeout(test::one_tcp_lane(), 12s);
  ur::context running;
  ur::context away;
  std::vector<ur::listener> listeners;
  std::list<port_forward> forwards;
  std::vector<ur::task_handle<void>> forwarding;
  std::vector<test::channel_pair> pairs;
  for (const auto& [client, server] : {std::pair(&running, &away), std::pair(&away, &running)}) {
    ur::listener& listening =
        listeners.emplace_back(ur::listen(*server, place.address, place.server));
    port_forward& forward =
        forwards.emplace_back(running, "127.0.0.2", listening.addresses().front());
    forwarding.push_back(running.start(forward.run()));
    auto connecting = client->start(ur::connect(*client, forward.address(), place.client));
    auto accepting = server->start(listening.accept());
    REQUIRE(test::becomes_true(
        [&] { return !forwarding.back().test() && connecting.test() + accepting.test() == 2; }));
    pairs.push_back({connecting.get(), accepting.get()});
  }
  for (port_forward& each : forwards) each.close_connections();
  running.run(running.sleep(3500ms));
  CHECK_FALSE(pairs[0].client.peer_has_left());
  CHECK_FALSE(pairs[1].server.peer_has_left());
}

ASYNC_TEST("a peer that leaves behind a port forward is lost before the timeout") {
  for (int side = 0; side < 2; ++side) {
    auto body = [side](test::channel_pair& ends, port_forward&) -> ur::task<> {
      ur::channel& survivor = side == 0 ? ends.server : ends.client;
      (side == 0 ? ends.client : ends.server).reset();
      co_await test::fails(ur::with_timeout(survivor.recv_value<int>(), 20s), ur::errc::peer_lost,
                           "its process ended");
    };
    co_await through_forwards(ctx, 2, body);
  }
}
