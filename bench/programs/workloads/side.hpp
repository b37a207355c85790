// One of the two processes of a workload. Each workload prints its figures as JSON.
#pragma once

#include <chrono>
#include <cstdint>
#include <fstream>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include <usbrdma/usbrdma.hpp>

namespace ur = usbrdma;

namespace workloads {

using namespace std::chrono_literals;
using steady = std::chrono::steady_clock;
using seconds = std::chrono::duration<double>;

/// A figure from /proc/self/status, in bytes: "VmRSS:" for now, "VmHWM:" for the peak.
inline std::int64_t resident_bytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  std::int64_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == field && status >> kibibytes) return kibibytes * 1024;
  }
  throw std::runtime_error("/proc/self/status has no " + field);
}

inline void require(bool condition, const char* what) {
  if (!condition) throw std::runtime_error(std::string("it is not true that ") + what);
}

struct side {
  /// The next channel to the other side.
  ur::task<ur::channel> open() {
    if (calling) co_return co_await ur::connect(ctx, address);
    if (!listener) listener.emplace(ur::listen(ctx, address));
    co_return co_await listener->accept();
  }

  /// A plain connection instead.
  ur::task<ur::socket> open_socket() {
    if (calling) co_return co_await ur::socket::connect(ctx, address);
    ur::acceptor listening(ctx, address);
    co_return co_await listening.accept();
  }

  steady::time_point deadline() const {
    return steady::now() + std::chrono::duration_cast<steady::duration>(length);
  }

  std::int64_t resident_before_the_context = resident_bytes("VmRSS:");
  ur::context ctx;
  std::optional<ur::listener> listener;
  bool calling = false;
  std::string address;
  seconds length{};
  std::vector<std::uint64_t> numbers;
};

/// Closes once the peer is done too.
inline ur::task<> part(ur::channel& peer) {
  const ur::tag farewell{~0ULL};
  co_await peer.send_value(true, farewell);
  co_await peer.recv_value<bool>(farewell);
  co_await peer.close();
}

ur::task<> stream(side& self);
ur::task<> urgent(side& self);
ur::task<> memory(side& self);
ur::task<> idle(side& self);
ur::task<> crowd(side& self);
ur::task<> soak(side& self);
ur::task<> answers(side& self);
ur::task<> one_buffer(side& self);
ur::task<> absent_channel(side& self);
ur::task<> absent_socket(side& self);
ur::task<> ping_pong(side& self);
ur::task<> token_on_channel(side& self);
ur::task<> token_on_socket(side& self);
ur::task<> token_on_mptcp(side& self);

}  // namespace workloads
