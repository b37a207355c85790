#pragma once

// The ready queue on which coroutines resume.

#include <atomic>
#include <cstddef>
#include <mutex>

#include <usbrdma/core/detail/list.hpp>
#include <usbrdma/core/detail/loop_lock.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Identifies the calling thread. The compiler must not reuse the result across a `co_await`, after
/// which a coroutine of a shared context may be on another thread.
[[gnu::noinline]] inline const void* current_thread() noexcept {
  asm volatile("");
  return __builtin_thread_pointer();
}

/// Work that is queued to run on a scheduler's thread.
class runnable : public list_node<runnable> {
 public:
  virtual void run() noexcept = 0;

 protected:
  ~runnable() = default;
};

/// The part of an event loop that tasks use: a ready queue, and a locked queue on which other
/// threads post work.
class scheduler : immovable {
 public:
  /// While this lives, the calling thread is the scheduler's own, and may run its tasks.
  class running_here : immovable {
   public:
    explicit running_here(scheduler& loop) noexcept
        : thread_(&loop.thread_), before_(thread_->load(std::memory_order_relaxed)) {
      const void* self = current_thread();
      if (before_ != nullptr && before_ != self)
        panic("two threads used a context at once. That needs context_options::shared");
      thread_->store(self, std::memory_order_relaxed);
    }

    ~running_here() { thread_->store(before_, std::memory_order_relaxed); }

   private:
    std::atomic<const void*>* thread_;
    const void* before_;
  };

  /// Whether the caller is inside this scheduler: in one of its tasks or callbacks.
  bool running() const noexcept {
    return thread_.load(std::memory_order_relaxed) == current_thread();
  }

  bool running_anywhere() const noexcept {
    return thread_.load(std::memory_order_relaxed) != nullptr;
  }

  /// What a call from outside must hold.
  const shared_loop_lock& lock() const noexcept { return lock_; }

  void require_running() const noexcept {
    if (running()) return;
    panic(
        "a task went on outside its context: a foreign awaiter resumed it on another thread or "
        "loop. Resume it through context::post, or await a oneshot instead");
  }

  /// Queues `work`. Only on the scheduler's own thread.
  void schedule(runnable& work) noexcept {
    ready_.push_back(work);
    ++ready_count_;
  }

  /// Queues `work` from any thread. The caller touches neither object once `work` can run.
  void post(runnable& work) noexcept {
    // The loop takes this lock too, so it cannot run `work` and be destroyed before `wake` returns.
    const std::lock_guard lock(mutex_);
    posted_.push_back(work);
    has_posts_.store(true, std::memory_order_relaxed);
    if (!running() && std::exchange(sleeping_, false)) wake();
  }

  /// Takes back posted work, unless it has run. Only on the scheduler's own thread.
  void withdraw(runnable& work) noexcept {
    const std::lock_guard lock(mutex_);
    if (work.linked()) posted_.erase(work);
  }

 protected:
  scheduler() = default;
  ~scheduler() = default;

  void set_lock(shared_loop_lock chosen) noexcept { lock_ = std::move(chosen); }

  bool has_ready() const noexcept { return !ready_.empty(); }

  /// Runs what is ready, and a bounded amount of what that makes ready.
  bool run_ready() noexcept {
    if (ready_.empty()) return false;
    for (std::size_t budget = ready_count_ + extra_budget; budget > 0 && has_ready(); --budget) {
      --ready_count_;
      ready_.pop_front()->run();
    }
    return true;
  }

  bool run_posted() noexcept {
    if (!has_posts_.load(std::memory_order_relaxed)) return false;
    for (std::size_t budget = extra_budget; budget > 0; --budget) {
      runnable* work = next_posted();
      if (work == nullptr) break;
      work->run();
    }
    return true;
  }

  /// Asks to be woken by the next post. False if one is waiting already.
  bool begin_sleep() noexcept {
    const std::lock_guard lock(mutex_);
    sleeping_ = posted_.empty();
    return sleeping_;
  }

  void end_sleep() noexcept {
    const std::lock_guard lock(mutex_);
    sleeping_ = false;
  }

 private:
  static constexpr std::size_t extra_budget = 64;

  virtual void wake() noexcept = 0;

  runnable* next_posted() noexcept {
    const std::lock_guard lock(mutex_);
    runnable* work = posted_.pop_front();
    has_posts_.store(!posted_.empty(), std::memory_order_relaxed);
    return work;
  }

  shared_loop_lock lock_;
  std::atomic<const void*> thread_ = nullptr;
  list<runnable, runnable> ready_;
  std::size_t ready_count_ = 0;

  std::mutex mutex_;
  list<runnable, runnable> posted_;
  bool sleeping_ = false;
  std::atomic<bool> has_posts_ = false;  // Lets a spinning loop skip the lock.
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
