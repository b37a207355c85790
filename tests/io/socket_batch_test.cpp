// What `socket` promises must also hold when so many are busy that their calls are batched.

#include <poll.h>

#include <algorithm>
#include <array>
#include <thread>
#include <vector>

#include <usbrdma/core/scope.hpp>
#include <usbrdma/core/when.hpp>
#include <usbrdma/io/detail/loop/socket_batch.hpp>
#include <usbrdma/io/socket.hpp>

#include "support/test.hpp"

namespace {

struct connection {
  ur::socket near;
  ur::socket far;
  std::array<char, 4> word{};
};

using crowd = std::vector<connection>;

constexpr std::array<char, 4> ping{'p', 'i', 'n', 'g'};

/// More connections than can make direct calls in one pass.
ur::task<crowd> connect_crowd(ur::context& ctx) {
  ur::acceptor door(ctx, "127.0.0.1:0");
  const std::string address = door.address();
  crowd all;
  while (all.size() < 150) {
    ur::socket near = co_await ur::socket::connect(ctx, address);
    ur::socket far = co_await door.accept();
    all.push_back({std::move(near), std::move(far)});
  }
  co_return all;
}

template <class Work>
ur::task<> on_each(crowd& all, Work& work) {
  std::vector<ur::task<>> tasks;
  for (connection& each : all) tasks.push_back(work(each));
  co_await ur::when_all(std::move(tasks));
}

/// Waits, without the loop, until `socket` has bytes or an end to read.
bool becomes_readable(const ur::socket& socket) {
  pollfd wanted{.fd = socket.native_handle(), .events = POLLIN, .revents = 0};
  return ::poll(&wanted, 1, 10'000) == 1;
}

ur::task<> send_in_pieces(ur::socket& to, std::span<const char> data, std::mt19937_64& random) {
  while (!data.empty()) {
    const std::size_t size = std::min<std::size_t>(data.size(), 1 + (random() % 3000));
    co_await to.send(data.first(size));
    data = data.subspan(size);
  }
  to.shutdown_send();
}

ur::task<> expect_despite_timeouts(ur::socket& from, std::span<const char> expected,
                                   std::mt19937_64& random) {
  std::vector<char> received;
  for (;;) {
    std::vector<char> piece(1 + (random() % 2000));
    const auto limit = std::chrono::microseconds(random() % 3 * 500);
    const auto count = co_await ur::attempt(ur::with_timeout(from.recv_some(piece), limit));
    if (count.code() == ur::errc::timed_out) continue;
    if (count.value() == 0) break;
    piece.resize(count.value());
    received.insert(received.end(), piece.begin(), piece.end());
  }
  CHECK(std::ranges::equal(received, expected));
}

}  // namespace

TEST_CASE("many busy sockets lose no byte to cancelled receives, however small the ring") {
  std::mt19937_64 random(test::seed());
  std::vector<char> data(20'000);
  std::ranges::generate(data, [&] { return static_cast<char>(random()); });
  const auto stream = [&](connection& each) -> ur::task<> {
    const std::span<const char> own = std::span(data).subspan(random() % 1000);
    co_await ur::when_all(expect_despite_timeouts(each.far, own, random),
                          send_in_pieces(each.near, own, random));
  };
  const auto body = [&](ur::context& ctx) -> ur::task<> {
    crowd all = co_await connect_crowd(ctx);
    co_await on_each(all, stream);
  };
  for (const unsigned entries : {1U, 256U}) {
    ur::context_options options;
    options.ring_entries = entries;
    test::run(body, options);
  }
}

ASYNC_TEST("sends that were started leave in order, and before a close or a shutdown") {
  crowd all = co_await connect_crowd(ctx);
  const auto send_and_end = [&](ur::scope& tasks) -> ur::task<> {
    for (connection& each : all) {
      tasks.spawn(each.near.send(std::span(ping).first(1)));
      tasks.spawn(test::fails(each.near.recv(each.word), ur::errc::cancelled));
      tasks.spawn(each.near.send(std::span(ping).subspan(1)));
      if (&each == &all[50]) each.near.shutdown_send();
      if (&each >= &all[100]) each.near.close();
    }
    for (connection& each : all) each.near.close();
    for (connection& each : all) CHECK(becomes_readable(each.far));
    co_return;
  };
  co_await ur::with_scope(send_and_end);
  const auto receive = [](connection& each) -> ur::task<> {
    co_await each.far.recv(each.word);
    CHECK((each.word == ping));
    co_await test::fails(each.far.recv(each.word), ur::errc::closed);
  };
  co_await on_each(all, receive);
}

ASYNC_TEST("a completed send has left, and bytes that no receive asked for stay in the socket") {
  crowd all = co_await connect_crowd(ctx);
  const auto exchange = [](connection& each) -> ur::task<> {
    co_await each.near.send(ping);
    CHECK(becomes_readable(each.far));
    co_await each.far.recv(std::span(each.word).first(1));
    CHECK(::recv(each.far.native_handle(), &each.word[1], 3, 0) == 3);
    CHECK((each.word == ping));
  };
  co_await on_each(all, exchange);
}

ASYNC_TEST("bytes that arrive while the loop is away beat a timeout that passes meanwhile") {
  crowd all = co_await connect_crowd(ctx);
  const auto receive = [&](connection& each) -> ur::task<> {
    const auto outcome = co_await ur::attempt(ur::with_timeout(each.far.recv(each.word), 1ms));
    // epoll reports only so many sockets in a pass.
    if (!outcome && ctx.backend() == ur::io_backend::epoll) co_await each.far.recv(each.word);
    CHECK((each.word == ping));
  };
  const auto send_and_stay_away = [&]() -> ur::task<> {
    for (connection& each : all) CHECK(::send(each.near.native_handle(), ping.data(), 4, 0) == 4);
    for (connection& each : all) CHECK(becomes_readable(each.far));
    std::this_thread::sleep_for(2ms);
    co_return;
  };
  co_await ur::when_all(on_each(all, receive), send_and_stay_away());
}

ASYNC_TEST("among many sockets, a slow reader holds up only its sender, and a reset is an error") {
  crowd all = co_await connect_crowd(ctx);
  connection slow = std::move(all.back());
  all.pop_back();
  const std::vector<char> flood(std::size_t{64} << 20);
  const auto converse = [](connection& each) -> ur::task<> {
    for (int round = 0; round < 10; ++round) {
      co_await each.near.send(ping);
      co_await each.far.recv(each.word);
    }
    each.far.reset();
    co_await test::fails(each.near.recv(each.word), ur::errc::connection_reset);
    co_await test::fails(each.near.send(ping), ur::errc::connection_reset);
  };
  const auto both = co_await ur::when_any(on_each(all, converse), slow.near.send(flood));
  CHECK((std::get<0>(both) && !std::get<1>(both)));
}

TEST_CASE("sockets lose nothing when each run is on a thread that then exits") {
  ur::context ctx;
  crowd all = ctx.run(connect_crowd(ctx));
  const auto receive = [](connection& each) { return each.far.recv(each.word); };
  const auto send = [](connection& each) { return each.near.send(ping); };
  const auto round = [&]() -> ur::task<> {
    co_await ur::when_all(on_each(all, receive), on_each(all, send));
    for (connection& each : all) CHECK((std::exchange(each.word, {}) == ping));
    // This leaves every socket armed by this thread.
    co_await test::fails(ur::with_timeout(on_each(all, receive), 20ms), ur::errc::timed_out);
  };
  for (int i = 0; i < 3; ++i) std::jthread([&] { ctx.run(ur::with_timeout(round(), 60s)); }).join();
}

TEST_CASE("a plain thread may shut and close sockets that a shared context is serving") {
  ur::context_options options;
  options.shared = true;
  ur::context ctx(options);
  crowd all = ctx.run(connect_crowd(ctx));
  const auto receive = [](connection& each) -> ur::task<> {
    const auto count = co_await ur::attempt(each.far.recv_some(each.word));
    CHECK((count ? count.value() == 0 : count.code() == ur::errc::cancelled));
  };
  auto receiving = ctx.start(on_each(all, receive));
  std::this_thread::sleep_for(20ms);
  for (connection& each : all) {
    each.near.shutdown_send();
    each.far.close();
    each.near.reset();
  }
  receiving.get();
}

ASYNC_TEST("io_uring makes a batch of calls without waiting, and keeps none of their buffers") {
  crowd all = co_await connect_crowd(ctx);
  std::vector<ur::detail::socket_call> calls(all.size());
  std::vector<ur::detail::socket_call*> batch;
  for (std::size_t i = 0; i < all.size(); ++i) {
    calls[i].descriptor = all[i].far.native_handle();
    calls[i].buffer = std::as_writable_bytes(std::span(all[i].word));
    batch.push_back(&calls[i]);
  }
  const bool shared = ur::detail::loop_of(ctx).service<ur::detail::socket_batch>().perform(batch);
  CHECK(shared == (ctx.backend() == ur::io_backend::io_uring));
  for (const ur::detail::socket_call& call : calls) CHECK(call.result == -EAGAIN);
  for (connection& each : all) {
    co_await each.near.send(ping);
    CHECK((becomes_readable(each.far) && each.word[0] == 0));
  }
}
