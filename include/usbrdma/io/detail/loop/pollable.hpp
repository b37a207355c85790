#pragma once

// Lets coroutines wait until a descriptor is readable or writable.

#include <sys/epoll.h>

#include <array>
#include <memory>
#include <optional>

#include <usbrdma/core/detail/signal.hpp>
#include <usbrdma/io/detail/loop/event_loop.hpp>
#include <usbrdma/io/detail/loop/socket_batch.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A non-blocking descriptor whose readiness coroutines await.
class pollable final : readiness_listener {
 public:
  /// A send or a receive. Those of one direction run one after another, in the order started.
  class pending_operation : public list_node<pending_operation> {
   public:
    /// It is the first in its direction, and the descriptor may be ready.
    virtual void on_ready() noexcept = 0;

    /// The descriptor has been given up, and the operation is no longer queued.
    virtual void on_release() noexcept = 0;

   protected:
    ~pending_operation() = default;
  };

  pollable(event_loop& loop, descriptor owned)
      : loop_(&loop),
        lock_(loop.lock()),
        batch_(&loop.service<socket_batch>()),
        owned_(std::move(owned)) {
    watch_.emplace(loop, owned_.get(), static_cast<readiness_listener&>(*this));
  }

  /// For a listening socket, whose port must be free as soon as the process has ended. Where the
  /// backend would close it late, that watches an epoll, which does not keep its members open.
  [[gnu::cold]] static std::shared_ptr<pollable> listening(event_loop& loop, descriptor socket) {
    auto made = std::make_shared<pollable>(loop, std::move(socket));
    if (!loop.kernel().closes_late()) return made;
    made->epoll_ = open_epoll();
    epoll_event event{.events = EPOLLIN, .data = {}};
    check(::epoll_ctl(made->epoll_.get(), EPOLL_CTL_ADD, made->owned_.get(), &event), "epoll_ctl");
    made->watch_.emplace(loop, made->epoll_.get(), static_cast<readiness_listener&>(*made));
    return made;
  }

  event_loop& loop() const noexcept { return *loop_; }
  const shared_loop_lock& lock() const noexcept { return lock_; }
  socket_batch& batch() const noexcept { return *batch_; }
  bool is_open() const noexcept { return static_cast<bool>(owned_); }

  /// The descriptor. Throws `errc::closed` if there is none any more.
  int get(const char* step) const {
    if (!is_open()) throw error(errc::closed, concat(step, ": the socket is closed"));
    return owned_.get();
  }

  void inherit_on_fork() noexcept { owned_.inherit_on_fork(); }

  /// Waits until the descriptor may be ready. The caller keeps this object alive.
  task<> ready(direction way, const char* step) {
    if (watch_) {
      watch_->arm(way);
      co_await waiting_[static_cast<std::size_t>(way)].wait(step);
    }
    if (!is_open()) throw cancellation(step);
  }

  /// True if `added` is the first in its direction. Otherwise `on_ready` says when it is.
  bool enqueue(direction way, pending_operation& added) noexcept {
    operations(way).push_back(added);
    return operations(way).front() == &added;
  }

  void dequeue(direction way, pending_operation& ended) noexcept {
    const bool was_first = operations(way).front() == &ended;
    operations(way).erase(ended);
    if (was_first) wake_first(way);
  }

  /// Asks for an `on_ready` for the first operation.
  void arm(direction way) noexcept {
    if (watch_) watch_->arm(way);
  }

  /// Makes the sends that wait only for the batch, so that they precede what comes next.
  void flush_sends() noexcept {
    if (!operations(direction::out).empty()) batch_->flush();
  }

  /// Gives up the descriptor. Whoever waits for it is cancelled.
  descriptor release() noexcept {
    watch_.reset();
    epoll_ = {};
    flush_sends();
    for (operation_list& way : operations_) {
      while (pending_operation* pending = way.pop_front()) pending->on_release();
    }
    for (signal& way : waiting_) way.notify_all();
    return std::move(owned_);
  }

 private:
  using operation_list = list<pending_operation, pending_operation>;

  operation_list& operations(direction way) noexcept {
    return operations_[static_cast<std::size_t>(way)];
  }

  void wake_first(direction way) noexcept {
    if (pending_operation* first = operations(way).front()) first->on_ready();
  }

  void on_ready(direction way) noexcept override {
    wake_first(way);
    waiting_[static_cast<std::size_t>(way)].notify_all();
  }

  event_loop* loop_;
  shared_loop_lock lock_;  // Once released, this object may outlive the loop.
  socket_batch* batch_;
  descriptor owned_;
  descriptor epoll_;  // See `listening`.
  std::optional<watch> watch_;
  std::array<signal, 2> waiting_;
  std::array<operation_list, 2> operations_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
