// The load for the rows `echo/`: it keeps one 64-byte message under way on each connection, and
// checks each echo. To cost less than any server, it never waits for readiness: it sweeps over its
// connections with batches of calls that do not block. It reports how much of its time was spare.

#include <arpa/inet.h>
#include <liburing.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

namespace {

using steady = std::chrono::steady_clock;
using seconds = std::chrono::duration<double>;
using message = std::array<std::uint64_t, 8>;

/// For the calls that set `errno`.
int checked(int result, const char* step) {
  if (result < 0) throw std::system_error(errno, std::system_category(), step);
  return result;
}

/// For liburing, which returns the error.
int checked_ring(int result, const char* step) {
  if (result < 0) throw std::system_error(-result, std::system_category(), step);
  return result;
}

int connect_to(const sockaddr_in& server) {
  const int socket = checked(::socket(AF_INET, SOCK_STREAM, 0), "socket");
  const int on = 1;
  checked(::setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "TCP_NODELAY");
  const std::string_view cheapest = "reno";
  checked(::setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, cheapest.data(), cheapest.size()),
          "TCP_CONGESTION");
  checked(::connect(socket, reinterpret_cast<const sockaddr*>(&server), sizeof server), "connect");
  return socket;
}

class load {
 public:
  struct totals {
    std::uint64_t echoes = 0;
    seconds length{};
    seconds spare{};  // Spent on batches that neither sent nor received anything.
  };

  load(const sockaddr_in& server, std::size_t connections) : connections_(connections) {
    checked_ring(::io_uring_queue_init(4 * batch, &ring_, 0), "io_uring_setup");
    for (connection& each : connections_) each.socket = connect_to(server);
  }

  load(const load&) = delete;
  load& operator=(const load&) = delete;

  ~load() {
    for (const connection& each : connections_) ::close(each.socket);
    ::io_uring_queue_exit(&ring_);
  }

  /// Sends for `length`, and then waits for the last echoes.
  totals run(seconds length) {
    totals sum;
    const steady::time_point start = steady::now();
    for (std::size_t index = 0; index < connections_.size(); ++index) {
      send(index);
      if (index % batch == 0) exchange(sum, true);
    }
    for (steady::time_point now = start; under_way_ > 0;) {
      const std::uint64_t before = sum.echoes;
      const bool sending = ::io_uring_sq_ready(&ring_) > 0;
      for (std::size_t i = 0; i < std::min(batch, connections_.size()); ++i) {
        receive(next_);
        next_ = (next_ + 1) % connections_.size();
      }
      exchange(sum, now - start < length);
      const steady::time_point then = std::exchange(now, steady::now());
      if (!sending && sum.echoes == before) sum.spare += now - then;
      sum.length = now - start;
      if (sum.length > length + seconds(30)) throw std::runtime_error("an echo is missing");
    }
    return sum;
  }

 private:
  struct connection {
    int socket = -1;
    message sent{};
    message echoed{};
  };

  static constexpr std::size_t batch = 32;
  static constexpr std::uint64_t a_send = ~std::uint64_t{0};

  io_uring_sqe* entry(std::uint64_t token) {
    io_uring_sqe* next = ::io_uring_get_sqe(&ring_);
    if (next == nullptr) throw std::logic_error("the ring is full");
    next->user_data = token;
    return next;
  }

  void send(std::size_t index) {
    connection& to = connections_[index];
    to.sent.fill(++serial_);
    ::io_uring_prep_send(entry(a_send), to.socket, &to.sent, sizeof to.sent,
                         MSG_DONTWAIT | MSG_NOSIGNAL);
    ++under_way_;
  }

  void receive(std::size_t index) {
    connection& from = connections_[index];
    ::io_uring_prep_recv(entry(index), from.socket, &from.echoed, sizeof from.echoed, MSG_DONTWAIT);
  }

  /// Makes the queued calls. If `go_on`, it queues the next message for each echo.
  void exchange(totals& sum, bool go_on) {
    for (int left = checked_ring(::io_uring_submit(&ring_), "submit"); left > 0; --left) {
      io_uring_cqe* next = nullptr;
      checked_ring(::io_uring_wait_cqe(&ring_, &next), "wait");
      const std::uint64_t token = next->user_data;
      const int result = next->res;
      ::io_uring_cqe_seen(&ring_, next);
      if (token != a_send && result == -EAGAIN) continue;
      if (checked_ring(result, "a call") != sizeof(message))
        throw std::runtime_error("a message was cut short");
      if (token == a_send) continue;
      if (connections_[token].echoed != connections_[token].sent)
        throw std::runtime_error("an echo is wrong");
      ++sum.echoes;
      --under_way_;
      if (go_on) send(token);
    }
  }

  io_uring ring_{};
  std::vector<connection> connections_;
  std::size_t next_ = 0;
  std::size_t under_way_ = 0;
  std::uint64_t serial_ = 0;
};

}  // namespace

int main(int argc, char** argv) try {
  sockaddr_in server{};
  if (argc != 5 || ::inet_pton(AF_INET, argv[1], &server.sin_addr) != 1)
    throw std::invalid_argument("usage: echo_load IPV4 PORT CONNECTIONS SECONDS");
  server.sin_family = AF_INET;
  server.sin_port = htons(static_cast<std::uint16_t>(std::stoul(argv[2])));
  load clients(server, std::stoul(argv[3]));
  const load::totals warm_up = clients.run(seconds(0.1));
  const load::totals timed = clients.run(seconds(std::stod(argv[4])));
  std::printf("{\"echoes\": %s, \"all_echoes\": %s, \"seconds\": %g, \"spare_seconds\": %g}\n",
              std::to_string(timed.echoes).c_str(),
              std::to_string(warm_up.echoes + timed.echoes).c_str(), timed.length.count(),
              timed.spare.count());
} catch (const std::exception& failure) {
  static_cast<void>(std::fprintf(stderr, "%s\n", failure.what()));
  return 1;
}
