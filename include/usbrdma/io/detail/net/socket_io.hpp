#pragma once

// Sends and receives on a connected socket from coroutines.

#include <memory>

#include <usbrdma/core/detail/waiter.hpp>
#include <usbrdma/io/detail/loop/pollable.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

using shared_socket = std::shared_ptr<pollable>;

/// One send or receive, which yields a count of bytes. Until it ends it is in one of three places:
/// behind an earlier operation on its socket, waiting for readiness, or in the loop's batch. In
/// none of them does the kernel have its buffer, and it takes no byte that was not asked for.
class socket_awaiter final : public waiter, batched_call, pollable::pending_operation {
 public:
  enum class goal : std::uint8_t { receive_some, receive_all, send_all };

  struct request {
    pollable* socket;
    goal what;
    bytes buffer;
  };

  explicit socket_awaiter(const request& wanted) : socket_(wanted.socket), goal_(wanted.what) {
    way = goal_ == goal::send_all ? direction::out : direction::in;
    buffer = wanted.buffer;
  }

  std::size_t await_resume() const {
    if (failure_ == ECANCELED) throw cancellation(step());
    if (failure_ != 0) throw system_failure(failure_, step());
    return moved_;
  }

 private:
  const char* step() const noexcept { return way == direction::in ? "recv" : "send"; }

  void start() override {
    descriptor = socket_->get(step());
    if (!socket_->enqueue(way, *this)) return;
    if (!socket_->batch().take_direct_turn()) return socket_->batch().add(*this);
    perform_directly(*this);
    on_result();
  }

  void on_ready() noexcept override {
    if (!batched_call::linked()) socket_->batch().add(*this);
  }

  void on_result() noexcept override {
    if (result >= 0) {
      moved_ += static_cast<std::size_t>(result);
      buffer = buffer.subspan(static_cast<std::size_t>(result));
      if (result == 0 || buffer.empty() || goal_ == goal::receive_some) return end(0);
    } else if (!would_block(result)) {
      return end(static_cast<int>(-result));
    }
    if (stopping_) return end(ECANCELED);
    socket_->arm(way);
  }

  // A call in the batch is still made, in this pass. So bytes that have arrived beat a timeout that
  // the loop notices in the same pass, however long it was away.
  void on_cancel() noexcept override {
    stopping_ = true;
    if (!batched_call::linked()) return end(ECANCELED);
    socket_->batch().hurry(*this);
  }

  void on_release() noexcept override {
    socket_->batch().withdraw(*this);
    finish();
  }

  void end(int failure) noexcept {
    failure_ = failure;
    socket_->dequeue(way, *this);
    finish();
  }

  pollable* socket_;
  std::size_t moved_ = 0;
  int failure_ = ECANCELED;
  goal goal_;
  bool stopping_ = false;
};

inline operation<socket_awaiter> call_on(pollable& socket, socket_awaiter::goal what,
                                         bytes buffer) {
  return operation<socket_awaiter>({&socket, what, buffer});
}

/// Yields zero at the end of the stream.
inline task<std::size_t> receive_some(shared_socket socket, bytes buffer) {
  co_return co_await call_on(*socket, socket_awaiter::goal::receive_some, buffer);
}

inline task<> receive_all(shared_socket socket, bytes buffer) {
  if (buffer.empty()) co_return;
  const std::size_t count = co_await call_on(*socket, socket_awaiter::goal::receive_all, buffer);
  if (count < buffer.size()) throw error(errc::closed, "recv: the peer closed the connection");
}

inline task<> send_all(shared_socket socket, const_bytes data) {
  if (data.empty()) co_return;
  const std::size_t count =
      co_await call_on(*socket, socket_awaiter::goal::send_all, unconst(data));
  ensure(count == data.size(), "a socket takes at least a byte, or gives an error");
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
