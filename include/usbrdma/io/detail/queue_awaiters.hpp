#pragma once

// The two ways to wait in a wait_queue: as a coroutine, and as a thread.

#include <optional>
#include <stop_token>

#include <usbrdma/core/detail/thread_event.hpp>
#include <usbrdma/core/detail/time.hpp>
#include <usbrdma/core/detail/waiter.hpp>
#include <usbrdma/io/detail/wait_queue.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

inline constexpr const char* queue_push_step = "task_queue push";
inline constexpr const char* queue_pop_step = "task_queue pop";

inline error closed_queue() {
  return {errc::closed, concat(queue_push_step, ": the queue is closed")};
}

/// Whether a coroutine whose call is done should still let its loop make a pass. One that never
/// finds the queue empty, or full, would otherwise keep out timers, I/O and stop requests.
inline bool should_yield_to_loop() noexcept {
  constexpr unsigned longest_streak = 256;
  thread_local unsigned calls = 0;
  return ++calls % longest_streak == 0;
}

template <class T>
class queue_awaiter : public waiter {
 protected:
  explicit queue_awaiter(wait_queue<T>& queue) noexcept : queue_(&queue), entry_(*this) {}
  ~queue_awaiter() = default;

  queue_waiter<T>& entry() noexcept { return entry_; }

  /// False if the queue is closed.
  bool succeeded(const char* step) const {
    if (skipped() || entry_.state == wait_state::cancelled) throw cancellation(step);
    return entry_.state == wait_state::done;
  }

 private:
  /// The coroutine's entry in the wait queue. Any thread may wake it, and it then posts itself to
  /// the coroutine's loop.
  struct queue_entry final : queue_waiter<T>, detail::runnable {
    explicit queue_entry(queue_awaiter& awaiter) noexcept : owner(&awaiter) {}
    void wake() noexcept override { owner->home().post(*this); }
    void run() noexcept override { owner->finish(); }

    queue_awaiter* owner;
  };

  void start() final {
    if (!queue_->try_without_lock(entry_) && queue_->enqueue(entry_)) return;
    if (should_yield_to_loop()) return entry_.wake();
    finish();
  }

  void on_cancel() noexcept final { queue_->cancel(entry_); }

  wait_queue<T>* queue_;
  queue_entry entry_;
};

/// What a push will move into the queue: the caller's own item, or else a copy.
template <class T>
class offered_item {
 public:
  template <class Item>
  offered_item(std::in_place_t /*tag*/, Item&& item) {
    constexpr bool is_item = std::same_as<std::remove_reference_t<Item>, T>;
    constexpr bool is_copied = std::copy_constructible<T> && (std::is_lvalue_reference_v<Item> ||
                                                              std::is_trivially_copyable_v<T>);
    if constexpr (is_item && !is_copied) {
      borrowed_ = std::addressof(item);
    } else {
      owned_.emplace(std::forward<Item>(item));
    }
  }

  explicit offered_item(T* borrowed) noexcept : borrowed_(borrowed) {}

  T& get() noexcept { return owned_ ? *owned_ : *borrowed_; }

 private:
  T* borrowed_ = nullptr;
  std::optional<T> owned_;
};

template <class T>
class push_awaiter final : public queue_awaiter<T> {
 public:
  struct request {
    wait_queue<T>* queue;
    offered_item<T> item;
    std::size_t level;
  };

  explicit push_awaiter(request what) : queue_awaiter<T>(*what.queue), item_(std::move(what.item)) {
    this->entry().source = std::addressof(item_.get());
    this->entry().level = what.level;
  }

  void await_resume() const {
    if (!this->succeeded(queue_push_step)) throw closed_queue();
  }

 private:
  offered_item<T> item_;
};

template <class T>
class pop_awaiter final : public queue_awaiter<T> {
 public:
  using request = wait_queue<T>*;

  explicit pop_awaiter(request queue) : queue_awaiter<T>(*queue) { this->entry().target = &item_; }

  std::optional<T> await_resume() {
    if (!this->succeeded(queue_pop_step)) return std::nullopt;
    return std::move(item_);
  }

 private:
  std::optional<T> item_;
};

template <class T>
class blocked_thread final : public queue_waiter<T> {
 public:
  /// False if the queue is closed. Throws `errc::cancelled` and `errc::timed_out`.
  bool wait(wait_queue<T>& queue, const std::stop_token& stop, std::optional<duration> limit) {
    const char* step = this->source ? queue_push_step : queue_pop_step;
    if (stop.stop_requested()) throw cancellation(step);
    if (!queue.try_without_lock(*this)) {
      const std::stop_callback on_stop(stop, [&] { queue.cancel(*this); });
      const time_point deadline = limit ? clock::now() + *limit : never;
      if (queue.enqueue(*this) && !woken_.wait_until(deadline)) queue.cancel(*this);
    }
    if (this->state != wait_state::cancelled) return this->state == wait_state::done;
    if (stop.stop_requested()) throw cancellation(step);
    throw error(errc::timed_out, concat(step, ": timed out after ", limit.value_or(duration())));
  }

 private:
  void wake() noexcept override { woken_.set(); }

  thread_event woken_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
