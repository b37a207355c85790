// An echo server on `socket`, for the rows `echo/`. It ends when its connections have.

#include <array>
#include <cstdio>
#include <exception>
#include <span>
#include <string>

#include <usbrdma/core/scope.hpp>
#include <usbrdma/io/socket.hpp>

namespace ur = usbrdma;

namespace {

ur::task<> echo(ur::socket peer) {
  std::array<std::byte, 1024> buffer{};
  for (;;) {
    const std::size_t count = co_await peer.recv_some(buffer);
    if (count == 0) co_return;
    co_await peer.send(std::span(buffer).first(count));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: echo_server PORT CONNECTIONS");
  ur::context ctx;
  ur::acceptor door(ctx, std::string("0.0.0.0:") + argv[1]);
  auto serve = [&](ur::scope& tasks) -> ur::task<> {
    for (int left = std::stoi(argv[2]); left > 0; --left) {
      ur::socket peer = co_await door.accept();
      tasks.spawn(echo(std::move(peer)));
    }
  };
  ctx.run(ur::with_scope(serve));
} catch (const std::exception& failure) {
  static_cast<void>(std::fprintf(stderr, "%s\n", failure.what()));
  return 1;
}
