#pragma once

// `shield`: runs clean-up in a task that has been stopped.

#include <utility>

#include <usbrdma/core/task.hpp>

namespace usbrdma::inline USBRDMA_ABI {

/// Awaits a task or an operation, which no outer stop request or time limit reaches. Give it a
/// limit of its own: `shield(with_timeout(work, 1s))`.
template <detail::awaitable A>
task<detail::await_result<A>> shield(A operand) {
  detail::environment* env = co_await detail::this_environment{};
  detail::cancel_source never_stopped;
  env->stop = &never_stopped;
  co_return co_await std::move(operand);
}

}  // namespace usbrdma::inline USBRDMA_ABI
