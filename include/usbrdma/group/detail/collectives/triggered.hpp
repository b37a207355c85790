#pragma once

// Runs one collective each time a `trigger` asks for it.

#include <atomic>

#include <usbrdma/group/detail/collectives/collectives.hpp>
#include <usbrdma/group/trigger.hpp>
#include <usbrdma/io/detail/loop/word_watch.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Ends only by throwing.
inline task<> perform_on_trigger(std::shared_ptr<collectives> runner, call request,
                                 trigger& words) {
  event_loop& loop = runner->group().loop();
  word_watch requested(loop, words.requested);
  const std::atomic_ref completed(words.completed);
  for (std::uint64_t done = completed.load(std::memory_order_relaxed);;) {
    while (requested.load() <= done) co_await requested.changed().wait("all_reduce_on_trigger");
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
