// One end of a carried connection: a stream that behaves as a Linux TCP socket does.
#pragma once

#include <sys/socket.h>

#include <atomic>
#include <cerrno>
#include <deque>
#include <functional>
#include <optional>

#include "../streams/carrier.hpp"
#include "../streams/receive_window.hpp"
#include "buffer_cursor.hpp"
#include "carried_socket.hpp"
#include "endpoint.hpp"

namespace preload {

using streams::frame;
using streams::header;

/// Nothing here waits. A function that stands for a system call returns zero or an error number.
///
/// Sent bytes gather in a queue of frames, which leave as credit allows. When sending ends, the
/// rest of the queue leaves at once, and the receiver keeps room for that. So neither `close` nor
/// `exit` waits for the other program to read.
class connection final : public carried_socket {
 public:
  enum class state : std::uint8_t {
    connecting,
    open,
    ended,     ///< Both directions have ended, or it was reset or refused.
    released,  ///< The program's socket is the kernel's business again.
  };

  /// The connection's place on a channel.
  struct stream {
    streams::outbox out;
    std::uint64_t id;
    std::function<void()> on_last_bytes;  ///< Called before the frame that ends the stream.
    std::function<void()> on_detach;
  };

  connection(streams::frame_pool& pool, int family, const endpoint& local, const endpoint& remote)
      : family(family), local(local), remote(remote), pool_(&pool) {}

  state current() const noexcept { return state_; }
  bool was_accepted() const noexcept { return was_accepted_; }
  bool is_closed() const noexcept { return is_closed_; }
  std::size_t unread() const noexcept { return unread_; }
  bool awaits_data() const noexcept { return !has_end_of_stream_ && !is_closed_; }
  /// Whether it could try another channel: nothing has come from this one.
  bool is_unanswered() const noexcept { return state_ == state::connecting && !has_had_data_; }
  int take_error() noexcept { return std::exchange(error_, 0); }

  int events() const noexcept override {
    if (is_closed_ || state_ == state::released) return POLLNVAL;
    if (state_ == state::connecting) return 0;
    int found = error_ != 0 ? POLLERR : 0;
    if (unread_ > 0) found |= readable;
    if (reading_shut_) found |= readable | POLLRDHUP;
    if (writing_shut_ || !is_full()) found |= writable;
    if (reading_shut_ && writing_shut_) found |= POLLHUP;
    return found;
  }

  /// Called before each `fork` of the process. It takes no lock.
  static void note_fork() noexcept { ++forks_; }

  // The program's calls.

  void accept(int listener_family) noexcept {
    family = listener_family;
    unused_since_ = forks_;
  }

  /// Takes as much of `data` as there is room for.
  int send(buffer_cursor& data) {
    unused_since_.reset();
    if (state_ == state::connecting) return EAGAIN;
    if (error_ != 0 && data.done() == 0) return take_error();
    if (writing_shut_) return EPIPE;
    if (!stream_) {
      // The peer has closed and left. TCP too learns of that only by sending.
      if (data.skip(data.left()) > 0) end(EPIPE);
      return 0;
    }
    while (data.left() > 0) {
      if (queue_.empty() || queue_.back().size() == streams::frame_size) {
        if (is_full()) return EAGAIN;
        queue_.emplace_back(*pool_).resize(sizeof(header));
      }
      frame& last = queue_.back();
      const std::size_t used = last.size();
      last.resize(streams::frame_size);
      last.resize(used + data.copy_to(last.bytes().subspan(used)));
      if (last.size() >= merge_limit) send_queued();
    }
    return 0;
  }

  /// Zero with no bytes moved is the end of the stream.
  int receive(buffer_cursor& buffers, int flags) {
    unused_since_.reset();
    if (state_ == state::connecting) return EAGAIN;
    if (unread_ > 0) return copy_unread(buffers, flags), 0;
    if (has_end_of_stream_) return 0;
    if (error_ != 0 && buffers.done() == 0) return take_error();
    return reading_shut_ ? 0 : EAGAIN;
  }

  int shutdown(int how) {
    if (how != SHUT_RD && how != SHUT_WR && how != SHUT_RDWR) return EINVAL;
    unused_since_.reset();
    if (state_ == state::ended) return ENOTCONN;
    if (state_ == state::connecting) return abort(), 0;
    if (how != SHUT_WR) reading_shut_ = true;
    if (how != SHUT_RD && !writing_shut_) end_sending();
    notify();
    return 0;
  }

  void close(bool reset) override {
    is_closed_ = true;
    const bool resets = reset || unread_ > 0 || was_left_to_a_child();
    if (state_ == state::connecting || (state_ == state::open && resets)) abort();
    if (state_ == state::open) shutdown(SHUT_RDWR);
    received_.clear();
    notify();
  }

  /// Whether bytes or credit are being held back, to travel with what follows.
  bool needs_flush() const noexcept {
    return stream_ && ((credit_ > 0 && !queue_.empty()) || received_.owes_credit());
  }

  void flush() {
    send_queued();
    if (!stream_ || !received_.owes_credit()) return;
    send_header(header::kind::credit, received_.take_credit());
  }

  /// Sends the whole queue, and owes the credit for what that exceeds.
  void flush_all() {
    for (send_queued(); !queue_.empty(); ++debt_) send_first();
  }

  // What the channel brings.

  void attach(stream place) { stream_.emplace(std::move(place)); }

  /// The connection is no longer on its channel. One that is still connecting may try another.
  void detach() {
    queue_.clear();
    if (std::optional<stream> place = std::exchange(stream_, std::nullopt)) place->on_detach();
  }

