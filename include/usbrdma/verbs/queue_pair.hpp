#pragma once

// `verbs::queue_pair`: awaitable SEND, RECV, WRITE, READ and atomics with no protocol on top.

#include <memory>

#include <usbrdma/verbs/batch.hpp>
#include <usbrdma/verbs/completion.hpp>
#include <usbrdma/verbs/connection.hpp>
#include <usbrdma/verbs/detail/pending_work.hpp>
#include <usbrdma/verbs/device.hpp>
#include <usbrdma/verbs/options.hpp>

namespace usbrdma::inline USBRDMA_ABI::verbs {

/// An RC or UC queue pair with no protocol on top, so it talks to any plain verbs program.
///
/// Each operation but `post` is one work request. They are posted in the order in which they are
/// awaited, and wait their turn when the queue is full. Regions are used in place; other memory is
/// copied. So are operations of up to 1 MiB on a larger region: on a card until it is registered,
/// on USB4 always.
///
/// In place of a buffer, an operation takes a list of them, such as an array of spans, which it
/// gathers or scatters. Like the buffers, the list must last until the await ends.
///
/// A failed or cancelled operation fails the queue pair, and with it every other operation. A
/// mistake in a call, or an operation that the device lacks, fails only that call. Nothing tells a
/// pending `recv` that the peer has died, so give it a timeout.
class queue_pair {
  template <class Result>
  using operation = detail::operation<detail::work_awaiter<Result>>;

 public:
  /// An RC queue pair with `depth` as both its depths.
  explicit queue_pair(device& owner, std::uint32_t depth = 128)
      : queue_pair(owner, queue_pair_options{.send_depth = depth, .receive_depth = depth}) {}

  /// Throws `errc::invalid_argument` for a value out of range, and `errc::not_supported` for a
  /// feature that the device lacks.
  USBRDMA_DECL queue_pair(device& owner, const queue_pair_options& options);

  queue_pair(queue_pair&&) noexcept = default;

  queue_pair& operator=(queue_pair&& other) noexcept {
    queue_pair old(std::move(other));
    std::swap(state_, old.state_);
    return *this;
  }

  /// Returns when neither the device nor the peer can touch memory through it. Pending operations
  /// end as cancelled.
  USBRDMA_DECL ~queue_pair();

  /// The options that it was made with, and in each that was empty the value that was chosen.
  USBRDMA_DECL queue_pair_options options() const;

  /// What the peer needs in order to connect.
  USBRDMA_DECL endpoint local() const;

  /// Makes this side ready. Receives may be posted before it. The peer must have connected too
  /// before either sends. On UC and on USB4 it must also have a receive pending for each message.
  USBRDMA_DECL task<> connect(const endpoint& peer);

  /// Sends one message. On RC it completes when the peer's device has it.
  template <detail::readable_buffer R>
  auto send(R&& data, std::optional<immediate> value = {}) {
    return describe<void>(detail::work_request::two_sided(detail::verb::send, data, value));
  }

  /// Receives the next message and returns its length in elements. One that does not fit gives
  /// `errc::message_too_long`, and fails the queue pair. If a WRITE with immediate data comes in
  /// its place, this call alone fails, with `errc::type_mismatch`.
  template <detail::receive_target R>
  auto recv(R&& buffer) {
    return describe<std::size_t>(detail::work_request::two_sided(detail::verb::recv, buffer));
  }

  /// Receives the next message or WRITE with immediate data, and returns a `completion`.
  template <detail::receive_target R>
  auto recv_any(R&& buffer) {
    return describe<completion>(detail::work_request::two_sided(detail::verb::recv_any, buffer));
  }

  /// The same with no buffer, for a WRITE or an empty message.
  operation<completion> recv_any() {
    return describe<completion>({.what = detail::verb::recv_any});
  }

  /// RDMA WRITE. `data` and `target` have the same length, or it throws `errc::out_of_range`. With
  /// immediate data it uses up one of the peer's receives, once the bytes are in place.
  template <class T, detail::readable_buffer R>
    requires(detail::buffer_of<detail::sge_type<R>, T> && !std::is_const_v<T>)
  auto write(R&& data, remote<T> target, std::optional<immediate> value = {}) {
    return describe<void>(
        detail::work_request::one_sided(detail::verb::write, data, target, value));
  }

  /// RDMA READ, likewise. Throws `errc::not_supported` on UC, and on a device that has none.
  template <class T, detail::receive_target R>
    requires detail::buffer_of<detail::sge_type<R>, T>
  auto read(R&& buffer, remote<T> source) {
    return describe<void>(detail::work_request::one_sided(detail::verb::read, buffer, source));
  }

  /// Adds to `target` atomically, and returns its old value. That is one element, aligned to 8
  /// bytes, in a window with `access::read_write`. Throws `errc::not_supported` on UC, and without
  /// `device_info::atomics`. It need not be atomic against the peer's CPU, or another device.
  operation<std::uint64_t> fetch_add(remote<std::uint64_t> target, std::uint64_t addend) {
    return describe<std::uint64_t>(
        detail::work_request::atomic(detail::verb::fetch_add, target, addend));
  }

  /// Likewise stores `desired` if `target` holds `expected`, and returns its old value.
  operation<std::uint64_t> compare_swap(remote<std::uint64_t> target, std::uint64_t expected,
                                        std::uint64_t desired) {
    return describe<std::uint64_t>(
        detail::work_request::atomic(detail::verb::compare_swap, target, expected, desired));
  }

  /// Posts `requests` in order, with one call to the device, and completes when all have. On a card
  /// only the last of a call to the send queue is signalled. A batch that is longer than the depth
  /// goes in parts. If any request has a mistake in it, none is posted. After any other failure,
  /// any of them may have taken effect.
  ///
  /// No request waits for an earlier one to complete, so none may use what another fetches.
  operation<void> post(batch& requests) {
    return operation<void>({queues(), {}, &detail::internal::state(requests)});
  }

  /// The libibverbs objects, for queries and for attributes that `queue_pair_options` lacks. Do not
  /// post to them, poll them or change their state. They are destroyed when the queue pair fails,
  /// and these then return null.
  USBRDMA_DECL ibv_qp* native_handle() const noexcept;
  USBRDMA_DECL ibv_cq* native_cq() const noexcept;

 private:
  const std::shared_ptr<detail::work_queues>& queues() const noexcept {
    detail::ensure(state_ != nullptr, "a queue pair is not used after it was moved from");
    return state_;
  }

  template <class Result>
  operation<Result> describe(const detail::work_request& request) const {
    return operation<Result>({queues(), request});
  }

  std::shared_ptr<detail::work_queues> state_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::verbs

#ifndef USBRDMA_SEPARATE_COMPILATION
#include <usbrdma/verbs/impl/queue_pair.ipp>
#endif
