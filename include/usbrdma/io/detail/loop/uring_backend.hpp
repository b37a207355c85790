#pragma once

// The event loop's backend on io_uring.

// liburing 2.3 leaks these names from <linux/fs.h>.
#pragma push_macro("BLOCK_SIZE")
#pragma push_macro("BLOCK_SIZE_BITS")
#undef BLOCK_SIZE
#undef BLOCK_SIZE_BITS
#include <liburing.h>
#undef BLOCK_SIZE
#undef BLOCK_SIZE_BITS
#pragma pop_macro("BLOCK_SIZE")
#pragma pop_macro("BLOCK_SIZE_BITS")

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <span>
#include <vector>

#include <usbrdma/core/error.hpp>
#include <usbrdma/io/detail/close_on_fork.hpp>
#include <usbrdma/io/detail/loop/backend.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class uring_backend final : public backend {
 public:
  /// Throws if the system refuses io_uring.
  explicit uring_backend(unsigned entries) {
    // A ring holds the sockets that it polls, so a child that had the ring would keep them open.
    // ThreadSanitizer needs the lock that `close_on_fork` holds here and in the destructor. It does
    // not see liburing's raw mmap, so nothing else orders two rings that get the same addresses.
    mark_ = close_on_fork([this, entries] { return set_up(entries); });
    reaped_.reserve(ring_.cq.ring_entries);
    has_socket_calls_ = probe_socket_calls();
  }

  ~uring_backend() override {
    mark_.unmark([this] { ::io_uring_queue_exit(&ring_); });
  }

  void arm(interest& watched, direction way) noexcept override {
    if (watched.token == 0) watched.token = interests_.add(watched);
    io_uring_sqe& entry = next_entry();
    ::io_uring_prep_poll_add(&entry, watched.descriptor, way == direction::in ? POLLIN : POLLOUT);
    entry.user_data = watched.token | static_cast<std::uint64_t>(way);
  }

  void remove(interest& watched) noexcept override {
    if (watched.token == 0) return;
    for (const direction way : {direction::in, direction::out}) {
      if (watched.armed(way)) cancel(watched.token | static_cast<std::uint64_t>(way));
    }
    interests_.remove(watched.token);
    if (watched.armed(direction::in) || watched.armed(direction::out)) enter();
  }

  // The kernel takes a ring apart in the background.
  bool closes_late() const noexcept override { return true; }

  bool submit(file_request& request) noexcept override {
    request.token = files_.add(request) | file_event;
    const auto size = static_cast<unsigned>(request.buffer.size());
    io_uring_sqe& entry = next_entry();
    switch (request.what) {
      case file_request::call::read:
        ::io_uring_prep_read(&entry, request.descriptor, request.buffer.data(), size,
                             request.offset);
        break;
      case file_request::call::write:
        ::io_uring_prep_write(&entry, request.descriptor, request.buffer.data(), size,
                              request.offset);
        break;
      case file_request::call::sync: ::io_uring_prep_fsync(&entry, request.descriptor, 0); break;
    }
    entry.user_data = request.token;
    return true;
  }

  void cancel(file_request& request) noexcept override { cancel(request.token); }

  bool batches_socket_calls() const noexcept override { return has_socket_calls_; }

  // With MSG_DONTWAIT the kernel finishes each call while it is submitted, with EAGAIN if need be.
  // So no request outlives this function, to hold a buffer or a socket, or to end with its thread.
  void perform(std::span<socket_call* const> calls) noexcept override {
    calls_ = calls;
    unfinished_calls_ = calls.size();
    for (std::size_t i = 0; i < calls.size(); ++i) {
      const socket_call& call = *calls[i];
      const bytes memory = call.buffer.first(std::min(call.buffer.size(), largest_socket_call));
      io_uring_sqe& entry = next_entry();
      if (call.way == direction::in) {
        ::io_uring_prep_recv(&entry, call.descriptor, memory.data(), memory.size(), MSG_DONTWAIT);
      } else {
        ::io_uring_prep_send(&entry, call.descriptor, memory.data(), memory.size(),
                             MSG_DONTWAIT | MSG_NOSIGNAL);
      }
      entry.user_data = ((i + 1) << 2) | no_event;
    }
    while (unfinished_calls_ > 0) {
      enter();
      reap();
    }
  }

  bool poll(bool /*spinning*/) noexcept override {
    const unsigned flags = __atomic_load_n(ring_.sq.kflags, __ATOMIC_RELAXED);
    const bool kernel_has_work = (flags & (IORING_SQ_TASKRUN | IORING_SQ_CQ_OVERFLOW)) != 0;
    if (kernel_has_work || ::io_uring_sq_ready(&ring_) > 0) enter();
    reap();
    if (reaped_.empty()) return false;
    // NOLINTNEXTLINE(modernize-loop-convert): a listener can add to it.
    for (std::size_t i = 0; i < reaped_.size(); ++i) deliver(reaped_[i]);
    reaped_.clear();
    return true;
  }

  void wait(duration limit) noexcept override {
    if (!reaped_.empty()) return;
    const auto seconds = std::chrono::floor<std::chrono::seconds>(limit);
    __kernel_timespec timeout{.tv_sec = seconds.count(), .tv_nsec = (limit - seconds).count()};
    io_uring_cqe* first = nullptr;
    expect(::io_uring_submit_and_wait_timeout(&ring_, &first, 1, &timeout, nullptr));
  }

  int native_handle() const noexcept override { return ring_.ring_fd; }

  bool prepare_wait() noexcept override {
    if (::io_uring_sq_ready(&ring_) > 0) enter();
    return reaped_.empty() && ::io_uring_sq_ready(&ring_) == 0;
  }

 private:
  /// Returns the ring's descriptor.
  int set_up(unsigned entries) {
    // SINGLE_ISSUER would tie the context to the thread that made it, rather than the one running
    // it.
    constexpr unsigned flags = IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG |
                               IORING_SETUP_SUBMIT_ALL | IORING_SETUP_CLAMP | IORING_SETUP_CQSIZE;
    io_uring_params wanted{};
    wanted.flags = flags;
    // Every armed socket can complete at once. The kernel keeps what does not fit, but slowly.
    wanted.cq_entries = 8 * std::min(entries, 1U << 16);
    const int result = ::io_uring_queue_init_params(entries, &ring_, &wanted);
    if (result < 0) throw system_failure(-result, "io_uring_setup");
    // A child must not inherit the ring's mappings either: they keep it alive, as its descriptor
    // does.
    if (const int refusal = ::io_uring_ring_dontfork(&ring_); refusal < 0) {
      ::io_uring_queue_exit(&ring_);
      throw system_failure(-refusal, "io_uring_ring_dontfork");
    }
    return ring_.ring_fd;
  }

  bool probe_socket_calls() noexcept {
    io_uring_probe* probe = ::io_uring_get_probe_ring(&ring_);
    if (probe == nullptr) return false;
    const bool found = ::io_uring_opcode_supported(probe, IORING_OP_SEND) != 0 &&
                       ::io_uring_opcode_supported(probe, IORING_OP_RECV) != 0;
    ::io_uring_free_probe(probe);
    return found;
  }

  struct completion {
    std::uint64_t token;
    int result;
  };

  // The low bits of a token. The first two values are those of `direction`. Above those of
  // `no_event`, a socket call has its place in `calls_`, counted from one.
  static constexpr std::uint64_t file_event = 2;
  static constexpr std::uint64_t no_event = 3;

  static constexpr std::size_t largest_socket_call = std::size_t{1} << 30;

  static void expect(int result) noexcept {
    const bool transient =
        result == -EINTR || result == -ETIME || result == -EBUSY || result == -EAGAIN;
    ensure(result >= 0 || transient, "io_uring_enter works on a ring that was set up");
  }

  void enter() noexcept { expect(::io_uring_submit_and_get_events(&ring_)); }

  /// Copies completions out of the ring. `poll` delivers them later, so that no listener is called
  /// from inside `arm`, `remove`, `submit` or `perform`.
  void reap() noexcept {
    for (unsigned ready = ::io_uring_cq_ready(&ring_); ready > 0; --ready) {
      const io_uring_cqe& entry = ring_.cq.cqes[*ring_.cq.khead & ring_.cq.ring_mask];
      if ((entry.user_data & 3) != no_event) {
        reaped_.push_back({entry.user_data, entry.res});
      } else if (entry.user_data != no_event) {
        calls_[(entry.user_data >> 2) - 1]->result = entry.res;
        --unfinished_calls_;
      }
      ::io_uring_cq_advance(&ring_, 1);
    }
  }

  io_uring_sqe& next_entry() noexcept {
    for (;;) {
      if (io_uring_sqe* entry = ::io_uring_get_sqe(&ring_)) return *entry;
      reap();
      enter();
    }
  }

  void cancel(std::uint64_t token) noexcept {
    io_uring_sqe& entry = next_entry();
    ::io_uring_prep_cancel64(&entry, token, 0);
    entry.user_data = no_event;
  }

  void deliver(completion event) noexcept {
    const std::uint64_t kind = event.token & 3;
    if (kind == file_event) {
      file_request* request = files_.find(event.token);
      ensure(request != nullptr, "a file request waits for its completion");
      files_.remove(event.token);
      request->on_complete(event.result);
    } else if (interest* watched = interests_.find(event.token)) {
      // A failed poll counts as readiness: the listener's own call will name the error.
      const auto way = static_cast<direction>(kind);
      watched->armed(way) = false;
      watched->listener->on_ready(way);
    }
  }

  io_uring ring_{};
  close_on_fork mark_;
  token_table<interest> interests_;
  token_table<file_request> files_;
  std::vector<completion> reaped_;
  std::span<socket_call* const> calls_;  // Those of the current `perform`.
  std::size_t unfinished_calls_ = 0;
  bool has_socket_calls_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
