#pragma once

// `channel`: tagged messages and one-sided writes and reads between two peers.

#include <concepts>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include <usbrdma/channel/detail/operations.hpp>
#include <usbrdma/channel/grant.hpp>
#include <usbrdma/channel/options.hpp>
#include <usbrdma/channel/tag.hpp>
#include <usbrdma/core/priority.hpp>
#include <usbrdma/core/result.hpp>
#include <usbrdma/memory/extent.hpp>

namespace usbrdma::inline USBRDMA_ABI {

class channel;

namespace detail {

/// Another owner of the same channel, whose tags match only those of the same `space`.
USBRDMA_DECL channel in_space(const channel& original, std::uint32_t space);

/// Like `in_space`, but the result is no owner: the channel is reset when its last owner goes.
USBRDMA_DECL channel unowned_in_space(const channel& original, std::uint32_t space);

/// See `engine::close_space`.
USBRDMA_DECL void close_space(const channel& any_owner, std::uint32_t space);

}  // namespace detail

/// A connection to one peer over all the lanes between the two, from `connect` or `accept`.
///
/// Any number of operations may be in flight. When one ends, for whatever reason, nothing can touch
/// its buffer any more. A mistake in one fails only that one. Once the channel itself has failed,
/// all that remains is to receive the small messages that had arrived.
///
/// Destroying it without `close` is a `reset`. An operation must be awaited while its channel
/// lives.
class channel {
 public:
  channel(channel&&) noexcept = default;
  channel& operator=(channel&&) noexcept = default;
  ~channel() = default;

  /// Sends `data` as one message, and completes when `data` may be reused. Up to 32 KiB that is
  /// as soon as a lane has taken it. A larger message, or any while the peer is far behind, waits
  /// for a matching receive. If that was posted early, the message needs no round trip.
  ///
  /// If it is cancelled, the message arrives whole or never. A receive that had begun to take it
  /// then matches the next unclaimed message, which may have been sent after one that a later
  /// receive has claimed.
  template <detail::readable_buffer R>
    requires(!detail::buffer_list<R>)
  auto send(R&& data, tag label = {}, priority urgency = priority::normal) {
    const detail::bytes memory = detail::unconst(std::as_bytes(detail::span_of(data)));
    return plain(message<detail::element_of<R>>(kind::send, memory, label, urgency));
  }

  /// Sends `buffers`, such as an array of spans, one after another as one message. The receiver
  /// cannot tell how it was split. For buffers of different types, pass spans of bytes.
  ///
  /// Throws `errc::limit_exceeded` for more than 1,048,576 buffers.
  template <detail::buffer_list L>
  auto send(L&& buffers, tag label = {}, priority urgency = priority::normal) {
    return listed(message<detail::listed_element<L>>(kind::send, {}, label, urgency),
                  detail::user_list::of_buffers(buffers));
  }

  /// Sends a copy of `value` as a message of one element. It may not be a pointer or a view, of
  /// which only the address would travel.
  template <detail::plain_value T>
  auto send_value(const T& value, tag label = {}, priority urgency = priority::normal) {
    using awaiter = detail::send_value_awaiter<sizeof(T)>;
    typename awaiter::request step{message<T>(kind::send, {}, label, urgency), {}};
    std::memcpy(step.value.data(), &value, sizeof value);
    return detail::operation<awaiter>(step);
  }

  /// Receives the next message with `label` into `buffer`, and yields its length in elements.
  ///
  /// If it is cancelled no message is consumed, and the contents of `buffer` are unspecified. It
  /// throws `errc::message_too_long` or `errc::type_mismatch`, and drops the message, if that does
  /// not suit `buffer`. `std::byte` suits any type, on either side.
  ///
  /// `buffer` may also be a list of buffers, as for `send`, which the message fills in turn. If two
  /// of them overlap, it throws `errc::invalid_argument` and consumes nothing.
  template <detail::receive_target R>
  auto recv(R&& buffer, tag label = {}) {
    return receive<detail::count_awaiter>(buffer, label, 0);
  }

  /// Receives the earliest message whose tag is one of `labels`, and yields its `message_info`.
  /// Masked or not, the receive that was started first gets a message that suits several.
  template <detail::receive_target R>
  auto recv(R&& buffer, tag_mask labels) {
    return receive<detail::info_awaiter>(buffer, labels.label, ~labels.mask);
  }

  /// Receives a message of one element, and yields it.
  template <detail::element T>
  auto recv_value(tag label = {}) {
    return detail::operation<detail::recv_value_awaiter<T>>(message<T>(kind::recv, {}, label));
  }

  /// Waits for a message with `label` that no receive has claimed, and yields its length in
  /// elements of `T`. The message stays, even if its type is wrong.
  template <detail::element T = std::byte>
  auto probe(tag label = {}) {
    return detail::operation<detail::count_awaiter<detail::channel_awaiter>>(
        message<T>(kind::probe, {}, label));
  }

