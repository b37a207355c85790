#pragma once

// `shield`: runs clean-up in a task that has been stopped.

#include <utility>

#include <usbrdma/core/task.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Awaits a task or an operation, which no outer stop request or time limit reaches. So it must
/// have a time limit of its own.
template <awaitable A>
task<await_result<A>> shield(A operand) {
  environment* env = co_await this_environment{};
  cancel_source never_stopped;
  env->stop = &never_stopped;
  co_return co_await std::move(operand);
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
