#pragma once

// Threads that make blocking calls for event loops. Each loop has a pool, and so has `thread_pool`.

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include <usbrdma/core/detail/scheduler.hpp>
#include <usbrdma/core/log.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Starts a thread that takes none of the application's signals.
template <class Function>
std::thread thread_without_signals(Function function) {
  class all_blocked : immovable {
   public:
    all_blocked() {
      sigset_t all;
      ensure(::sigfillset(&all) == 0 && ::pthread_sigmask(SIG_SETMASK, &all, &before_) == 0,
             "signals can be blocked");
    }
    ~all_blocked() {
      ensure(::pthread_sigmask(SIG_SETMASK, &before_, nullptr) == 0, "signals can be unblocked");
    }

   private:
    sigset_t before_{};
  };
  const all_blocked inherited;
  return std::thread(std::move(function));
}

/// A call that blocks. `perform` runs in a blocking pool, and then `run` on the loop's thread.
class blocking_call : public runnable {
 public:
  virtual void perform() noexcept = 0;

 protected:
  ~blocking_call() = default;

 private:
  friend class blocking_pool;
  scheduler* home_ = nullptr;  // Null unless the call waits for a thread.
};

/// Starts threads as they are needed. Calls begin in the order that they were submitted. Their
/// owners store them, so the queue needs no bound.
class blocking_pool : immovable {
 public:
  explicit blocking_pool(std::size_t max_threads) : max_threads_(max_threads) {}
  ~blocking_pool() { join(); }

  std::size_t max_threads() const noexcept { return max_threads_; }

  /// Throws `std::system_error` if the system refuses one.
  void start_all_threads() {
    const std::lock_guard lock(mutex_);
    while (threads_.size() < max_threads_) start_thread();
  }

  /// If the pool has no thread and none can be started, the calling thread performs the call.
  void submit(blocking_call& call, scheduler& home) noexcept {
    std::unique_lock lock(mutex_);
    try {
      if (threads_.size() < max_threads_ && unfinished_ >= threads_.size()) start_thread();
    } catch (const std::system_error& refusal) {
      if (threads_.empty()) {
        lock.unlock();
        announce("blocking calls hold up the loop, because no thread can start: ", refusal.what());
        call.perform();
        return home.post(call);
      }
    }
    call.home_ = &home;
    calls_.push_back(call);
    ++unfinished_;
    changed_.notify_one();
  }

  /// False if a thread has taken the call.
  bool withdraw(blocking_call& call) noexcept {
    const std::lock_guard lock(mutex_);
    if (std::exchange(call.home_, nullptr) == nullptr) return false;
    calls_.erase(call);
    --unfinished_;
    return true;
  }

  /// Waits until every call has been posted to its loop, and ends the threads. The pool can be used
  /// again afterwards.
  void join() noexcept {
    {
      const std::lock_guard lock(mutex_);
      ending_ = true;
    }
    changed_.notify_all();
    for (std::thread& thread : threads_) thread.join();
    threads_.clear();
    ending_ = false;
  }

 private:
  void start_thread() {
    threads_.reserve(max_threads_);
    threads_.push_back(thread_without_signals([this] { serve(); }));
  }

  void serve() {
    for (;;) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return ending_ || !calls_.empty(); });
      auto* call = static_cast<blocking_call*>(calls_.pop_front());
      if (call == nullptr) return;
      scheduler* home = std::exchange(call->home_, nullptr);
      lock.unlock();
      call->perform();
      --unfinished_;  // Before the post, so that a call which `run` submits starts no new thread.
      home->post(*call);
    }
  }

  std::size_t max_threads_;
  std::mutex mutex_;
  std::condition_variable changed_;
  list<runnable, runnable> calls_;
  std::atomic<std::size_t> unfinished_ = 0;
  bool ending_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