  /// The same for any of `labels`. Yields a `message_info`.
  template <detail::element T = std::byte>
  auto probe(tag_mask labels) {
    detail::channel_request step = message<T>(kind::probe, {}, labels.label);
    step.params.ignored_tag_bits = ~labels.mask;
    return detail::operation<detail::info_awaiter<detail::channel_awaiter>>(step);
  }

  /// Lets the peer read or write `memory`, which is a region or a part of one. A part that lies in
  /// several adopted regions may count as any one's.
  template <detail::readable_buffer R>
  grant<detail::element_of<R>> expose(R&& memory, access rights) {
    using element = detail::element_of<R>;
    const std::span<element> elements = detail::span_of(memory);
    detail::memory_block* block = detail::block_of(memory, registry());
    auto exposed = expose_bytes(block, std::as_bytes(elements), rights, std::is_const_v<element>);
    return detail::internal::make<grant<element>>(std::move(exposed), elements);
  }

  /// Copies `data` to the start of `target`, and completes when it is in place there. Operations
  /// that are in flight together land in any order.
  ///
  /// If it is cancelled, part may be in place. Should the peer not answer within 50 ms, bytes that
  /// had been queued may still land, but only before anything that this side sends afterwards.
  template <detail::readable_buffer R, class T>
    requires detail::buffer_of<R, T> && (!std::is_const_v<T>)
  auto write(R&& data, remote<T> target, priority urgency = priority::normal) {
    return plain(whole(kind::write, data, target, urgency));
  }

  /// Copies each of `extents` from `data` to `target`, as one write.
  ///
  /// Before anything moves, it throws `errc::out_of_range` for an extent that leaves `data` or
  /// `target`, `errc::invalid_argument` for two that overlap in `target`, and
  /// `errc::limit_exceeded` for more than 1,048,576.
  template <detail::readable_buffer R, class T, detail::extent_list L>
    requires detail::buffer_of<R, T> && (!std::is_const_v<T>)
  auto write(R&& data, remote<T> target, L&& extents, priority urgency = priority::normal) {
    return listed(one_sided(kind::write, data, target, urgency),
                  detail::user_list::of_extents(extents, target.size()));
  }

  /// Writes, and then sends `done` as `send_value` would. So the peer receives `done` only when all
  /// the bytes are in place, and never if the write fails or is cancelled before they are.
  template <detail::readable_buffer R, class T, class V>
    requires detail::buffer_of<R, T> && (!std::is_const_v<T>)
  auto write(R&& data, remote<T> target, const notice<V>& done,
             priority urgency = priority::normal) {
    return noticed<detail::channel_awaiter>(whole(kind::write, data, target, urgency), done,
                                            urgency);
  }

  template <detail::readable_buffer R, class T, detail::extent_list L, class V>
    requires detail::buffer_of<R, T> && (!std::is_const_v<T>)
  auto write(R&& data, remote<T> target, L&& extents, const notice<V>& done,
             priority urgency = priority::normal) {
    return noticed<detail::list_awaiter>({one_sided(kind::write, data, target, urgency),
                                          detail::user_list::of_extents(extents, target.size())},
                                         done, urgency);
  }

  /// Fills `buffer` from the start of `source`. If it is cancelled, part may have been filled.
  template <detail::writable_buffer R, class T>
    requires detail::buffer_of<R, T>
  auto read(R&& buffer, remote<T> source, priority urgency = priority::normal) {
    return plain(whole(kind::read, buffer, source, urgency));
  }

  /// Copies each of `extents` from `source` to `buffer`, as one read. It checks them as `write`
  /// does, except that it is in `buffer` that they must not overlap.
  template <detail::writable_buffer R, class T, detail::extent_list L>
    requires detail::buffer_of<R, T>
  auto read(R&& buffer, remote<T> source, L&& extents, priority urgency = priority::normal) {
    return listed(one_sided(kind::read, buffer, source, urgency),
                  detail::user_list::of_extents(extents, source.size()));
  }

  /// Reads, and then sends `done`, which tells the peer that it may reuse the memory.
  template <detail::writable_buffer R, class T, class V>
    requires detail::buffer_of<R, T>
  auto read(R&& buffer, remote<T> source, const notice<V>& done,
            priority urgency = priority::normal) {
    return noticed<detail::channel_awaiter>(whole(kind::read, buffer, source, urgency), done,
                                            urgency);
  }

  template <detail::writable_buffer R, class T, detail::extent_list L, class V>
    requires detail::buffer_of<R, T>
  auto read(R&& buffer, remote<T> source, L&& extents, const notice<V>& done,
            priority urgency = priority::normal) {
    return noticed<detail::list_awaiter>({one_sided(kind::read, buffer, source, urgency),
                                          detail::user_list::of_extents(extents, source.size())},
                                         done, urgency);
  }

  /// Waits until the peer's side has every message whose send has completed.
  auto flush() { return plain(bare(state(), kind::flush)); }

