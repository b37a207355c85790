#pragma once

// The awaiters of a channel's operations: each is a request to the engine.

#include <array>
#include <bit>
#include <memory>

#include <usbrdma/channel/detail/lists.hpp>
#include <usbrdma/channel/tag.hpp>
#include <usbrdma/core/detail/compilation.hpp>
#include <usbrdma/core/detail/waiter.hpp>
#include <usbrdma/memory/region.hpp>
#include <usbrdma/protocol/request.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class connection;
class extent_table;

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
  USBRDMA_DECL void start() noexcept override;
  USBRDMA_DECL void on_complete() noexcept override;

  connection& channel() const noexcept { return *channel_; }

  /// Ends an operation that has not been submitted, because of `cause`.
  [[gnu::cold]] USBRDMA_DECL void refuse(const error& cause) noexcept;

 private:
  [[gnu::noinline]] USBRDMA_DECL bool claim_for_cpu() noexcept;
  USBRDMA_DECL void on_cancel() noexcept final;
  [[noreturn, gnu::cold]] USBRDMA_DECL void throw_failure();

  connection* channel_;
  std::unique_ptr<error> failure_;
  cpu_access access_;  // For a GPU's buffer, since any lane may have to copy it with the CPU.
};

struct list_request {
  channel_request step;
  user_list entries;
};

/// For a list of extents or buffers, which it checks and copies when it starts. Yields nothing.
class list_awaiter : public channel_awaiter {
 public:
  using request = list_request;

  explicit list_awaiter(const list_request& params)
      : channel_awaiter(params.step), entries_(params.entries) {}

 private:
  USBRDMA_DECL void start() noexcept final;
  USBRDMA_DECL void on_complete() noexcept final;

  user_list entries_;
  extent_table* table_ = nullptr;
};

/// Yields the length of the message, in elements.
template <class Base>
class count_awaiter final : public Base {
 public:
  using Base::Base;

  std::size_t await_resume() {
    Base::await_resume();
    return this->found_size / this->element_size;
  }
};

template <class Base>
class info_awaiter final : public Base {
 public:
  using Base::Base;

  message_info await_resume() {
    Base::await_resume();
    return {tag{this->found_tag}, this->found_size / this->element_size};
  }
};

/// A write or read, which a message of `Size` bytes follows.
template <class Base, std::size_t Size>
class notice_awaiter final : public Base {
 public:
  struct request {
    typename Base::request transfer;
    request_params send;
    std::array<std::byte, Size> value;
  };

  explicit notice_awaiter(const request& params)
      : Base(params.transfer), send_(params.send), value_(params.value) {
    send_.buffer = value_;
    this->notice = &send_;
  }

 private:
  request_params send_;
  std::array<std::byte, Size> value_;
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
