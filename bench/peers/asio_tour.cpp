// What examples/tour.cpp does, as nearly as Asio can: it is compiled beside that for the row
// `compile/tour`. One TCP connection stands in for the channel, and messages for write and read.

#include <cstdint>
#include <cstdio>
#include <string_view>
#include <utility>
#include <vector>

// Asio 1.22 does not detect the coroutines of a recent Clang.
#define ASIO_HAS_CO_AWAIT 1
#define ASIO_HAS_STD_COROUTINE 1
#include <asio.hpp>

using asio::use_awaitable;
using asio::ip::tcp;
using namespace std::chrono_literals;

asio::awaitable<void> serve(asio::io_context& ctx) {
  tcp::acceptor listener(ctx, {tcp::v4(), 7471});
  tcp::socket peer = co_await listener.async_accept(use_awaitable);

  std::vector<float> cache(1 << 20);
  const std::uint64_t size = cache.size();
  co_await async_write(peer, asio::buffer(&size, sizeof size), use_awaitable);
  co_await async_read(peer, asio::buffer(cache.data(), 4096), use_awaitable);
  co_await async_write(peer, asio::buffer(cache.data() + 1024, 4096), use_awaitable);

  std::vector<float> activations(4096);
  const std::size_t bytes = co_await peer.async_read_some(asio::buffer(activations), use_awaitable);
  peer.close();
  std::printf("received %zu activations\n", bytes / sizeof(float));
}

asio::awaitable<void> call(asio::io_context& ctx) {
  tcp::resolver resolver(ctx);
  const auto addresses = co_await resolver.async_resolve("box-b", "7471", use_awaitable);
  tcp::socket peer(ctx);
  co_await async_connect(peer, addresses, use_awaitable);
  std::uint64_t size = 0;
  co_await async_read(peer, asio::buffer(&size, sizeof size), use_awaitable);

  std::vector<float> local(1024);
  co_await async_write(peer, asio::buffer(local), use_awaitable);
  co_await async_read(peer, asio::buffer(local), use_awaitable);
  asio::steady_timer limit(ctx, 2s);
  limit.async_wait([&peer](std::error_code stopped) {
    if (!stopped) peer.cancel();
  });
  co_await async_write(peer, asio::buffer(local, 64), use_awaitable);
  peer.close();
}

int main(int argc, char** argv) try {
  const std::string_view role = argc == 2 ? argv[1] : "";
  if (role != "serve" && role != "call") throw std::invalid_argument("usage: tour serve|call");
  asio::io_context ctx;
  co_spawn(ctx, role == "serve" ? serve(ctx) : call(ctx), [](const std::exception_ptr& failure) {
    if (failure) std::rethrow_exception(failure);
  });
  ctx.run();
} catch (const std::exception& failure) {
  static_cast<void>(std::fprintf(stderr, "%s\n", failure.what()));
  return 1;
}
