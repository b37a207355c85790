#pragma once

// Waiting for a condition, with an optional deadline.

#include <usbrdma/core/detail/functional.hpp>
#include <usbrdma/core/detail/signal.hpp>
#include <usbrdma/io/timeout.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Waits until `holds()`, which is checked whenever `changed` is notified, or until `deadline`.
inline task<> wait_until(signal& changed, std::function<bool()> holds,
                         time_point deadline = never) {
  environment* env = co_await this_environment{};
  time_limit alarm(*env, saturate(deadline - clock::now()));
  env->stop = &alarm.stop();
  try {
    while (!holds()) co_await changed.wait();
  } catch (const error&) {
    if (!alarm.expired()) throw;
  }
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
