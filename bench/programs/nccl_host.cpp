// Drives the NCCL plugin as a proxy thread does, between two processes, and prints JSON.
//
// usage: nccl_host LIBRARY stream|pingpong SECONDS RANK FOLDER
//        nccl_host LIBRARY|ADDRESS BYTES SECONDS RANK FOLDER
// The ranks, 0 and 1, leave their handles for each other in FOLDER. The second form times round
// trips that are 300 µs apart, as in decoding. With rank 1's IPv4 address, they go over a bare
// socket.
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <thread>
#include <vector>

#include "host.hpp"

namespace {

using steady = std::chrono::steady_clock;
using seconds = std::chrono::duration<double>;

constexpr std::size_t message_size = 512 << 10;
constexpr std::size_t depth = 8;
constexpr seconds warm_up{0.5};

/// NCCL's proxy also yields whenever a pass has found nothing to do.
template <class Call>
auto poll(Call call) {
  for (;; ::sched_yield()) {
    if (auto found = call()) return found;
  }
}

/// A connection each way, with a ring of buffers. A message of no bytes ends a run.
class rank {
 public:
  rank(const char* library, int number, const std::filesystem::path& folder) : net_(library, 11) {
    nccl::handle_bytes handle{};
    char* const text = reinterpret_cast<char*>(handle.data());
    void* door = net_.listen(handle);
    std::ofstream(folder / std::to_string(number)).write(text, handle.size());
    poll([&] {
      return std::ifstream(folder / std::to_string(1 - number)).read(text, handle.size()).good();
    });
    out_ = poll([&] { return net_.try_connect(handle); });
    in_ = poll([&] { return net_.try_accept(door); });
    out_memory_ = net_.reg_mr(out_, memory_);
    in_memory_ = net_.reg_mr(in_, memory_);
  }

  void stream_out(seconds length) {
    const steady::time_point end = steady::now() + std::chrono::ceil<steady::duration>(length);
    std::array<void*, depth> requests{};
    std::uint64_t number = 0;
    for (std::size_t endings = 0; endings < depth; ++number) {
      if (number >= depth) wait(requests.at(number % depth));
      const bool over = steady::now() > end;
      const std::span<std::byte> data = buffer(number);
      std::memcpy(data.data(), &number, sizeof number);
      std::memcpy(data.last(sizeof number).data(), &number, sizeof number);
      requests.at(number % depth) = net_.try_send(out_, over ? data.first(0) : data, out_memory_);
      endings += over ? 1 : 0;
    }
    for (void* request : requests) wait(request);
  }

  void stream_in() {
    std::array<void*, depth> requests{};
    for (std::size_t i = 0; i < depth; ++i) requests.at(i) = receive(i);
    steady::time_point start = steady::now();
    steady::time_point last = start;
    const steady::time_point warm = start + std::chrono::ceil<steady::duration>(warm_up);
    std::uint64_t bytes = 0;
    for (std::uint64_t number = 0, endings = 0; endings < depth; ++number) {
      if (wait(requests.at(number % depth)) == 0) {
        ++endings;
        continue;
      }
      const std::span<std::byte> data = buffer(number);
      if (std::memcmp(data.data(), &number, sizeof number) != 0 ||
          std::memcmp(data.last(sizeof number).data(), &number, sizeof number) != 0) {
        throw std::runtime_error("a message has the wrong bytes");
      }
      requests.at(number % depth) = receive(number);
      last = steady::now();
      if (last < warm) start = last;
      if (last >= warm) bytes += message_size;
    }
    std::printf("{\"bytes\": %ju, \"seconds\": %f}\n", std::uintmax_t{bytes},
                seconds(last - start).count());
  }

  void ping(seconds length) {
    std::vector<double> times;
    const steady::time_point start = steady::now();
    for (steady::time_point before = start; before - start < length; before = steady::now()) {
      void* reply = receive(0);
      void* call = net_.try_send(out_, buffer(1).first(64), out_memory_);
      wait(reply);
      if (before - start > warm_up) times.push_back(seconds(steady::now() - before).count());
      wait(call);
    }
    wait(net_.try_send(out_, {}, out_memory_));
    std::ranges::sort(times);
    std::printf("{\"p50_seconds\": %.9f}\n", times.at(times.size() / 2));
  }

  void pong() {
    for (void* call = receive(0); wait(call) > 0;) {
      void* reply = net_.try_send(out_, buffer(1).first(64), out_memory_);
      call = receive(0);
      wait(reply);
    }
  }

