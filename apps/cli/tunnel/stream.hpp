// One TCP connection, at one end of a tunnel.
#pragma once

#include <sys/socket.h>

#include <array>
#include <optional>
#include <stop_token>

#include "wire.hpp"

namespace cli::tunnel {

/// Chooses what the other side of `socket` sees when it closes, be it through this process's death:
/// a reset, or an end that says that nothing is missing.
inline void reset_on_close(ur::socket& socket, bool reset) {
  const linger choice{.l_onoff = reset ? 1 : 0, .l_linger = 0};
  if (::setsockopt(socket.native_handle(), SOL_SOCKET, SO_LINGER, &choice, sizeof choice) != 0) {
    throw ur::error({errno, std::system_category()}, "cannot set SO_LINGER");
  }
}

/// The far end sends only as many frames as it has credit for, so they can always be taken off the
/// channel at once. That is why a socket that nobody reads holds up no other.
class stream {
 public:
  stream(ur::context& ctx, frame_pool& pool, outbox out, std::uint64_t id)
      : ctx_(&ctx), pool_(&pool), out_(out), id_(id) {}

  /// Copies both ways until both have ended. Throws if `socket` is reset.
  ur::task<> relay(ur::socket socket) {
    reset_on_close(socket, true);
    auto both_ways = [&](ur::scope& tasks) -> ur::task<> {
      tasks.spawn(read_from(socket, tasks));
      co_await write_to(socket);
      written_all_ = true;
      if (read_all_) tasks.request_stop();
    };
    co_await ur::with_scope(both_ways);
    reset_on_close(socket, false);
  }

  /// Frames of different sizes overtake each other, so they are put back in order here.
  void on_data(frame data) {
    const std::uint32_t number = data.head().value;
    expect(number - next_in_ < window && !early_[number % window], "data beyond its credit");
    early_[number % window].emplace(std::move(data));
    for (; early_[next_in_ % window]; ++next_in_) {
      std::optional<frame>& next = early_[next_in_ % window];
      expect(in_order_.try_push(std::move(*next)), "data beyond its credit");
      next.reset();
    }
  }

  void on_credit(std::uint32_t frames) {
    expect(frames > 0 && frames <= window && grants_.try_push(frames), "too much credit");
  }

  void on_reset() { stop_.request_stop(); }

  std::stop_token stop_token() const noexcept { return stop_.get_token(); }

 private:
  static constexpr std::uint32_t credit_batch = window / 4;
  /// As many small frames as the credit allows at once.
  static constexpr std::size_t longest_answer =
      (window - credit_batch) * (small_frame - sizeof(header));

  /// A large frame waits for a receive, behind those of any download on the same channel. So beside
  /// one, a burst starts in small frames, which do not. Its first read may wait until a download
  /// has begun, so that is always small.
  std::span<std::byte> room_in(frame& data) const noexcept {
    const bool is_small = burst_ == 0 || (burst_ < longest_answer && out_.carries_bulk());
    return is_small ? data.payload().first(small_frame - sizeof(header)) : data.payload();
  }

  ur::task<> read_from(ur::socket& socket, ur::scope& tasks) {
    std::uint32_t credit = 0;
    for (std::uint32_t number = 0; !read_all_; ++number, --credit) {
      if (credit == 0) credit = grants_.try_pop().value_or(0);
      if (credit == 0) {
        const auto woken =
            co_await ur::when_any(grants_.pop(), ur::attempt(watch_for_reset(socket)));
        // A reset is reported only once, so it counts even if credit came at the same time.
        const ur::result<>& watched = std::get<1>(woken).value();
        if (!std::get<0>(woken) || watched.code() != ur::errc::cancelled) watched.value();
        credit = std::get<0>(woken).value().value();
      }
      frame data(*pool_);
      const std::span<std::byte> room = room_in(data);
      const std::size_t count = co_await socket.recv_some(room);
      burst_ = count < room.size() ? 0 : burst_ + count;
      // A reset also reads as the end, if the writer met it first. Then this wait is cancelled.
      if (count == 0) co_await ctx_->sleep(std::chrono::seconds(0));
      data.set_head({id_, header::kind::data, number});
      data.shorten_to(sizeof(header) + count);
      out_.send(std::move(data));
      read_all_ = count == 0;
    }
    if (!written_all_) tasks.spawn(watch_for_reset(socket));
  }

  ur::task<> write_to(ur::socket& socket) {
    for (std::uint32_t written = 1;; ++written) {
      std::optional<frame> data = co_await in_order_.pop();
      if (data->payload().empty()) co_return socket.shutdown_send();
      co_await socket.send(data->payload());
      if (written % credit_batch == 0) out_.send({id_, header::kind::credit, credit_batch});
    }
  }

  /// While a socket is not being read, nothing else would notice that it has been reset.
  ur::task<> watch_for_reset(ur::socket& socket) {
    for (;;) {
      co_await ctx_->sleep(std::chrono::milliseconds(100));
      int pending = 0;
      socklen_t size = sizeof pending;
      if (::getsockopt(socket.native_handle(), SOL_SOCKET, SO_ERROR, &pending, &size) != 0) {
        pending = errno;
      }
      if (pending != 0) throw ur::error({pending, std::system_category()}, "the socket was reset");
    }
  }

  ur::context* ctx_;
  frame_pool* pool_;
  outbox out_;
  std::uint64_t id_;
  std::stop_source stop_;

  ur::task_queue<std::uint32_t> grants_{window};
  std::size_t burst_ = 0;  // The bytes read since the socket was last emptied.
  bool read_all_ = false;

  std::array<std::optional<frame>, window> early_;
  std::uint32_t next_in_ = 0;
  ur::task_queue<frame> in_order_{window};
  bool written_all_ = false;
};

}  // namespace cli::tunnel
