#pragma once

// Connects to whichever of a peer's addresses answers first, as in Happy Eyeballs (RFC 8305).

#include <optional>
#include <type_traits>
#include <vector>

#include <usbrdma/core/result.hpp>
#include <usbrdma/io/detail/net/tcp.hpp>
#include <usbrdma/io/timeout.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Yields the first `connect(address)` that succeeds, and cancels the others. Each attempt starts
/// when the earlier ones have failed, or after `attempt_delay`.
///
/// If all fail, it throws `errc::connection_refused` if any did, since that shows that the host was
/// reached, and else the first failure. A failure that `is_final` is thrown at once.
template <class Connect, class Address = socket_address,
          class Task = std::invoke_result_t<Connect&, const Address&>>
Task race_addresses(std::vector<Address> addresses, duration attempt_delay, Connect connect,
                    bool (*is_final)(const error&) = nullptr) {
  ensure(!addresses.empty(), "there is an address to try");
  const environment* env = co_await this_environment{};
  nursery attempts(*env);
  std::optional<typename Task::value_type> winner;
  std::optional<error> failure;
  std::size_t running = 0;
  signal stop_waiting;
  const auto try_address = [&](Address address) -> task<> {
    bool decided = true;
    try {
      typename Task::value_type connected = co_await connect(address);
      if (!winner) winner = std::move(connected);
    } catch (const error& refusal) {
      if (refusal.code() == errc::cancelled) throw;
      decided = is_final != nullptr && is_final(refusal);
      const bool says_more = failure && failure->code() != errc::connection_refused &&
                             refusal.code() == errc::connection_refused &&
                             !attempts.stop().cancelled();
      if (!failure || says_more || decided) failure = refusal;
    }
    if (--running == 0 || decided) stop_waiting.notify_all();
    if (decided) attempts.stop().cancel();
  };
  for (const Address& address : addresses) {
    // A stop request must not throw here, before the attempts have been joined.
    if (running > 0) static_cast<void>(co_await attempt(wait_for(stop_waiting, attempt_delay)));
    if (attempts.stop().cancelled()) break;
    ++running;
    attempts.start(try_address(address), nullptr);
  }
  co_await attempts.join();
  if (winner) co_return std::move(*winner);
  if (!env->stop->cancelled()) throw error(*failure);
  attempts.rethrow_cancellation();
  throw cancellation("connect");
}

/// A TCP connection to the first of `addresses` that answers.
inline task<shared_socket> connect_to_any(event_loop& loop, std::vector<socket_address> addresses,
                                          duration attempt_delay) {
  return race_addresses(std::move(addresses), attempt_delay, [&loop](const socket_address& to) {
    return connect_socket(loop, open_socket(to.family()), to);
  });
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
