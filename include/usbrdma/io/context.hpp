#pragma once

// `context`: the event loop that runs tasks, and the source of regions.

#include <chrono>
#include <memory>
#include <optional>
#include <stop_token>

#include <usbrdma/core/detail/compilation.hpp>
#include <usbrdma/core/stop.hpp>
#include <usbrdma/io/detail/loop/event_loop.hpp>
#include <usbrdma/io/detail/loop/posted_call.hpp>
#include <usbrdma/io/detail/loop/sleep.hpp>
#include <usbrdma/io/task_handle.hpp>
#include <usbrdma/memory/numa.hpp>
#include <usbrdma/memory/region.hpp>

namespace usbrdma::inline USBRDMA_ABI {

enum class io_backend {
  automatic,  ///< What USBRDMA_BACKEND says; else io_uring, or epoll where that is refused.
  io_uring,
  epoll,
};

struct context_options {
  context_options() {}  // NOLINT(modernize-use-equals-default): GCC 12 mishandles aggregates.

  /// How long an idle loop keeps polling before it sleeps. Zero is allowed.
  ///
  /// While it is left at its default, the loop also polls for as long as its recent waits for peers
  /// have taken, up to 4 ms, unless the processors are oversubscribed.
  std::chrono::microseconds spin{50};
  io_backend backend = io_backend::automatic;
  /// The size of the io_uring submission queue. It limits batching, and nothing else.
  unsigned ring_entries = 256;
  /// The NUMA node on which regions are allocated, and to which the standby thread, and a thread
  /// while it is in `run`, are bound. If unset, both are left to the kernel and to `numactl`: a
  /// page is then allocated on the node of the thread that first touches it.
  std::optional<numa_node> node;
  /// Lets any thread use the context and what is made from it, and keeps transfers going while none
  /// does, on a standby thread. Tasks still run one at a time, on whichever thread runs the loop.
  ///
  /// A shared context uses epoll: io_uring finishes a request on the thread that submitted it,
  /// which may be computing.
  bool shared = false;
  /// False makes even the default `spin` a fixed time.
  bool adaptive_spin = true;
};

/// An event loop. Unless it is `shared`, one thread at a time uses it and everything made from it.
/// It must outlive its channels, listeners, sockets, files and handles.
class context : detail::immovable {
 public:
  context() : context(context_options()) {}

  USBRDMA_DECL explicit context(const context_options& options);
  USBRDMA_DECL ~context();

  /// Runs the loop until a task or an operation ends, and returns its value or rethrows.
  template <detail::awaitable A>
  detail::await_result<A> run(A work) {
    std::optional<detail::value_of<A>> result;
    run_to_end(detail::await_into(std::move(work), &result));
    if constexpr (!std::is_void_v<detail::await_result<A>>) return std::move(*result);
  }

  /// The same, and cancels the work when `token` is stopped, from any thread.
  template <detail::awaitable A>
  detail::await_result<A> run(A work, std::stop_token token) {
    return run(with_stop_token(std::move(work), std::move(token)));
  }

  /// Runs a task or an operation until it first suspends, and returns a handle to it. It goes on
  /// whenever the loop runs, which on a shared context is always.
  template <detail::awaitable A>
  task_handle<detail::await_result<A>> start(A work) {
    return {state_, std::move(work)};
  }

  /// Makes one pass of the loop, which does not block, and says whether there was any work. Inside
  /// a task it throws `errc::invalid_argument`.
  ///
  /// After the caller has been away for 2 ms or more, it goes on for as long as bytes move, up to
  /// half the absence and at most 50 ms. After a `prepare_wait` the limit is 2 ms.
  USBRDMA_DECL bool poll();

  /// For a plain context inside another event loop: call `poll`, then this, then wait until
  /// `native_handle` is readable or the returned time has come, and repeat. The time is at most an
  /// hour away, and has passed if there is work already. Calls that this thread makes during the
  /// wait, such as `start`, end it.
  USBRDMA_DECL std::chrono::steady_clock::time_point prepare_wait();

  /// The descriptor for `prepare_wait`. It stays the context's: only wait on it.
  int native_handle() const noexcept { return state_.kernel().native_handle(); }

