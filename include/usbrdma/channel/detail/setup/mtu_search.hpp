#pragma once

// Starts a handshake on a path that may drop large packets without a word, as a switch does whose
// MTU is below that of the interfaces. TCP would resend them for minutes.

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <vector>

#include <usbrdma/channel/detail/connection.hpp>
#include <usbrdma/core/when.hpp>
#include <usbrdma/io/timeout.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

inline std::string describe_lost_packets(const socket_address& to, unsigned size) {
  return concat("packets of ", size, " bytes do not cross between here and ", to.host_text(),
                ". Check the MTU of each port and switch on the way");
}

/// An introduction fills a packet. If it gets no answer, either the peer is busy or such packets
/// are lost, and only an answer to a smaller one tells which.
class mtu_search : immovable {
 public:
  /// `way` must outlive it.
  mtu_search(connection& channel, const tcp_way& way, std::uint16_t port)
      : channel_(&channel), way_(&way), port_(port) {}

  /// Yields a connection whose introductions have crossed. `mtu` is the limit to start with, or
  /// zero, and is lowered if need be. The caller sets a time limit.
  [[gnu::cold]] task<handshake> run(unsigned& mtu) {
    shared_socket socket = co_await connect(mtu);
    const std::optional<packet_sizes> sizes = packet_sizes_of(socket->get("connect"));
    if (!sizes || sizes->whole <= least_mtu) co_return co_await introduce(std::move(socket));
    const environment* env = co_await this_environment{};
    nursery both(*env);
    std::optional<handshake> first;
    both.start(await_answer(socket, first, both), nullptr);
    both.start(search(socket, sizes->whole, both), nullptr);
    co_await both.join();
    if (first) co_return std::move(*first);
    if (!best_) throw cancellation("the handshake");
    if (best_mtu_ < sizes->whole) {
      mtu = best_mtu_;
      announce("using packets of ", mtu, " bytes, because ",
               describe_lost_packets(way_->to, sizes->whole));
    }
    co_return std::move(*best_);
  }

 private:
  static constexpr duration connect_limit = std::chrono::milliseconds(400);
  static constexpr duration patience = std::chrono::milliseconds(100);
  /// Long enough for TCP to send a lost packet again.
  static constexpr duration trial_time = std::chrono::milliseconds(250);
  static constexpr int grace_steps = 8;
  static constexpr int max_connects = 8;
  /// Jumbo frames of two sizes, Ethernet, most tunnels, and IPv6's least.
  static constexpr std::array<unsigned, 5> usual_mtus{9000, 4000, 1500, 1400, 1280};

  [[gnu::cold]] task<shared_socket> connect(unsigned mtu) {
    shared_socket socket =
        co_await with_timeout(connect_by(channel_->loop(), *way_, port_, mtu), connect_limit);
    // If we give up half way, the peer must not take the close for the end of this process.
    set_abortive(socket->get("connect"), true);
    co_return socket;
  }

  [[gnu::cold]] task<handshake> introduce(shared_socket socket) {
    handshake handshaker(std::move(socket), channel_->settings().key);
    co_await handshaker.introduce();
    co_return handshaker;
  }

  /// An introduction on a new connection. It waits for a busy peer, and outlasts a lost SYN.
  [[gnu::cold]] task<handshake> try_size(unsigned mtu) {
    for (int count = 1;; ++count) {
      result<shared_socket> socket = co_await attempt(connect(mtu));
      if (socket.code() != errc::timed_out || count == max_connects)
        co_return co_await introduce(std::move(socket).value());
    }
  }

  task<handshake> probe() { return try_size(least_mtu); }

  [[gnu::cold]] task<> await_answer(shared_socket socket, std::optional<handshake>& answered,
                                    nursery& both) {
    handshake handshaker = co_await introduce(std::move(socket));
    answered.emplace(std::move(handshaker));
    both.stop().cancel();
  }

  [[gnu::cold]] task<> search(shared_socket first, unsigned full_size, nursery& both) {
    co_await sleep(patience);
    // The far kernel acknowledges what reaches it, however busy the peer is.
    const std::optional<packet_sizes> state = packet_sizes_of(first->get("connect"));
    if (state && state->any_unacknowledged)
      channel_->suspect(describe_lost_packets(way_->to, full_size));
    const time_point began = clock::now();
    const result<handshake> least = co_await attempt(probe());
    if (!least) co_return;  // The first attempt ends for the same reason, and reports it.
    channel_->suspect(describe_lost_packets(way_->to, full_size));

    // The full size gets another chance, in case it met a passing fault.
    std::vector<unsigned> sizes{full_size};
    for (const unsigned usual : usual_mtus) {
      if (usual < full_size) sizes.push_back(usual);
    }
    const duration grace = trial_time + std::min(4 * (clock::now() - began), 4 * trial_time);
    co_await when_any(try_all(sizes), outlast_probe(grace));
    if (best_) both.stop().cancel();
  }

  [[gnu::cold]] task<> try_all(const std::vector<unsigned>& sizes) {
    std::vector<task<>> trials;
    for (const unsigned size : sizes) trials.push_back(trial(size));
    co_await when_all(std::move(trials));
  }

  /// Either side may pause at any moment. So the trials' time starts once the peer has answered a
  /// later probe, and ends with its answer to another, which follows those to resent packets.
  [[gnu::cold]] task<> outlast_probe(duration grace) {
    const result<handshake> first = co_await attempt(probe());
    if (!first) co_return;
    // A pause of this side uses up only one step.
    for (int step = 0; step < grace_steps; ++step) co_await sleep(grace / grace_steps);
    result<handshake> last = co_await attempt(probe());
    if (last) keep_if_best(least_mtu, std::move(last).value());
  }

  [[gnu::cold]] task<> trial(unsigned size) {
    // Only the full size can be larger. It needs no limit, and TCP takes none of over 32 KiB.
    const unsigned mtu = size > usual_mtus.front() ? 0 : size;
    result<handshake> outcome = co_await attempt(try_size(mtu));
    if (outcome) keep_if_best(size, std::move(outcome).value());
  }

  void keep_if_best(unsigned size, handshake passed) {
    if (size <= best_mtu_) return;
    best_mtu_ = size;
    best_.emplace(std::move(passed));
  }

  connection* channel_;
  const tcp_way* way_;
  std::uint16_t port_;
  std::optional<handshake> best_;
  unsigned best_mtu_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