  /// Cancels what is pending, revokes the grants and flushes. The peer can still receive what was
  /// delivered, and then gets `errc::closed`.
  ///
  /// It needs the peer's loop to run, though not its `close`, and the peer timeout bounds it. If it
  /// fails or is cancelled, it is a `reset`.
  USBRDMA_DECL task<> close();

  /// Waits for the channel's end, and does nothing to bring it about. It returns if the peer has
  /// closed the channel, or this side has closed or reset it. Otherwise it throws why the channel
  /// failed, such as `errc::peer_lost`. Small messages may still be there to receive.
  USBRDMA_DECL task<> wait_closed();

  /// Ends the channel at once. Pending operations end as cancelled, messages that were not flushed
  /// may be lost, and the peer gets `errc::peer_lost`.
  USBRDMA_DECL void reset() noexcept;

  /// The peer's `channel_options::id`.
  USBRDMA_DECL const std::string& peer_id() const noexcept;

  /// Whether the peer is known to have closed or dropped the channel, or to have exited. One that
  /// is lost by its silence may still be running.
  USBRDMA_DECL bool peer_has_left() const noexcept;

  /// Every lane that has been up, sorted by name.
  USBRDMA_DECL std::vector<lane_info> lanes() const;

 private:
  friend detail::internal;
  using kind = detail::request_params::kind;

  explicit channel(std::shared_ptr<detail::connection> owner, std::uint32_t space = 0)
      : state_(std::move(owner)), space_(space) {}

  detail::connection& state() const noexcept {
    detail::ensure(state_ != nullptr, "a channel is not used after it was moved from");
    return *state_;
  }

  static detail::operation<detail::channel_awaiter> plain(const detail::channel_request& step) {
    return detail::operation<detail::channel_awaiter>(step);
  }

  static detail::operation<detail::list_awaiter> listed(const detail::channel_request& step,
                                                        const detail::user_list& entries) {
    return detail::operation<detail::list_awaiter>({step, entries});
  }

  template <class Base, class V>
  auto noticed(const typename Base::request& transfer, const notice<V>& done,
               priority urgency) const {
    using awaiter = detail::notice_awaiter<Base, sizeof(V)>;
    typename awaiter::request step{
        transfer, message<V>(kind::send, {}, done.label, urgency).params, {}};
    std::memcpy(step.value.data(), &done.value, sizeof(V));
    return detail::operation<awaiter>(step);
  }

  template <template <class> class Yield, class R>
  auto receive(R& target, tag label, std::uint64_t ignored_tag_bits) const {
    detail::channel_request step{&state(), detail::receive_params(target)};
    step.params.key = {label.value, space_};
    step.params.ignored_tag_bits = ignored_tag_bits;
    if constexpr (detail::buffer_list<R&>) {
      return detail::operation<Yield<detail::list_awaiter>>(
          {step, detail::user_list::of_buffers(target)});
    } else {
      return detail::operation<Yield<detail::channel_awaiter>>(step);
    }
  }

  static detail::channel_request bare(detail::connection& target, kind what) noexcept {
    detail::channel_request step{&target, {}};
    step.params.what = what;
    return step;
  }

  template <class T>
  detail::channel_request message(kind what, detail::bytes memory, tag label,
                                  priority urgency = priority::normal) const noexcept {
    return {&state(),
            {what, urgency, sizeof(T), detail::code_of<T>, memory, {label.value, space_}}};
  }

  template <class R, class T>
  detail::channel_request one_sided(kind what, R& local, remote<T> far, priority urgency) const {
    const detail::bytes memory = detail::unconst(std::as_bytes(detail::span_of(local)));
    return {&state(), {what, urgency, sizeof(T), {}, memory, {}, far.key(), far.address()}};
  }

  /// A write or read of all of `local`.
  template <class R, class T>
  detail::channel_request whole(kind what, R& local, remote<T> far, priority urgency) const {
    const std::size_t count = detail::span_of(local).size();
    if (count > far.size()) {
      throw error(errc::out_of_range,
                  detail::concat(what == kind::write ? "write" : "read", " of ", count,
                                 " elements: the remote memory has only ", far.size()));
    }
    return one_sided(what, local, far, urgency);
  }

  USBRDMA_DECL detail::memory_registry& registry() const noexcept;
  USBRDMA_DECL std::shared_ptr<detail::grant_state> expose_bytes(detail::memory_block* block,
                                                                 detail::const_bytes memory,
                                                                 access rights,
                                                                 bool is_const) const;
  USBRDMA_DECL static task<> close_or_reset(std::shared_ptr<detail::connection> closing);
  USBRDMA_DECL static task<> await_end(std::shared_ptr<detail::connection> watched);

  std::shared_ptr<detail::connection> state_;
  std::uint32_t space_;
};

}  // namespace usbrdma::inline USBRDMA_ABI

#ifndef USBRDMA_SEPARATE_COMPILATION
#include <usbrdma/channel/impl/channel.ipp>
#endif
