// The process's context, and the rules that keep it and the interpreter out of each other's way.
//
// The loop never takes the GIL, so a thread may wait for the loop's lock while it holds the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <memory>
#include <optional>
#include <utility>

#include <usbrdma/usbrdma.hpp>

namespace nb = nanobind;
namespace ur = usbrdma;

namespace extension {

/// How many forks lie between the process that imported the module and this one.
inline unsigned fork_depth = 0;

/// It is never destroyed, since objects may outlive the module. The caller holds the GIL.
inline ur::context& shared_context() {
  static ur::context* current = nullptr;
  static unsigned made_at = 0;
  if (current == nullptr || made_at != fork_depth) {
    ur::context_options options;
    options.shared = true;
    current = new ur::context(options);
    made_at = fork_depth;
  }
  return *current;
}

/// An object that belongs to the context. A forked child may neither use nor destroy it.
template <class T>
class owned {
 public:
  explicit owned(std::unique_ptr<T> value) noexcept : value_(std::move(value)) {}
  owned(owned&&) noexcept = default;
  owned& operator=(owned&&) = delete;

  ~owned() {
    if (made_at_ != fork_depth) std::ignore = value_.release();
  }

  T& operator*() const {
    if (made_at_ == fork_depth) return *value_;
    throw ur::error(ur::errc::invalid_argument,
                    "this object belongs to the process that this one was forked from");
  }

  T* operator->() const { return &**this; }

 private:
  std::unique_ptr<T> value_;
  unsigned made_at_ = fork_depth;
};

template <class T, class... Arguments>
owned<T> make_owned(Arguments&&... arguments) {
  return owned<T>(std::make_unique<T>(std::forward<Arguments>(arguments)...));
}

template <class T, class Made>
ur::task<owned<T>> as_owned(ur::task<Made> work) {
  Made made = co_await std::move(work);
  co_return make_owned<T>(std::move(made));
}

/// Once the interpreter exits, it ends a daemon thread that asks for the GIL by unwinding its
/// stack. That would abort the process at the first `noexcept` frame, so the thread stops here.
inline void take_gil(PyThreadState* thread) {
  try {
    PyEval_RestoreThread(thread);
  } catch (...) {
    for (;;) ::pause();
  }
}

template <class Function>
void without_gil(Function function) {
  PyThreadState* const thread = PyEval_SaveThread();
  std::exception_ptr failure;
  try {
    function();
  } catch (...) {
    failure = std::current_exception();
  }
  take_gil(thread);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace extension
