// The traffic between llama.cpp and a worker, over a channel and over a socket that blocks, as
// llama.cpp's own does. The numbers give a token's sends, round trips, bytes out and bytes back,
// and for how many microseconds the worker computes before each answer.

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <vector>

#include "bench/histogram.hpp"
#include "side.hpp"

namespace workloads {
namespace {

/// Has the calls of a channel, but they are complete when they return.
class blocking_socket {
 public:
  blocking_socket(const side& self, int protocol)
      : socket_(::socket(AF_INET, SOCK_STREAM, protocol)) {
    const std::size_t colon = self.address.find(':');
    const auto port = static_cast<std::uint16_t>(std::stoi(self.address.substr(colon + 1)));
    const sockaddr_in where{
        AF_INET, htons(port), {::inet_addr(self.address.substr(0, colon).c_str())}, {}};
    const auto* address = reinterpret_cast<const sockaddr*>(&where);
    if (self.calling) {
      require(::connect(socket_, address, sizeof where) == 0, "the worker answers");
    } else {
      require(::bind(socket_, address, sizeof where) == 0 && ::listen(socket_, 1) == 0,
              "the port is free");
      listener_ = std::exchange(socket_, ::accept(socket_, nullptr, nullptr));
    }
    const int on = 1;
    require(::setsockopt(socket_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0,
            "the socket is open");
  }

  blocking_socket(const blocking_socket&) = delete;

  ~blocking_socket() {
    ::close(socket_);
    if (listener_ >= 0) ::close(listener_);
  }

  ur::task<> send(std::span<const std::byte> data) {
    require(::send(socket_, data.data(), data.size(), 0) == std::ssize(data),
            "the socket takes every byte");
    co_return;
  }

  ur::task<std::size_t> recv(std::span<std::byte> buffer) {
    const ssize_t size = ::recv(socket_, buffer.data(), buffer.size(), MSG_WAITALL);
    require(size == std::ssize(buffer), "every byte arrives");
    co_return buffer.size();
  }

 private:
  int socket_;
  int listener_ = -1;  // MPTCP's subflows join through it.
};

/// One round trip. Each command is three sends: its code, its length and its payload.
struct exchange {
  explicit exchange(const side& self)
      : per_token(self.numbers.at(1)),
        commands(self.numbers.at(0) / 3 / per_token),
        payload((self.numbers.at(2) / per_token / commands) - code.size() - length.size()),
        answer(self.numbers.at(3) / per_token),
        computing(self.numbers.at(4)) {}

  std::array<std::byte, 1> code{};  // Zero ends the run.
  std::array<std::byte, 8> length{};
  std::size_t per_token;
  std::size_t commands;
  std::vector<std::byte> payload;
  std::vector<std::byte> answer;
  std::chrono::microseconds computing;
};

template <class Link>
ur::task<> generate(const side& self, Link& worker) {
  exchange step(self);
  cli::histogram beyond_computing;
  const steady::time_point deadline = self.deadline();
  std::size_t exchanges = 0;
  step.code[0] = std::byte{1};
  for (steady::time_point start = steady::now(); start < deadline; start = steady::now()) {
    for (std::size_t trip = 0; trip < step.per_token; ++trip) {
      step.payload.back() = static_cast<std::byte>(++exchanges);
      for (std::size_t command = 0; command < step.commands; ++command) {
        co_await worker.send(step.code);
        co_await worker.send(step.length);
        co_await worker.send(step.payload);
      }
      co_await worker.recv(step.answer);
      require(step.answer.back() == step.payload.back(), "the answer is to this request");
    }
    beyond_computing.add(steady::now() - start - (step.computing * step.per_token));
  }
  step.code[0] = std::byte{0};
  co_await worker.send(step.code);
  std::printf("{\"bytes\": %zu, \"p50_seconds\": %g, \"p99_seconds\": %g}\n",
              exchanges * step.commands * step.payload.size(),
              beyond_computing.percentile(50).count(), beyond_computing.percentile(99).count());
}

template <class Link>
ur::task<> work(const side& self, Link& client) {
  exchange step(self);
  for (;;) {
    for (std::size_t command = 0; command < step.commands; ++command) {
      co_await client.recv(step.code);
      if (step.code[0] == std::byte{0}) co_return;
      co_await client.recv(step.length);
      co_await client.recv(step.payload);
    }
    const steady::time_point end = steady::now() + step.computing;
    step.answer.back() = step.payload.back();
    while (steady::now() < end) continue;
    co_await client.send(step.answer);
  }
}

template <class Link>
ur::task<> take_part(const side& self, Link& peer) {
  return self.calling ? generate(self, peer) : work(self, peer);
}

}  // namespace

ur::task<> token_on_channel(side& self) {
  ur::channel peer = co_await self.open();
  co_await take_part(self, peer);
  co_await part(peer);
}

ur::task<> token_on_socket(side& self) {
  blocking_socket peer(self, IPPROTO_TCP);
  co_await take_part(self, peer);
}

ur::task<> token_on_mptcp(side& self) {
  blocking_socket peer(self, IPPROTO_MPTCP);
  co_await take_part(self, peer);
}

}  // namespace workloads
