#pragma once

// The awaiters of a channel's operations: each is a request to the engine.

#include <array>
#include <bit>
#include <memory>

#include <usbrdma/core/detail/compilation.hpp>
#include <usbrdma/core/detail/waiter.hpp>
#include <usbrdma/memory/region.hpp>
#include <usbrdma/protocol/request.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class connection;

struct channel_request {
  connection* channel;
  request_params params;
};

/// Yields nothing.
class channel_awaiter : public waiter, protected request {
 public:
  using request = channel_request;

  [[gnu::always_inline]] explicit channel_awaiter(const channel_request& step)
      : detail::request(step.params), channel_(step.channel) {}

  void await_resume() {
    if (skipped() || failure_) throw_failure();
  }

 protected:
  USBRDMA_DECL void start() noexcept final;

 private:
  [[gnu::noinline]] USBRDMA_DECL bool claim_for_cpu() noexcept;
  USBRDMA_DECL void on_cancel() noexcept final;
  USBRDMA_DECL void on_complete() noexcept final;
  [[noreturn, gnu::cold]] USBRDMA_DECL void throw_failure();

  connection* channel_;
  std::unique_ptr<error> failure_;
  cpu_access access_;  // For a GPU's buffer, since any lane may have to copy it with the CPU.
};

/// Yields the length of the message, in elements.
class count_awaiter final : public channel_awaiter {
 public:
  using channel_awaiter::channel_awaiter;

  std::size_t await_resume() {
    channel_awaiter::await_resume();
    return found_size / element_size;
  }
};

template <std::size_t Size>
class send_value_awaiter final : public channel_awaiter {
 public:
  struct request {
    channel_request step;
    std::array<std::byte, Size> value;
  };

  explicit send_value_awaiter(const request& params)
      : channel_awaiter(params.step), value_(params.value) {
    buffer = value_;
  }

 private:
  std::array<std::byte, Size> value_;
};

template <class T>
class recv_value_awaiter final : public channel_awaiter {
 public:
  explicit recv_value_awaiter(const channel_request& params) : channel_awaiter(params) {
    buffer = value_;
  }

  T await_resume() {
    channel_awaiter::await_resume();
    if (found_size == sizeof(T)) return std::bit_cast<T>(value_);
    throw error(errc::type_mismatch,
                concat("recv_value with tag ", key.tag, ": the message is empty"));
  }

 private:
  std::array<std::byte, sizeof(T)> value_{};
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail

#ifndef USBRDMA_SEPARATE_COMPILATION
#include <usbrdma/channel/impl/operations.ipp>
#endif
