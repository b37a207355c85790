// Writes of 8 MiB between programs that compute between the passes of their loops, over a channel
// and over a plain socket. The numbers say for how many milliseconds the caller, which writes, and
// the listener compute. Zero means that the side never leaves its loop.

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <numeric>
#include <thread>
#include <vector>

#include "side.hpp"

namespace workloads {
namespace {

constexpr std::size_t write_size = 8 << 20;
constexpr std::size_t write_count = 8;

std::chrono::milliseconds computing_time(const side& self) {
  return std::chrono::milliseconds(self.numbers.at(self.calling ? 0 : 1));
}

void print_write_times(const std::vector<seconds>& times) {
  const seconds total = std::accumulate(times.begin(), times.end(), seconds());
  std::printf("{\"bytes\": %zu, \"first_seconds\": %g, \"mean_seconds\": %g}\n",
              write_count * write_size, times.front().count(), total.count() / write_count);
}

void check_written(const std::vector<std::byte>& memory) {
  require(
      std::ranges::all_of(memory, [](std::byte each) { return each == std::byte{write_count}; }),
      "the last write is in place");
}

ur::task<> run_and_mark(ur::task<> work, bool& done) {
  co_await std::move(work);
  done = true;
}

ur::task<> compute_until(side& self, const bool& done) {
  while (!done && computing_time(self) > 0ms) {
    co_await self.ctx.sleep(0s);
    if (!done) std::this_thread::sleep_for(computing_time(self));
  }
}

ur::task<> beside_computing(side& self, ur::task<> work) {
  bool done = false;
  co_await ur::when_all(run_and_mark(std::move(work), done), compute_until(self, done));
}

ur::task<> write_once(ur::channel& peer, std::span<std::byte> memory, ur::remote<std::byte> far) {
  co_await peer.write(memory, far);
}

ur::task<> await_last_write(ur::channel& peer) { co_await peer.recv_value<bool>(); }

/// Repeats `call(done)` until it has moved `size` bytes. A pass ends when the socket would block.
template <class Call>
void move_in_passes(const side& self, int socket, short event, std::size_t size, Call call) {
  for (std::size_t done = 0; done < size;) {
    const ssize_t count = call(done);
    require(count > 0 || (count < 0 && errno == EAGAIN), "the socket works");
    if (count > 0) {
      done += static_cast<std::size_t>(count);
    } else if (computing_time(self) > 0ms) {
      std::this_thread::sleep_for(computing_time(self));
    } else {
      pollfd ready{.fd = socket, .events = event, .revents = 0};
      require(::poll(&ready, 1, 30'000) == 1, "the peer answers");
    }
  }
}

void send_in_passes(const side& self, int socket, std::span<const std::byte> data) {
  move_in_passes(self, socket, POLLOUT, data.size(), [&](std::size_t done) {
    return ::send(socket, &data[done], data.size() - done, MSG_DONTWAIT | MSG_NOSIGNAL);
  });
}

void receive_in_passes(const side& self, int socket, std::span<std::byte> buffer) {
  move_in_passes(self, socket, POLLIN, buffer.size(), [&](std::size_t done) {
    return ::recv(socket, &buffer[done], buffer.size() - done, MSG_DONTWAIT);
  });
}

}  // namespace

ur::task<> absent_channel(side& self) {
  ur::channel peer = co_await self.open();
  std::vector<std::byte> memory(write_size);
  const ur::region<std::byte> adopted = self.ctx.adopt(memory);
  if (self.calling) {
    const auto far = co_await peer.recv_value<ur::remote<std::byte>>();
    std::vector<seconds> times;
    for (std::size_t i = 1; i <= write_count; ++i) {
      std::ranges::fill(memory, static_cast<std::byte>(i));
      const steady::time_point start = steady::now();
      co_await beside_computing(self, write_once(peer, memory, far));
      times.emplace_back(steady::now() - start);
    }
    co_await peer.send_value(true);
    print_write_times(times);
  } else {
    const auto grant = peer.expose(memory, ur::access::write);
    co_await peer.send_value(grant.remote());
    co_await beside_computing(self, await_last_write(peer));
    check_written(memory);
  }
  for (const ur::lane_info& lane : peer.lanes()) require(lane.recoveries == 0, "no lane was lost");
  co_await part(peer);
}

/// A write is complete when its bytes are in place, so the listener answers each with a byte.
ur::task<> absent_socket(side& self) {
  const ur::socket connection = co_await self.open_socket();
  const int socket = connection.native_handle();
  std::vector<std::byte> memory(write_size);
  std::byte answer{};
  std::vector<seconds> times;
  for (std::size_t i = 1; i <= write_count; ++i) {
    if (self.calling) {
      std::ranges::fill(memory, static_cast<std::byte>(i));
      const steady::time_point start = steady::now();
      send_in_passes(self, socket, memory);
      receive_in_passes(self, socket, {&answer, 1});
      times.emplace_back(steady::now() - start);
    } else {
      receive_in_passes(self, socket, memory);
      send_in_passes(self, socket, {&answer, 1});
    }
  }
  if (self.calling) {
    print_write_times(times);
  } else {
    check_written(memory);
  }
}

}  // namespace workloads
