#pragma once

// Tells quickly whether a store is off. A short limit on `connect` could not: that waits seconds
// for a silent cable to a store that is on.

#include <array>
#include <chrono>
#include <string>
#include <vector>

#include <usbrdma/core/when.hpp>
#include <usbrdma/io/socket.hpp>
#include <usbrdma/io/timeout.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

class store_probe : immovable {
 public:
  /// Runs beside a `connect` to the comma list `addresses`. It throws `errc::timed_out` after 750
  /// ms unless a process answers there, and otherwise waits to be cancelled.
  static task<> fail_if_silent(context& ctx, std::string addresses) {
    co_await sleep(head_start);
    store_probe probe;
    std::vector<task<>> calls;
    for (const std::string_view each : split(addresses, ',')) {
      calls.push_back(probe.call(ctx, std::string(each)));
    }
    const result<> ended = co_await attempt(with_timeout(when_all(std::move(calls)), patience));
    if (ended.code() != errc::timed_out) ended.value();
    if (!probe.answered_) {
      throw error(errc::timed_out, concat(printable(addresses), " does not answer within ",
                                          duration(head_start + patience)));
    }
    for (;;) co_await sleep(std::chrono::hours(1));
  }

 private:
  static constexpr std::chrono::milliseconds head_start{150};
  static constexpr std::chrono::milliseconds patience{600};

  /// The kernel accepts for a process that hangs. Only one that runs reacts to an empty request.
  task<> call(context& ctx, std::string address) {
    try {
      socket caller = co_await socket::connect(ctx, address);
      caller.shutdown_send();
      std::array<std::byte, 1> reply{};
      co_await caller.recv_some(reply);
      answered_ = true;
    } catch (const error& failure) {
      if (failure.code() == errc::cancelled) throw;
      answered_ |= failure.code() == errc::connection_reset;
    }
  }

  bool answered_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