  void on_credit(std::uint32_t frames) {
    streams::expect(frames > 0 && frames <= most_unread, "too much credit");
    if (writing_shut_) return;
    streams::expect(frames <= streams::window + debt_ - credit_, "too much credit");
    const bool was_full = is_full();
    const std::uint32_t repaid = std::min(frames, debt_);
    debt_ -= repaid;
    credit_ += frames - repaid;
    if (state_ == state::connecting) {
      state_ = state::open;
      was_accepted_ = true;
      return notify();
    }
    send_queued();
    if (was_full) notify(writable);
  }

  void on_data(frame data) {
    std::uint32_t next = received_.size();
    has_had_data_ = true;
    received_.add(std::move(data));
    for (; next < received_.size(); ++next) {
      streams::expect(!has_end_of_stream_, "data after the end of a stream");
      const std::size_t size = received_[next].payload().size();
      if (size > 0 && reading_shut_ && writing_shut_) return refuse_data();
      unread_ += size;
      if (size == 0) has_end_of_stream_ = reading_shut_ = true;
    }
    if (has_end_of_stream_ && writing_shut_) end(0);
    if (reset_after_) on_reset(*reset_after_);
    if (is_closed_) received_.clear();
    notify(reading_shut_ ? ~0 : readable);
  }

  /// A reset takes effect after the `frames` that were sent before it, which it may have overtaken.
  void on_reset(std::uint32_t frames) {
    reset_after_ = frames;
    if (state_ == state::ended || received_.next_number() != frames) return;
    end(has_end_of_stream_ ? EPIPE : ECONNRESET);
  }

  void on_channel_end() {
    if (!has_end_of_stream_) return end(ECONNRESET);
    if (!queue_.empty()) return end(EPIPE);
    detach();
  }

  /// Ends both directions. The program can still read what has arrived, and then gets `error`.
  void end(int error) {
    state_ = state::ended;
    error_ = error;
    reading_shut_ = writing_shut_ = true;
    detach();
    notify();
  }

  void release() {
    state_ = state::released;
    notify();
  }

  int family;
  endpoint local;
  endpoint remote;
  /// Whether `connect` has reported success. The next one fails.
  bool was_reported = false;

 private:
  /// A frame of this size leaves at once, so that the peer can work on it while more is sent.
  static constexpr std::size_t merge_limit = 16 << 10;
  /// A window, a send queue, and the end of the stream.
  static constexpr std::uint32_t most_unread = (2 * streams::window) + 1;

  bool is_full() const noexcept { return queue_.size() + debt_ >= streams::window; }

  /// A server that forks for each connection closes its own copy unused. The child cannot use the
  /// connection, and the peer must not take that for an empty answer.
  bool was_left_to_a_child() const noexcept { return unused_since_ && *unused_since_ != forks_; }

  void send_header(header::kind what, std::uint32_t value) {
    stream_->out.send({stream_->id, what, value});
  }

  void send_first() {
    queue_.front().set_head({stream_->id, header::kind::data, frames_sent_++});
    stream_->out.send(std::move(queue_.front()));
    queue_.pop_front();
  }

  void send_queued() {
    for (; credit_ > 0 && !queue_.empty(); --credit_) send_first();
  }

  void end_sending() {
    writing_shut_ = true;
    if (stream_) {
      flush_all();
      stream_->on_last_bytes();
      send_header(header::kind::data, frames_sent_++);
    }
    if (has_end_of_stream_) end(0);
  }

  void abort() {
    if (stream_) {
      flush_all();
      stream_->on_last_bytes();
      send_header(header::kind::reset, frames_sent_);
    }
    end(ECONNRESET);
  }

  void refuse_data() {
    abort();
    if (is_closed_) received_.clear();
  }

  void copy_unread(buffer_cursor& buffers, int flags) {
    const bool consumes = (flags & MSG_PEEK) == 0;
    std::size_t offset = offset_;
    std::size_t unread = unread_;
    for (std::uint32_t index = 0; unread > 0 && buffers.left() > 0;) {
      const std::span<const std::byte> rest = received_[index].payload().subspan(offset);
      const std::size_t count =
          (flags & MSG_TRUNC) != 0 ? buffers.skip(rest.size()) : buffers.copy_from(rest);
      unread -= count;
      offset = count < rest.size() ? offset + count : 0;
      if (count == rest.size()) consumes ? received_.pop() : static_cast<void>(++index);
    }
    if (!consumes) return;
    offset_ = offset;
    unread_ = unread;
  }

  static constinit inline std::atomic<std::uint64_t> forks_ = 0;

  streams::frame_pool* pool_;
  std::optional<stream> stream_;
  state state_ = state::connecting;
  int error_ = 0;
  bool was_accepted_ = false;
  bool is_closed_ = false;
  std::optional<std::uint64_t> unused_since_ = forks_;  // Empty once the program has used it.

  std::deque<frame> queue_;
  std::uint32_t credit_ = 0;
  std::uint32_t debt_ = 0;
  std::uint32_t frames_sent_ = 0;
  bool writing_shut_ = false;

  streams::receive_window received_{most_unread};
  std::size_t offset_ = 0;  // In the first frame's payload.
  std::size_t unread_ = 0;
  bool has_had_data_ = false;
  bool has_end_of_stream_ = false;
  bool reading_shut_ = false;
  std::optional<std::uint32_t> reset_after_;
};

}  // namespace preload
