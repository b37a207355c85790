// A task of the library, with the Python objects that it uses, as Python threads wait for it.
#pragma once

#include <sys/eventfd.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>
#include <vector>

#include "buffer.hpp"

namespace extension {

/// The tokens of operations that have ended. Its descriptor is readable while it has any.
class completions {
 public:
  completions() : descriptor_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (descriptor_ < 0) throw_errno();
  }

  completions(const completions&) = delete;
  completions& operator=(const completions&) = delete;
  ~completions() { ::close(descriptor_); }

  int descriptor() const noexcept { return descriptor_; }

  void add(std::uint64_t token) {
    const std::lock_guard lock(mutex_);
    tokens_.push_back(token);
    if (tokens_.size() == 1 && ::eventfd_write(descriptor_, 1) != 0) throw_errno();
  }

  std::vector<std::uint64_t> take() {
    const std::lock_guard lock(mutex_);
    eventfd_t count = 0;
    if (!tokens_.empty() && ::eventfd_read(descriptor_, &count) != 0) throw_errno();
    return std::exchange(tokens_, {});
  }

 private:
  [[noreturn]] static void throw_errno() {
    const std::error_code code(errno, std::system_category());
    throw ur::error(code, "eventfd: " + code.message());
  }

  int descriptor_;
  std::mutex mutex_;
  std::vector<std::uint64_t> tokens_;
};

/// What an operation's task refers to. Moving it leaves those references valid.
class holdings {
 public:
  explicit holdings(nb::handle subject = {}) : subject_(nb::borrow(subject)) {}

  ur::any_span add(nb::handle object) { return buffers_.emplace_back(buffer_of(object)).elements; }

  std::span<const ur::any_span> add_list(nb::handle objects) {
    std::vector<ur::any_span>& list = lists_.emplace_back();
    for (const nb::handle each : objects) list.push_back(add(each));
    return list;
  }

  bool has_complex() const { return std::ranges::any_of(buffers_, &buffer::is_complex); }

 private:
  nb::object subject_;
  std::vector<buffer> buffers_;
  std::vector<std::vector<ur::any_span>> lists_;
};

/// The caller of each member holds the GIL. It is started before a second thread gets to see it.
class pending {
 public:
  template <class T>
  pending(ur::task<T> work, holdings held)
      : context_(&shared_context()), held_(std::move(held)), work_(keep_value(std::move(work))) {}

  pending(const pending&) = delete;
  pending& operator=(const pending&) = delete;

  ~pending() {
    if (handle_.valid() && !has_outcome_) without_gil([this] { handle_ = {}; });
  }

  void start() {
    without_gil([this] { start_once(); });
  }

  bool has_ended() const noexcept { return has_ended_.load(std::memory_order_acquire); }

  void cancel() {
    if (handle_.valid()) without_gil([this] { handle_.cancel(); });
  }

  /// False if `seconds` pass first. The exception of a signal handler also ends it.
  bool wait(std::optional<double> seconds) {
    using clock = std::chrono::steady_clock;
    const clock::time_point began = seconds ? clock::now() : clock::time_point();
    while (!has_outcome_) {
      std::chrono::duration<double> slice = signal_period;
      if (seconds)
        slice =
            std::min<decltype(slice)>(slice, decltype(slice)(*seconds) - (clock::now() - began));
      const bool is_last = slice < signal_period;
      wait_for(std::max(slice, slice.zero()));
      if (has_outcome_) break;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      if (is_last) return false;
    }
    return true;
  }

  nb::object result() {
    wait({});
    if (failure_) std::rethrow_exception(failure_);
    if (convert_) value_ = std::exchange(convert_, nullptr)();
    return value_;
  }

  /// As `result`, but a signal cancels the task, whose buffers are then safe.
  nb::object run() {
    try {
      wait({});
    } catch (const nb::python_error&) {
      cancel();
      while (!has_outcome_) wait_for(signal_period);
      throw;
    }
    return result();
  }

  void notify(const std::shared_ptr<completions>& queue, std::uint64_t token) {
    without_gil([&] {
      start_once();
      handle_.on_done([queue, token] { queue->add(token); });
    });
  }

 private:
  static constexpr std::chrono::milliseconds signal_period{50};

  template <class T>
  ur::task<> keep_value(ur::task<T> work) {
    try {
      if constexpr (std::is_void_v<T>) {
        co_await std::move(work);
      } else {
        T value = co_await std::move(work);
        convert_ = converter(std::make_shared<T>(std::move(value)));
      }
    } catch (...) {
      failure_ = std::current_exception();
    }
    has_ended_.store(true, std::memory_order_release);
  }

  template <class T>
  static std::function<nb::object()> converter(std::shared_ptr<T> value) {
    return [value = std::move(value)] { return nb::cast(std::move(*value)); };
  }

  void start_once() {
    if (!handle_.valid()) handle_ = context_->start(std::move(work_));
  }

  void wait_for(std::chrono::duration<double> limit) {
    bool ended = false;
    without_gil([&] {
      start_once();
      ended = handle_.wait_for(limit);
    });
    if (!ended) return;
    has_outcome_ = true;
    held_.reset();
  }

  ur::context* context_;
  std::optional<holdings> held_;
  std::function<nb::object()> convert_;
  nb::object value_ = nb::none();
  std::exception_ptr failure_;
  std::atomic<bool> has_ended_ = false;
  bool has_outcome_ = false;  // Whether a wait has seen the end.
  ur::task<> work_;
  ur::task_handle<> handle_;
};

using operation = owned<pending>;

template <class T>
operation prepare(ur::task<T> work, holdings&& held) {
  return make_owned<pending>(std::move(work), std::move(held));
}

}  // namespace extension