  /// Has `function` called by the thread that runs the loop. Any thread may use this.
  ///
  /// Calls are made in the order posted, when the loop runs or at the latest by the destructor.
  /// There is no backpressure: for a stream of work use a `task_queue`. An exception is logged.
  template <std::invocable Function>
  void post(Function function) {
    state_.post(*new detail::posted_call<Function>(std::move(function)));
  }

  /// Suspends the awaiting task for at least `time`. Zero lets the loop make one pass.
  template <class Rep, class Period>
  auto sleep(std::chrono::duration<Rep, Period> time) {
    return detail::sleep(detail::saturate(time));
  }

  /// Waits until reading from `descriptor` would not block, as also at its end or after an error.
  /// It may be any open descriptor, and stays the caller's. Several tasks may wait for one.
  USBRDMA_DECL task<> readable(int descriptor);

  /// The same for writing.
  USBRDMA_DECL task<> writable(int descriptor);

  /// A region of `count` elements whose bytes are zero. It starts on a page boundary, and lies on
  /// huge pages where they can be had.
  template <detail::element T>
  region<T> allocate(std::size_t count) {
    return allocate_at<T>(count, place_);
  }

  /// The same on `node`. Throws `errc::invalid_argument` if there is no such node.
  template <detail::element T>
  region<T> allocate(std::size_t count, numa_node node) {
    return allocate_at<T>(count, detail::numa_place(node));
  }

  /// A region over memory that stays the caller's, and that must outlive the region.
  template <detail::readable_buffer R>
  region<detail::element_of<R>> adopt(R&& memory) {
    using element = detail::element_of<R>;
    return region_over<element>(
        adopt_block(std::as_bytes(detail::span_of(memory)), !std::is_const_v<element>));
  }

  /// A region over the whole of a dma-buf, such as a GPU's driver exports. The descriptor stays the
  /// caller's, who may close it at once. A const `T` needs only read access.
  ///
  /// Throws `errc::invalid_argument` if it is no dma-buf, and `errc::not_supported` if the CPU
  /// cannot map it.
  template <detail::element T>
  region<T> import_dma_buf(int descriptor) {
    return region_over<T>(import_block(descriptor, sizeof(T), !std::is_const_v<T>));
  }

  /// Hold the result while your own code reads or writes `memory` that lies in an imported dma-buf.
  template <detail::readable_buffer R>
  cpu_access sync_for_cpu(R&& memory) {
    return detail::sync_for_cpu(*state_.memory(), std::as_bytes(detail::span_of(memory)),
                                !std::is_const_v<detail::element_of<R>>);
  }

  /// The backend in use: never `automatic`.
  io_backend backend() const noexcept { return backend_; }

 private:
  friend detail::internal;

  using block = std::unique_ptr<detail::memory_block>;

  USBRDMA_DECL void require_outside(const char* function) const;
  USBRDMA_DECL void run_to_end(task<> work);
  USBRDMA_DECL block allocate_block(std::size_t count, std::size_t element_size, bool writable,
                                    const std::optional<detail::numa_place>& place);
  USBRDMA_DECL block adopt_block(detail::const_bytes memory, bool writable);
  USBRDMA_DECL block import_block(int descriptor, std::size_t element_size, bool writable);

  template <class T>
  region<T> allocate_at(std::size_t count, const std::optional<detail::numa_place>& place) {
    return region_over<T>(allocate_block(count, sizeof(T), !std::is_const_v<T>, place));
  }

  template <class T>
  static region<T> region_over(block whole) {
    const detail::bytes memory = whole->memory();
    const std::span<T> elements(reinterpret_cast<T*>(memory.data()), memory.size() / sizeof(T));
    return detail::internal::make<region<T>>(std::move(whole), elements);
  }

  io_backend backend_;
  bool shared_;
  std::optional<detail::numa_place> place_;
  detail::event_loop state_;
};

namespace detail {

inline event_loop& loop_of(context& owner) noexcept { return internal::state(owner); }

}  // namespace detail
}  // namespace usbrdma::inline USBRDMA_ABI

#ifndef USBRDMA_SEPARATE_COMPILATION
#include <usbrdma/io/impl/context.ipp>
#endif
