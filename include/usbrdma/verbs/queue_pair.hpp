#pragma once

// `verbs::queue_pair`: awaitable SEND, RECV, WRITE and READ with no protocol on top.

#include <memory>

#include <usbrdma/verbs/connection.hpp>
#include <usbrdma/verbs/detail/pending_work.hpp>
#include <usbrdma/verbs/device.hpp>

namespace usbrdma::inline USBRDMA_ABI::verbs {

/// A reliable connection (RC) with no protocol on top, so it talks to any plain verbs program.
///
/// Each operation is one work request. They are posted in the order in which they are awaited, and
/// wait their turn when the queue is full. Regions are used in place; other memory is copied. So
/// are operations of up to 1 MiB on a larger region: on a card until it is registered, on USB4
/// always.
///
/// A failed or cancelled operation fails the queue pair, and with it every other operation. A
/// mistake in a call, or an operation that the device lacks, fails only that call. Nothing tells a
/// pending `recv` that the peer has died, so give it a timeout.
class queue_pair {
 public:
  /// `depth` is how many receives, and how many other operations, the device holds at a time.
  USBRDMA_DECL explicit queue_pair(device& owner, std::uint32_t depth = 128);

  queue_pair(queue_pair&&) noexcept = default;

  queue_pair& operator=(queue_pair&& other) noexcept {
    queue_pair old(std::move(other));
    std::swap(state_, old.state_);
    return *this;
  }

  /// Returns when neither the device nor the peer can touch memory through it. Pending operations
  /// end as cancelled.
  USBRDMA_DECL ~queue_pair();

  /// What the peer needs in order to connect. The GID and the MTU are those of `device::info`.
  USBRDMA_DECL endpoint local() const;

  /// Makes this side ready. The peer must have done the same before either sends, and on USB4 it
  /// must have a `recv` pending for each `send`.
  USBRDMA_DECL task<> connect(const endpoint& peer);

  /// Sends one message, and completes when the peer's device has it.
  template <detail::readable_buffer R>
  auto send(R&& data) {
    return describe<void>(detail::verb::send, detail::span_of(data));
  }

  /// Receives the next message and returns its length in elements. One that does not fit gives
  /// `errc::message_too_long`, and fails the queue pair.
  template <detail::writable_buffer R>
  auto recv(R&& buffer) {
    return describe<std::size_t>(detail::verb::recv, detail::span_of(buffer));
  }

  /// RDMA WRITE. `data` and `target` have the same length, or it throws `errc::out_of_range`.
  template <class T, detail::readable_buffer R>
    requires(detail::buffer_of<R, T> && !std::is_const_v<T>)
  auto write(R&& data, remote<T> target) {
    return describe<void>(detail::verb::write, detail::span_of(data), target);
  }

  /// RDMA READ, likewise. Throws `errc::not_supported` on a device that has none.
  template <class T, detail::writable_buffer R>
    requires detail::buffer_of<R, T>
  auto read(R&& buffer, remote<T> source) {
    return describe<void>(detail::verb::read, detail::span_of(buffer), source);
  }

 private:
  const std::shared_ptr<detail::work_queues>& queues() const noexcept {
    detail::ensure(state_ != nullptr, "a queue pair is not used after it was moved from");
    return state_;
  }

  template <class Result, class T, class U = T>
  detail::operation<detail::work_awaiter<Result>> describe(detail::verb what, std::span<T> memory,
                                                           remote<U> far = {}) const {
    return detail::operation<detail::work_awaiter<Result>>(
        {queues(), what, detail::unconst(std::as_bytes(memory)), sizeof(T), far.address(),
         far.key(), far.size()});
  }

  std::shared_ptr<detail::work_queues> state_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::verbs

#ifndef USBRDMA_SEPARATE_COMPILATION
#include <usbrdma/verbs/impl/queue_pair.ipp>
#endif
