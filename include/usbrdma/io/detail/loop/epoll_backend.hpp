#pragma once

// The event loop's backend on epoll.

#include <sys/epoll.h>

#include <array>

#include <usbrdma/core/error.hpp>
#include <usbrdma/io/detail/descriptor.hpp>
#include <usbrdma/io/detail/loop/backend.hpp>
#include <usbrdma/io/detail/loop/wait_readable.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// For shared contexts, and for systems that refuse io_uring, as Docker's default seccomp profile
/// does.
class epoll_backend final : public backend {
 public:
  void arm(interest& watched, direction /*way*/) noexcept override {
    const bool known = watched.token != 0;
    if (!known) watched.token = interests_.add(watched);
    update(watched, known ? EPOLL_CTL_MOD : EPOLL_CTL_ADD);
  }

  void remove(interest& watched) noexcept override {
    if (watched.token == 0) return;
    update(watched, EPOLL_CTL_DEL);
    interests_.remove(watched.token);
  }

  bool submit(file_request& /*request*/) noexcept override { return false; }
  void cancel(file_request& /*request*/) noexcept override {}

  bool poll(bool spinning) noexcept override {
    if (spinning && ++polls_ % 4 != 0) return false;
    // A lane whose event was left for a later pass would seem silent to the timers of this one.
    int count = poll_batch();
    const bool any = count > 0;
    for (int batches = 1; count == batch_size && batches < most_batches; ++batches)
      count = poll_batch();
    return any;
  }

  void wait(duration limit) noexcept override { wait_readable(limit, epoll_.get()); }
  int native_handle() const noexcept override { return epoll_.get(); }
  bool prepare_wait() noexcept override { return true; }

 private:
  static constexpr int batch_size = 64;
  static constexpr int most_batches = 256;

  int poll_batch() noexcept {
    std::array<epoll_event, batch_size> events;  // NOLINT(*-member-init)
    const int count = ::epoll_wait(epoll_.get(), events.data(), batch_size, 0);
    ensure(count >= 0 || errno == EINTR, "epoll_wait works on our own descriptor");
    for (int i = 0; i < count; ++i) deliver(events[static_cast<std::size_t>(i)]);
    return count;
  }

  static std::uint32_t mask_of(direction way) { return way == direction::in ? EPOLLIN : EPOLLOUT; }

  void update(interest& watched, int change) noexcept {
    epoll_event event{.events = EPOLLONESHOT, .data = {.u64 = watched.token}};
    for (const direction way : {direction::in, direction::out}) {
      if (watched.armed(way)) event.events |= mask_of(way);
    }
    const int result = ::epoll_ctl(epoll_.get(), change, watched.descriptor, &event);
    ensure(result == 0, "epoll_ctl accepts an open descriptor (see fs.epoll.max_user_watches)");
  }

  void deliver(epoll_event event) noexcept {
    // Each listener may remove the interest, so it is looked up anew.
    for (const direction way : {direction::in, direction::out}) {
      interest* watched = interests_.find(event.data.u64);
      const bool fired = (event.events & (mask_of(way) | EPOLLERR | EPOLLHUP)) != 0;
      if (watched == nullptr || !fired || !watched->armed(way)) continue;
      watched->armed(way) = false;
      watched->listener->on_ready(way);
    }
    interest* left = interests_.find(event.data.u64);
    if (left != nullptr && (left->armed(direction::in) || left->armed(direction::out))) {
      update(*left, EPOLL_CTL_MOD);
    }
  }

  descriptor epoll_ = open_epoll();
  token_table<interest> interests_;
  unsigned polls_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
