#pragma once

// Runs one collective each time a `trigger` asks for it.

#include <poll.h>

#include <atomic>

#include <usbrdma/group/detail/collectives/collectives.hpp>
#include <usbrdma/group/trigger.hpp>
#include <usbrdma/io/detail/loop/word_watch.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A sync call waits for the buffer's implicit fences. The job that holds one is waiting for us.
inline void require_no_fence(memory_registry& registry, const_bytes data) {
  const std::shared_ptr<const dma_buf> buffer = registry.dma_buf_at(data);
  if (buffer == nullptr) return;
  pollfd fences{.fd = buffer->descriptor(), .events = POLLOUT, .revents = 0};
  if (check(::poll(&fences, 1, 0), "all_reduce_on_trigger") != 0) return;
  throw error(errc::not_supported,
              "all_reduce_on_trigger: the device holds an implicit fence on the dma-buf, so the "
              "CPU cannot use it. Submit the device's work with explicit synchronisation");
}

/// Ends only by throwing, at the latest when `parent` is closed.
inline task<> perform_on_trigger(std::shared_ptr<collectives> runner, const communicator& parent,
                                 call request, trigger& words) {
  event_loop& loop = runner->group().loop();
  word_watch requested(loop, words.requested);
  const std::atomic_ref completed(words.completed);
  for (std::uint64_t done = completed.load(std::memory_order_relaxed);;) {
    while (requested.load() <= done) {
      if (parent.left()) throw cancellation("all_reduce_on_trigger");
      co_await requested.changed().wait("all_reduce_on_trigger");
    }
    require_no_fence(*loop.memory(), request.out);
    cpu_access access = sync_for_cpu(*loop.memory(), request.out, true);
    co_await collectives::perform(runner, request);
    access.reset();
    completed.store(++done, std::memory_order_release);
  }
}

inline void end_trigger(trigger& words, errc cause) noexcept {
  std::atomic_ref(words.failure)
      .store(static_cast<std::uint64_t>(cause), std::memory_order_relaxed);
  std::atomic_ref(words.completed).store(trigger::ended, std::memory_order_release);
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