  /// As in NCCL, the receive is posted well before its message comes.
  void expect() { expected_ = receive(0); }
  std::size_t take() { return wait(expected_); }
  void give(std::size_t size) { wait(net_.try_send(out_, buffer(1).first(size), out_memory_)); }

 private:
  std::span<std::byte> buffer(std::uint64_t number) {
    return std::span(memory_).subspan(number % depth * message_size, message_size);
  }

  void* receive(std::uint64_t number) { return net_.try_recv(in_, buffer(number), in_memory_); }

  std::size_t wait(void* request) const {
    return *poll([&] { return net_.test(request); });
  }

  nccl::host net_;
  std::vector<std::byte> memory_ = std::vector<std::byte>(depth * message_size, std::byte{1});
  void* out_;
  void* in_;
  void* out_memory_;
  void* in_memory_;
  void* expected_ = nullptr;
};

/// A connection on Reno that both ends spin on.
class bare_socket {
 public:
  bare_socket(const char* host, bool is_first, std::size_t size) : memory_(size) {
    sockaddr_in address{
        .sin_family = AF_INET, .sin_port = htons(5300), .sin_addr = {}, .sin_zero = {}};
    check(::inet_pton(AF_INET, host, &address.sin_addr) - 1);
    const auto* generic = reinterpret_cast<const sockaddr*>(&address);
    socket_ = check(::socket(AF_INET, SOCK_STREAM, 0));
    const int yes = 1;
    check(::setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes));
    check(::setsockopt(socket_, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes));
    check(::setsockopt(socket_, IPPROTO_TCP, TCP_CONGESTION, "reno", 4));
    if (is_first) {
      poll([&] { return ::connect(socket_, generic, sizeof address) == 0; });
    } else {
      check(::bind(socket_, generic, sizeof address));
      check(::listen(socket_, 1));
      socket_ = check(::accept(socket_, nullptr, nullptr));
    }
  }

  void expect() {}

  std::size_t take() {
    for (std::size_t done = 0; done < memory_.size();) {
      const ssize_t count = ::recv(socket_, &memory_[done], memory_.size() - done, MSG_DONTWAIT);
      if (count == 0) return 0;
      if (count < 0 && errno == EAGAIN) ::sched_yield();
      if (count > 0 || errno != EAGAIN) done += static_cast<std::size_t>(check(count));
    }
    return memory_.size();
  }

  void give(std::size_t size) {
    if (size == 0) check(::shutdown(socket_, SHUT_WR));
    if (size > 0) check(::send(socket_, memory_.data(), size, 0));
  }

 private:
  template <class Result>
  static Result check(Result result) {
    if (result < 0) throw std::system_error(errno, std::system_category(), "the bare socket");
    return result;
  }

  std::vector<std::byte> memory_;
  int socket_;
};

template <class Link>
void decode(Link& link, bool is_first, std::size_t size, seconds length) {
  std::vector<double> times;
  link.expect();
  while (!is_first && link.take() > 0) {
    link.give(size);
    link.expect();
  }
  if (!is_first) return;
  for (const steady::time_point start = steady::now(); steady::now() - start < length;) {
    const steady::time_point due = steady::now() + std::chrono::microseconds(300);
    while (steady::now() < due) continue;
    const steady::time_point before = steady::now();
    link.give(size);
    if (link.take() != size) throw std::runtime_error("an answer has the wrong length");
    if (before - start > warm_up) times.push_back(seconds(steady::now() - before).count());
    link.expect();
  }
  link.give(0);
  std::ranges::sort(times);
  std::printf("{\"p50_seconds\": %.9f}\n", times.at(times.size() / 2));
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 6) throw std::runtime_error("give LIBRARY stream|pingpong SECONDS RANK FOLDER");
  const seconds length = seconds(std::stod(argv[3])) + warm_up;
  const bool first = std::stoi(argv[4]) == 0;
  if (argv[1][0] != '/') {
    bare_socket link(argv[1], first, std::stoul(argv[2]));
    decode(link, first, std::stoul(argv[2]), length);
    return 0;
  }
  rank me(argv[1], first ? 0 : 1, argv[5]);
  if (argv[2] == std::string_view("stream")) {
    first ? me.stream_in() : me.stream_out(length);
  } else if (argv[2] == std::string_view("pingpong")) {
    first ? me.ping(length) : me.pong();
  } else {
    decode(me, first, std::stoul(argv[2]), length);
  }
} catch (const std::exception& failure) {
  std::fprintf(stderr, "nccl_host: %s\n", failure.what());
  return 1;
}
