// What programs/echo_server.cpp does, on Asio at its quickest: one thread, no locks, a concrete
// executor, and callbacks in place of coroutines.

#include <array>
#include <cstdio>
#include <deque>
#include <string>
#include <system_error>
#include <utility>

#include <asio.hpp>

namespace {

using asio::ip::tcp;
using tcp_socket = asio::basic_stream_socket<tcp, asio::io_context::executor_type>;

class session {
 public:
  explicit session(tcp_socket peer) : peer_(std::move(peer)) {
    peer_.set_option(tcp::no_delay(true));
  }

  void receive() {
    peer_.async_read_some(asio::buffer(buffer_), [this](std::error_code code, std::size_t count) {
      if (code == asio::error::eof) return peer_.close();
      if (code) throw std::system_error(code, "receive");
      send(count);
    });
  }

 private:
  void send(std::size_t count) {
    async_write(peer_, asio::buffer(buffer_, count), [this](std::error_code code, std::size_t) {
      if (code) throw std::system_error(code, "send");
      receive();
    });
  }

  tcp_socket peer_;
  std::array<char, 1024> buffer_{};
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: asio_echo PORT CONNECTIONS");
  asio::io_context ctx(ASIO_CONCURRENCY_HINT_UNSAFE);  // The hint 1, and no locking.
  tcp::acceptor door(ctx, {tcp::v4(), static_cast<asio::ip::port_type>(std::stoi(argv[1]))});
  std::deque<session> sessions;
  for (int left = std::stoi(argv[2]); left > 0; --left) {
    tcp_socket peer(ctx);
    door.accept(peer);
    sessions.emplace_back(std::move(peer)).receive();
  }
  ctx.run();
} catch (const std::exception& failure) {
  static_cast<void>(std::fprintf(stderr, "%s\n", failure.what()));
  return 1;
}
