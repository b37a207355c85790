// One TCP connection, at one end of a tunnel.
#pragma once

#include <sys/socket.h>

#include <stop_token>
#include <variant>

#include "../../streams/carrier.hpp"
#include "../../streams/receive_window.hpp"

namespace cli::tunnel {

using namespace streams;

/// Chooses what the other side of `socket` sees when it closes, be it through this process's death:
/// a reset, or an end that says that nothing is missing.
inline void reset_on_close(ur::socket& socket, bool reset) {
  const linger choice{.l_onoff = reset ? 1 : 0, .l_linger = 0};
  if (::setsockopt(socket.native_handle(), SOL_SOCKET, SO_LINGER, &choice, sizeof choice) != 0) {
    throw ur::error({errno, std::system_category()}, "cannot set SO_LINGER");
  }
}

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

  void on_data(frame data) {
    received_.add(std::move(data));
    if (!received_.empty()) static_cast<void>(arrivals_.try_push({}));  // One wake-up is enough.
  }

  void on_credit(std::uint32_t frames) {
    expect(frames > 0 && frames <= window && grants_.try_push(frames), "too much credit");
  }

  void on_reset() { stop_.request_stop(); }

  std::stop_token stop_token() const noexcept { return stop_.get_token(); }

 private:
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
      data.resize(sizeof(header) + count);
      out_.send(std::move(data));
      read_all_ = count == 0;
    }
    if (!written_all_) tasks.spawn(watch_for_reset(socket));
  }

  ur::task<> write_to(ur::socket& socket) {
    for (;;) {
      while (received_.empty()) co_await arrivals_.pop();
      const std::span<const std::byte> data = received_[0].payload();
      if (data.empty()) co_return socket.shutdown_send();
      co_await socket.send(data);
      received_.pop();
      if (received_.owes_credit()) out_.send({id_, header::kind::credit, received_.take_credit()});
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

  receive_window received_{window};
  ur::task_queue<std::monostate> arrivals_{1};
  bool written_all_ = false;
};

}  // namespace cli::tunnel
