#pragma once

// Logs the callers that a listener refuses.

#include <chrono>
#include <set>
#include <utility>

#include <usbrdma/core/detail/time.hpp>
#include <usbrdma/core/error.hpp>
#include <usbrdma/core/log.hpp>
#include <usbrdma/io/detail/net/address.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A caller may try again many times a second, as a joining rank does. So each host gets one
/// warning a minute for each cause.
class refusal_log {
 public:
  [[gnu::cold]] void add(const socket_address& caller, const error& cause, time_point now) {
    if (now >= period_end_) {
      warned_.clear();
      period_end_ = now + std::chrono::minutes(1);
    }
    const bool is_permanent = cause.code() == errc::authentication_failed ||
                              cause.code() == errc::version_mismatch ||
                              cause.code() == errc::protocol_error;
    const bool warns = is_permanent && warned_.size() < max_warnings &&
                       warned_.emplace(caller.host(), cause.code().value()).second;
    log(warns ? log_level::warn : log_level::debug, "refused ", caller.text(), ": ", cause.what());
  }

 private:
  static constexpr std::size_t max_warnings = 256;

  std::set<std::pair<socket_address::octets, int>> warned_;
  time_point period_end_{};
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
