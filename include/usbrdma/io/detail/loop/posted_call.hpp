#pragma once

// The queue entry for a user's function, as `context::post` makes it.

#include <concepts>
#include <memory>
#include <utility>

#include <usbrdma/core/detail/scheduler.hpp>
#include <usbrdma/core/log.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A function that has been posted to a context's thread. It deletes itself when it has run.
template <std::invocable Function>
class posted_call final : public runnable {
 public:
  /// `if_thrown` is logged with an exception.
  explicit posted_call(Function function,
                       const char* if_thrown = "a function given to context::post threw")
      : function_(std::move(function)), if_thrown_(if_thrown) {}

  void run() noexcept override {
    const std::unique_ptr<posted_call> self(this);
    try {
      function_();
    } catch (...) {
      log_exception(log_level::error, if_thrown_);
    }
  }

 private:
  Function function_;
  const char* if_thrown_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
