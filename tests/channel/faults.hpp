#pragma once

#include <sys/syscall.h>

#include <filesystem>

#include "support/channels.hpp"

namespace test {

/// Resets every TCP connection of this process, as a firewall would. Returns how many ends it
/// reset.
inline int reset_all_connections() {
  int count = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int number = std::stoi(entry.path().filename());
    tcp_info info{};
    socklen_t size = sizeof info;
    if (number <= STDERR_FILENO || ::getsockopt(number, IPPROTO_TCP, TCP_INFO, &info, &size) != 0 ||
        info.tcpi_state != TCP_ESTABLISHED)
      continue;
    const sockaddr none{AF_UNSPEC, {}};
    // ThreadSanitizer would take `connect` for a race with the heartbeat thread's `send`.
    // It fails if a loop on another thread has just closed the socket.
    if (::syscall(SYS_connect, number, &none, sizeof none) == 0) ++count;
  }
  return count;
}

inline meeting with_peer_timeout(meeting place, std::chrono::milliseconds timeout) {
  place.client.peer_timeout = place.server.peer_timeout = timeout;
  return place;
}

inline ur::task<> check_round_trip(channel_pair& ends) {
  co_await ends.client.send_value(1);
  const int there = co_await ends.server.recv_value<int>();
  co_await ends.server.send_value(there + 1);
  const int back = co_await ends.client.recv_value<int>();
  CHECK(back == 2);
}

}  // namespace test
