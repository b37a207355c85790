// 64-byte round trips on many channels of one context at once, for the row `echo/channels`.

#include <array>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include <usbrdma/usbrdma.hpp>

namespace ur = usbrdma;

namespace {

using steady = std::chrono::steady_clock;
using seconds = std::chrono::duration<double>;
using message = std::array<std::uint64_t, 8>;

ur::task<> echo(ur::channel& peer) {
  message received{};
  for (;;) {
    const std::size_t length = co_await peer.recv(received);
    co_await peer.send(std::span(received).first(length));
    if (length == 0) co_return co_await peer.close();
  }
}

ur::task<> ask(ur::channel& peer, const bool& going, std::uint64_t& round_trips) {
  message sent{};
  message echoed{};
  while (going) {
    sent.fill(++round_trips);
    co_await peer.send(sent);
    co_await peer.recv(echoed);
    if (echoed != sent) throw std::runtime_error("an echo is wrong");
  }
}

ur::task<> serve(ur::context& ctx, std::string address, std::size_t count) {
  ur::listener door = ur::listen(ctx, address);
  std::vector<ur::channel> peers;
  while (peers.size() < count) {
    ur::channel peer = co_await door.accept();
    peers.push_back(std::move(peer));
  }
  std::vector<ur::task<>> work;
  for (ur::channel& peer : peers) work.push_back(echo(peer));
  co_await ur::when_all(std::move(work));
}

ur::task<> measure(ur::context& ctx, seconds length, bool& going, const std::uint64_t& count) {
  co_await ctx.sleep(std::chrono::milliseconds(200));
  const std::uint64_t before = count;
  const steady::time_point start = steady::now();
  co_await ctx.sleep(length);
  std::printf("{\"round_trips\": %s, \"seconds\": %g}\n", std::to_string(count - before).c_str(),
              seconds(steady::now() - start).count());
  going = false;
}

ur::task<> call(ur::context& ctx, std::string address, std::size_t count, seconds length) {
  std::vector<ur::channel> peers;
  while (peers.size() < count) {
    ur::channel peer = co_await ur::connect(ctx, address);
    peers.push_back(std::move(peer));
  }
  bool going = true;
  std::uint64_t round_trips = 0;
  std::vector<ur::task<>> work;
  for (ur::channel& peer : peers) work.push_back(ask(peer, going, round_trips));
  work.push_back(measure(ctx, length, going, round_trips));
  co_await ur::when_all(std::move(work));
  message last{};
  for (ur::channel& peer : peers) {
    co_await peer.send(std::span(last).first(0));
    co_await peer.recv(last);
    co_await peer.close();
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() != 4)
    throw std::invalid_argument("usage: busy_channels call|listen ADDRESS CHANNELS SECONDS");
  ur::context ctx;
  const std::size_t count = std::stoul(words[2]);
  if (words[0] == "listen") {
    ctx.run(serve(ctx, words[1], count));
  } else {
    ctx.run(call(ctx, words[1], count, seconds(std::stod(words[3]))));
  }
} catch (const std::exception& failure) {
  static_cast<void>(std::fprintf(stderr, "%s\n", failure.what()));
  return 1;
}
